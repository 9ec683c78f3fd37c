import { BLOCK_BYTES } from '../../dag/cut.js'
import { MAX_LIFETIME_MS } from './claim.js'

/** The connections that the claimers open between them, unless their rates ask for more. */
const CONNECTIONS = 8
/** With two, one carries bytes while the other waits for an answer. */
const MIN_CONNECTIONS = 2
/** A member adds a connection for each 24 Mbit/s that it gets, in case the origin limits each connection... */
const BYTES_PER_MS_PER_CONNECTION = 3000
/** ...and goes past `CONNECTIONS` above 1.2 Gbit/s. */
const FAST = { bytesPerMs: 150_000, connections: 16 }
const MAX_RUN_BYTES = 64 * BLOCK_BYTES
/**
 * A run is sized to take this long. A file is hashed only up to its first gap, so what is under way at the end is hashed
 * after it. Among others, longer runs save messages.
 */
const RUN_MS = { alone: 400, shared: 2000 }
/** Against a distant origin, a lone member's run takes this many times a request's latency. */
const RUN_LATENCIES = 50
/** At the end a run takes no less than this, since each request costs a round trip. */
const SHORTEST_RUN_MS = 150
/** The runs under way hold at most this share of what has been read so far. Ordered blocks must not fall far behind. */
const GROWTH = { bulk: 3, ordered: 0.15 }
/** Near the end, a run is the rest divided by this many times the connections. */
const END_DIVISOR = 1.5
const MIN_LIFETIME_MS = 4000
/** A claim lasts for at least the time of this many blocks. */
const LIFETIME_BLOCKS = 2
/** The rate forgets with this time constant, counted in time spent reading. */
const RATE_MEMORY_MS = 1500
/** A longer wait for a first byte is a retry or a queue, and says nothing of the next request. */
const MAX_LATENCY_MS = 300
const LATENCY_WEIGHT = 0.25

/** Measures this member's rate from the origin, and derives from it how much to read at once. */
export class Pace {
  /** How long a request usually waits for its first byte. */
  latencyMs = 0
  /** All that has come. */
  totalBytes = 0
  #bytes = 0
  #ms = 0
  /** Time, counted once for each read that was under way. */
  #readMs = 0
  #measuredAt = 0

  /** The rate of one read. It is zero until a block's worth has come. */
  get readBytesPerMs(): number {
    return this.totalBytes < BLOCK_BYTES ? 0 : this.#bytes / Math.max(this.#readMs, 1)
  }

  /** The rate of all reads together. It too is zero at first. */
  get bytesPerMs(): number {
    return this.totalBytes < BLOCK_BYTES ? 0 : this.#bytes / Math.max(this.#ms, 1)
  }

  get lifetimeMs(): number {
    const blockMs = this.readBytesPerMs > 0 ? BLOCK_BYTES / this.readBytesPerMs : 0
    return Math.round(Math.min(Math.max(LIFETIME_BLOCKS * blockMs, MIN_LIFETIME_MS), MAX_LIFETIME_MS))
  }

  /** Brings the rate up to `now`. Call it before `readCount` changes: time with no read is not counted. */
  measure(bytes: number, readCount: number, now: number): void {
    const elapsedMs = readCount > 0 ? now - this.#measuredAt : 0
    const kept = Math.exp(-elapsedMs / RATE_MEMORY_MS)
    this.totalBytes += bytes
    this.#bytes = this.#bytes * kept + bytes
    this.#ms = this.#ms * kept + elapsedMs
    this.#readMs = this.#readMs * kept + elapsedMs * readCount
    this.#measuredAt = now
  }

  answered(waitedMs: number): void {
    this.latencyMs += LATENCY_WEIGHT * (Math.min(waitedMs, MAX_LATENCY_MS) - this.latencyMs)
  }

  connections(claimers: number): number {
    const { bytesPerMs } = this
    if (bytesPerMs >= FAST.bytesPerMs) return FAST.connections
    const share = claimers > 2 * CONNECTIONS ? 1 : Math.max(MIN_CONNECTIONS, Math.ceil(CONNECTIONS / claimers))
    return Math.min(Math.max(share, Math.ceil(bytesPerMs / BYTES_PER_MS_PER_CONNECTION)), CONNECTIONS)
  }

  /** The size of a run while the end is far off. */
  runBytes(connections: number, isBulk: boolean, isAlone: boolean): number {
    const aloneMs = Math.max(RUN_MS.alone, RUN_LATENCIES * this.latencyMs)
    const runMs = Math.min(RUN_MS.shared, isAlone ? aloneMs : RUN_MS.shared)
    const grownBytes = (GROWTH[isBulk ? 'bulk' : 'ordered'] * this.totalBytes) / connections
    return Math.max(BLOCK_BYTES, Math.min(this.readBytesPerMs * runMs, grownBytes, MAX_RUN_BYTES))
  }

  /** How much must be left to read, by `reads` connections in all, for runs to keep their size. */
  horizonBytes(runBytes: number, reads: number): number {
    return runBytes * reads * END_DIVISOR
  }

  /** The size of a run that lets all connections finish together. */
  shrunk(runBytes: number, leftBytes: number, reads: number): number {
    const shareBytes = leftBytes / (reads * END_DIVISOR)
    return Math.min(runBytes, Math.max(BLOCK_BYTES, this.readBytesPerMs * SHORTEST_RUN_MS, shareBytes))
  }
}
