import { once } from 'node:events'
import { hostname } from 'node:os'
import { deriveKey } from '../session/secrets.js'
import { readKeyFile } from '../store/home/key-file.js'
import type { Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { writeTicketFile } from './tickets.js'
import { badUsage } from './units.js'
import { withPeer } from './with-peer.js'

export interface GroupFlags extends PeerFlags {
  minWorkers?: string
  onFailure?: string
  etcd?: string[]
  keyFile?: string
  ticketFile?: string
}

export async function group(flags: GroupFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const { minWorkers = '2', onFailure = 'continue', keyFile } = flags
  if (!/^[1-9]\d*$/.test(minWorkers)) throw badUsage(`--min-workers '${minWorkers}' is not a count of at least 1`)
  if (onFailure !== 'continue' && onFailure !== 'throw')
    throw badUsage(`--on-failure '${onFailure}' is neither continue nor throw`)
  const etcd = flags.etcd?.flatMap((urls) => urls.split(',')) ?? []
  const key = keyFile === undefined ? undefined : await readKeyFile(keyFile)
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    await peer.start({ signal, identitySeed: key && deriveKey(key, 'identity', Buffer.from(`group ${hostname()}`)) })
    const { ticket } = await peer.createGroup({ minWorkers: Number(minWorkers), onFailure, etcd, keyFile, signal })
    await writeTicketFile(flags.ticketFile, ticket)
    output.note(etcd.length > 0 ? 'etcd coordinates the group' : 'coordinating the group until interrupted')
    output.result({ event: 'group', ticket }, ticket)
    if (etcd.length === 0 && !signal.aborted) await once(signal, 'abort')
  })
}
