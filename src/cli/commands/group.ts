import { once } from 'node:events'
import { hostname } from 'node:os'
import type { Command } from 'commander'
import { readKeyFile } from '../../store/home/key-file.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, repeated, withPeerFlags } from '../peer-flags.js'
import { writeTicketFile } from '../tickets.js'
import { badUsage } from '../units.js'
import { withPeer } from '../with-peer.js'

interface GroupFlags extends PeerFlags {
  minWorkers?: string
  onFailure?: string
  etcd?: string[]
  keyFile?: string
  ticketFile?: string
}

async function group(flags: GroupFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const { minWorkers = '2', onFailure = 'continue', keyFile } = flags
  if (!/^[1-9]\d*$/.test(minWorkers)) throw badUsage(`--min-workers '${minWorkers}' is not a count of at least 1`)
  if (onFailure !== 'continue' && onFailure !== 'throw')
    throw badUsage(`--on-failure '${onFailure}' is neither continue nor throw`)
  const etcd = flags.etcd?.flatMap((urls) => urls.split(',')) ?? []
  const key = keyFile === undefined ? undefined : await readKeyFile(keyFile)
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    await peer.start({ signal, identity: key && { key, name: `group ${hostname()}` } })
    const { ticket } = await peer.createGroup({ minWorkers: Number(minWorkers), onFailure, etcd, keyFile, signal })
    await writeTicketFile(flags.ticketFile, ticket)
    output.note(etcd.length > 0 ? 'etcd coordinates the group' : 'coordinating the group until interrupted')
    output.result({ event: 'group', ticket }, ticket)
    if (etcd.length === 0 && !signal.aborted) await once(signal, 'abort')
  })
}

export function define(command: Command, run: Run): void {
  command
    .option('--min-workers <n>', 'no round runs with fewer (default: 2)')
    .option('--on-failure <continue|throw>', 'whether survivors redo a round that loses a worker (default: continue)')
    .option('--etcd <url>', 'let this etcd coordinate, and exit; repeatable', repeated)
    .option('--key-file <path>', 'a key from keygen, which gives the same group from any machine')
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .action((flags) => group(flags, run))
  withPeerFlags(command)
}
