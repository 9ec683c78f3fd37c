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
  /** These two are known of the team's daemons alone. */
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
  team: { capabilities: Capabilities; loadBytesPerSecond: number } | undefined
}

/** Every peer that has been admitted lately. */
export class Roster {
  readonly #records = new Map<string, PeerRecord>()
  readonly #gone = new Set<string>()

  get(id: string): PeerRecord | undefined {
    return this.#records.get(id)
  }

  /** Counts a session until `gone` resolves. */
  enrol(id: string, address: string, gone: Promise<void>): PeerRecord {
    const record = this.#records.get(id) ?? new PeerRecord()
    this.#records.set(id, record)
    this.#gone.delete(id)
    if (record.sessions++ === 0) record.address = address
    void gone.then(() => {
      if (--record.sessions === 0) this.#gone.add(id)
      const [oldest] = this.#gone
      if (this.#gone.size > MAX_GONE && this.#gone.delete(oldest)) this.#records.delete(oldest)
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
