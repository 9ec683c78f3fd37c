import type { EventEmitter } from 'node:events'
import type { Allowance } from '../exchange/allowance.js'
import type { Credit } from '../exchange/ledger.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { Place } from '../exchange/zones.js'
import type { Contact } from '../host/address.js'
import type { Host } from '../host/host.js'
import type { LaneListener } from '../lane/listener.js'
import type { Finder } from '../session/finder.js'
import type { Roster } from '../session/roster.js'
import type { Home } from '../store/home/home.js'
import type { WorkerPool } from '../worker/pool.js'
import type { BitswapService } from './bitswap-peer.js'
import type { ByteCounts, PeerEvents } from './report.js'

/** What a peer gives its swarms. Each part of a swarm declares the few of these that it uses. */
export interface SwarmsOptions {
  readonly settings: {
    readonly home: Home
    readonly compress: 'auto' | 'on' | 'off'
    readonly lanes: boolean
    readonly mdns: boolean
    readonly place: Place
    readonly timeoutMs: number
    readonly waitMs: number
    onWarning(message: string): void
  }
  readonly pool: WorkerPool
  readonly host: Host
  readonly lanes: LaneListener
  /** The peers and relays that the user has named. Every swarm dials them. */
  readonly named: Contact[]
  readonly finder: Finder
  readonly roster: Roster
  readonly credit: Credit
  readonly memory: MemoryBudget
  readonly allowance: Allowance | undefined
  /** The peer's totals, to which every swarm adds. */
  readonly bytes: ByteCounts
  readonly events: EventEmitter<PeerEvents>
  /** Starts Bitswap at the first call. */
  bitswap(): Promise<BitswapService>
  /** Warns, unless the topic has been warned of already. */
  warnOnce(topic: string, message: string): void
}
