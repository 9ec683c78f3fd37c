import type { EventEmitter } from 'node:events'
import type { CID } from 'multiformats/cid'
import type { Allowance } from '../exchange/allowance.js'
import type { Credit } from '../exchange/ledger.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { Contact } from '../net/address.js'
import type { Host } from '../net/host.js'
import type { WorkerPool } from '../net/worker-pool.js'
import type { Base } from './bases.js'
import type { Finder } from './finder.js'
import type { PublicExchange } from './partner.js'
import type { PeerEvents, Tally } from './report.js'
import type { Roster } from './roster.js'
import type { Settings } from './settings.js'
import type { StreamGate } from './stream-gate.js'

/** What all of one peer's models share. */
export interface Context {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly host: Host
  /** The peers and relays that the user has named. Every model dials them. */
  readonly named: Contact[]
  readonly finder: Finder
  readonly roster: Roster
  readonly credit: Credit
  readonly allowance: Allowance | undefined
  readonly memory: MemoryBudget
  readonly streams: StreamGate
  readonly bytes: Tally
  readonly events: EventEmitter<PeerEvents>
  /** The versions here that deltas can be made against. */
  readonly bases: Set<Base>
  teamSecret(root: CID): Uint8Array | undefined
  /** Starts Bitswap at the first call. */
  bitswap(): Promise<PublicExchange>
  /** Warns, unless the topic has been warned of already. */
  warnOnce(topic: string, message: string): void
}
