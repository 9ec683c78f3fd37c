import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { hostname } from 'node:os'
import { multiaddr } from '@multiformats/multiaddr'
import { throwIfAborted } from '../errors.js'
import { nameOf } from '../net/address.js'
import { deriveKey, SECRET_BYTES } from '../net/secrets.js'
import type { FileFilter } from '../peer/api.js'
import type { Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { writeTicketFile } from './tickets.js'
import { counted, spelledSize } from './units.js'
import { withPeer } from './with-peer.js'

export interface ShareFlags extends PeerFlags, FileFilter {
  followLinks?: boolean
  newSecret?: boolean
  public?: boolean
  ticketFile?: string
}

export function share(path: string, flags: ShareFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const { include, exclude, followLinks, ticketFile } = flags
  return withPeer(peerOptionsOf(flags), run, async (peer) => {
    const meter = output.meter('hashing')
    const source = await peer
      .read(path, { include, exclude, followLinks, signal, onProgress: meter.update })
      .finally(meter.stop)
    // If the home cannot be written, `offer` says so.
    const seed = await peer.settings.home.identitySeed().catch(() => randomBytes(SECRET_BYTES))
    await peer.start({
      signal,
      identitySeed: deriveKey(seed, 'identity', Buffer.from(`${source.manifest.root} ${hostname()}`)),
    })
    throwIfAborted(signal)
    const { ticket, root, bytes } = await peer.offer(source, flags)
    await writeTicketFile(ticketFile, ticket)
    output.note(`sharing ${counted(source.manifest.files.length, 'file')}, ${spelledSize(bytes)}, as ${root}`)
    output.note(`listening on ${peer.addrs.map((address) => nameOf(multiaddr(address))).join(', ')}`)
    output.note('on another machine, run: tensorswap get <ticket> -o <dir>')
    output.result({ event: 'sharing', ticket, root, addrs: peer.addrs, bytes, lanePort: peer.lanePort }, ticket)
    if (!signal.aborted) await once(signal, 'abort')
  })
}
