import { once } from 'node:events'
import { existsSync } from 'node:fs'
import { hostname } from 'node:os'
import type { Command } from 'commander'
import { throwIfAborted } from '../../errors.js'
import type { FileFilter, Share } from '../../index.js'
import type { Backend } from '../../peer/backend/backend.js'
import { isOriginName, parseOriginName, spelledAddress } from '../../peer/backend/inputs.js'
import {
  type OriginFlags,
  type ShareFlags,
  warnOfOriginFlags,
  withFilter,
  withRefresh,
  withShareFlags,
} from '../model-flags.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { modelText, writeTicketFile } from '../tickets.js'
import { badUsage, counted, spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'

type Flags = PeerFlags & FileFilter & OriginFlags & ShareFlags

/** The same source, home and host give the same identity, so that old tickets stay good. */
async function startFor(source: string, peer: Backend, signal: AbortSignal): Promise<void> {
  // If the home cannot be written, `offer` says so.
  const key = await peer.settings.home.identitySeed().catch(() => undefined)
  await peer.start({ signal, identity: key && { key, name: `${source} ${hostname()}` } })
  throwIfAborted(signal)
}

async function sharePath(path: string, flags: Flags, peer: Backend, { output, signal }: Run): Promise<Share> {
  const { include, exclude, followLinks } = flags
  warnOfOriginFlags(flags, output)
  const meter = output.meter('hashing')
  const source = await peer
    .read(path, { include, exclude, followLinks, signal, onProgress: meter.update })
    .finally(meter.stop)
  await startFor(source.manifest.root.toString(), peer, signal)
  return peer.offer(source, flags)
}

/** The peer starts first, to ask the team. */
async function shareRepo(name: string, flags: Flags, peer: Backend, { output, signal }: Run): Promise<Share> {
  const { include, exclude, newSecret, refresh } = flags
  await startFor(JSON.stringify([parseOriginName(name), include, exclude]), peer, signal)
  const meter = output.meter('fetching')
  const options = { include, exclude, newSecret, refresh, public: flags.public, signal, onProgress: meter.update }
  return peer.share(name, options).finally(meter.stop)
}

function share(argument: string, flags: Flags, run: Run): Promise<void> {
  const { output, signal } = run
  const { ticketFile } = flags
  return withPeer(peerOptionsOf(flags), run, async (peer) => {
    const isRead = /^(@|-$)/.test(argument) && !existsSync(argument)
    const text = isRead ? await modelText(argument, signal) : argument
    if (isRead && !isOriginName(text))
      throw badUsage(`share takes a path, hf://org/name or s3://bucket/prefix, and ${argument} holds no such name`)
    const { ticket, root, bytes } = await (isOriginName(text) ? shareRepo : sharePath)(text, flags, peer, run)
    await writeTicketFile(ticketFile, ticket)
    output.note(`sharing ${counted(peer.pathsOf(root).length, 'file')}, ${spelledSize(bytes)}, as ${root}`)
    output.note(`listening on ${peer.addrs.map(spelledAddress).join(', ')}`)
    output.note('on another machine, run: tensorswap get <ticket> -o <dir>')
    output.result({ event: 'sharing', ticket, root, addrs: peer.addrs, bytes, lanePort: peer.lanePort }, ticket)
    if (!signal.aborted) await once(signal, 'abort')
  })
}

export function define(command: Command, run: Run): void {
  command
    .argument('<path>', 'a folder, a file, hf://org/name or s3://bucket/prefix')
    .action((path, flags) => share(path, flags, run))
  withPeerFlags(withRefresh(withFilter(withShareFlags(command))))
}
