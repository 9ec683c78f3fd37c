import type { Context } from '../peer/context.js'
import type { Gossip } from '../session/gossip.js'
import type { PeerErrors } from '../session/peer-errors.js'
import type { ManifestPart } from '../session/wire.js'
import type { Transport } from './block-lanes.js'
import type { Departures } from './departures.js'
import type { ModelSession } from './model-session.js'

/** The swarm, as a neighbour sees it. */
export interface Neighbourhood {
  readonly context: Context
  readonly modelId: number
  readonly peerErrors: PeerErrors
  readonly gossip: Gossip
  readonly departures: Departures
  /** The ids of peers that are asked only for what no other of their zone has. */
  readonly spared: ReadonlySet<string>
  /** The neighbour has shown that it has the manifest. */
  met(neighbour: ModelSession): void
  received(id: string, transport: Transport, bytes: number): void
  manifestPart(neighbour: ModelSession, part: ManifestPart): void
  sentBadBlock(neighbour: ModelSession, block: number): void
  laneBroke(neighbour: ModelSession): void
  left(neighbour: ModelSession): void
}
