import { LRUCache } from 'lru-cache'
import { Health } from '../exchange/health.js'
import { NOWHERE, type Place } from '../exchange/zones.js'
import type { Capabilities } from '../store/machine/capabilities.js'

/** Peers with no session are remembered up to here, and the longest gone is forgotten first. */
const MAX_GONE = 256

export interface KnownPeer {
  id: string
  address: string
  state: 'healthy' | 'unhealthy' | 'banned' | 'gone'
  /** How fast it has sent to us. */
  bytesPerSecond?: number
  delayMs?: number
  errorRate: number
  sessions: number
  zone?: string
  egressCost?: number
  /** These two are known only for the daemons of our team. */
  capabilities?: Capabilities
  loadBytesPerSecond?: number
}

/** What is known of another peer, over all its sessions. */
export class PeerRecord {
  readonly health = new Health()
  address = ''
  sessions = 0
  place: Place = NOWHERE
  /** Whether it is banned from some model. */
  isBanned = false
  /** What it has reported, if it is a daemon of our team. */
  team: { capabilities: Capabilities; loadBytesPerSecond: number } | undefined
}

/** Every peer that has been admitted lately. */
export class Roster {
  readonly #records = new Map<string, PeerRecord>()
  /** The ids of the peers that have no session. */
  readonly #gone = new LRUCache<string, true>({
    max: MAX_GONE,
    dispose: (_, id, reason) => reason === 'evict' && this.#records.delete(id),
  })

  get(id: string): PeerRecord | undefined {
    return this.#records.get(id)
  }

  /** Returns the peer's record, and counts one more session in it until `gone` resolves. */
  enrol(id: string, address: string, gone: Promise<void>): PeerRecord {
    const record = this.#records.get(id) ?? new PeerRecord()
    this.#records.set(id, record)
    this.#gone.delete(id)
    if (record.sessions++ === 0) record.address = address
    void gone.then(() => {
      if (--record.sessions === 0) this.#gone.set(id, true)
    })
    return record
  }

  list(): KnownPeer[] {
    const now = performance.now()
    return [...this.#records].map(([id, { health, address, sessions, place, isBanned, team }]) => ({
      id,
      address,
      state: isBanned ? 'banned' : sessions === 0 ? 'gone' : health.isHealthy(now) ? 'healthy' : 'unhealthy',
      bytesPerSecond: health.bytesPerMs && Math.round(1000 * health.bytesPerMs),
      delayMs: health.delayMs,
      errorRate: health.errorRate,
      sessions,
      zone: place.zone,
      egressCost: place.egressCostPerGb || undefined,
      ...team,
    }))
  }
}
