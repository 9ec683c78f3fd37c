import { existsSync } from 'node:fs'
import { type Command, Option } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import type { ClusterPeer } from '../../daemon/messages.js'
import { place, STRATEGIES, type Strategy, summarise } from '../../daemon/placement.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import { MODEL } from '../model-flags.js'
import type { Run } from '../output.js'
import { peerTable, summaryLine } from '../peer-table.js'
import { modelText } from '../tickets.js'
import { badUsage, spelledSize } from '../units.js'

interface PeersFlags extends DaemonFlags {
  fits?: string
  strategy?: Strategy
}

const NO_TEAM = "other peers' capabilities are not shown: only a team shares them, and this daemon has no --secret-file"

/** With no model, a strategy only orders the list. Peers that it cannot rank come last. */
function ordered(peers: ClusterPeer[], strategy: Strategy | undefined): ClusterPeer[] {
  if (strategy === undefined) return peers
  const ids = place(peers, { bytes: 0, isHeld: false }, strategy).map(({ id }) => id)
  const rankOf = ({ id }: ClusterPeer): number => (ids.includes(id) ? ids.indexOf(id) : ids.length)
  return peers.toSorted((a, b) => rankOf(a) - rankOf(b))
}

async function peers(flags: PeersFlags, { output, signal }: Run): Promise<void> {
  const { fits, strategy = 'best-fit' } = flags
  if (fits !== undefined && existsSync(fits))
    throw badUsage(`${fits} is a path, and --fits takes a root, a ticket or @file; tensorswap ls prints a path's root`)
  const request = { command: 'peers', model: fits === undefined ? fits : await modelText(fits, signal) } as const
  const { hasTeam, peers: all, model } = await askDaemon(socketOf(flags), request, signal)
  const listed = model === undefined ? ordered(all, flags.strategy) : place(all, model, strategy)
  const summary = summarise(all)
  const note = hasTeam ? undefined : NO_TEAM
  const asked = model && { root: model.root, bytes: model.bytes, strategy }
  output.result({ event: 'peers', team: hasTeam, note, ...asked, peers: listed, summary })
  const lines = [...peerTable(listed), summaryLine(summary)]
  if (model !== undefined)
    lines.push(`${listed.length} of them could hold ${model.root}, ${spelledSize(model.bytes)}; ranked by ${strategy}`)
  output.details(lines)
  if (note !== undefined) output.note(note)
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .option('--fits <root>', `list only the healthy peers that could hold this model: ${MODEL}`)
    .addOption(new Option('--strategy <name>', 'how to rank them (default: best-fit)').choices(STRATEGIES))
    .action((flags) => peers(flags, run))
}
