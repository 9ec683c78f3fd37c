import type { EventEmitter } from 'node:events'
import type { Allowance } from '../exchange/allowance.js'
import type { Credit } from '../exchange/ledger.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { Contact } from '../host/address.js'
import type { Host } from '../host/host.js'
import type { Finder } from '../session/finder.js'
import type { Roster } from '../session/roster.js'
import type { BitswapService } from '../swarm/bitswap-peer.js'
import type { ByteCounts, PeerEvents } from '../swarm/report.js'
import type { WorkerPool } from '../worker/pool.js'
import type { Settings } from './settings.js'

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
  readonly bytes: ByteCounts
  readonly events: EventEmitter<PeerEvents>
  /** Starts Bitswap at the first call. */
  bitswap(): Promise<BitswapService>
  /** Warns, unless the topic has been warned of already. */
  warnOnce(topic: string, message: string): void
}
