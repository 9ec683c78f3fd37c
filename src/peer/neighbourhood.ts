import type { Transport } from '../net/lanes.js'
import type { ManifestPart } from '../net/wire.js'
import type { Context } from './context.js'
import type { Departures } from './departures.js'
import type { Gossip } from './gossip.js'
import type { Neighbour } from './neighbour.js'
import type { Troubles } from './troubles.js'

/** The swarm, as a neighbour sees it. */
export interface Neighbourhood {
  readonly context: Context
  readonly modelId: number
  readonly troubles: Troubles
  readonly gossip: Gossip
  readonly departures: Departures
  /** The ids of peers that are asked only for what no other of their zone has. */
  readonly spared: ReadonlySet<string>
  /** The neighbour has shown that it has the manifest. */
  met(neighbour: Neighbour): void
  received(id: string, transport: Transport, bytes: number): void
  manifestPart(neighbour: Neighbour, part: ManifestPart): void
  sentBadBlock(neighbour: Neighbour, block: number): void
  laneBroke(neighbour: Neighbour): void
  left(neighbour: Neighbour): void
}
