import type { Credit } from '../exchange/ledger.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { Host } from '../net/host.js'
import type { WorkerPool } from '../net/worker-pool.js'
import type { Settings } from './settings.js'
import type { StreamGate } from './stream-gate.js'

/** What all of one peer's models share. */
export interface Context {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly host: Host
  readonly credit: Credit
  readonly memory: MemoryBudget
  readonly streams: StreamGate
  /** Block bytes since the peer started. */
  readonly bytes: { received: number; sent: number }
  /** Warns, unless the topic has been warned of already. */
  warnOnce(topic: string, message: string): void
}
