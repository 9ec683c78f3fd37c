// Shares a peer's memory among downloads by slow clients, such as the Hub mirror's. A download holds blocks only
// during its turn.
import { BLOCK_BYTES } from '../dag/cut.js'
import { abortError, throwIfAborted } from '../errors.js'
import { DEFAULT_WATERMARKS, type MemoryBudget, ReadAhead } from '../exchange/read-ahead.js'

/** A turn holds the block that is being written and the one that is awaited, and neither counts as read-ahead. */
const TURN_BYTES = 2 * BLOCK_BYTES
/** While others wait, a turn ends once its client has taken nothing for `stalled`, or it has lasted for `longest`. */
const CONTESTED_MS = { stalled: 50, longest: 1000 }
/** With nobody waiting, a stalled client keeps its blocks this long. Others read further ahead without them. */
const STALLED_MS = 5000
const CHECK_EVERY_MS = 25
/** Stalled clients can tie up this share of the budget at most, in writes of whole blocks. */
const PINNED_SHARE = 1 / 4
/**
 * Turns take this share of the budget at most, and so does what they read ahead. The process needs the rest, because
 * sockets and threads have buffers too, and what a turn drops waits for the garbage collector.
 */
const TURNS_SHARE = 1 / 4
/** A snapshot is fetched 8 files at a time, and with this they all read ahead in the default budget. */
const MAX_READ_AHEAD_BYTES = 8 * BLOCK_BYTES
/** A thread reads a block into a buffer outside the budget, and has only this many to reuse. */
const LOCAL_READS = 4
/** A read that takes longer is waiting for something other than a thread, so it stops holding up the others. */
const LOCAL_READ_MS = 1000

export class Turn {
  /** When the client stopped taking bytes, on the clock of `performance.now()`. It is undefined while it keeps up. */
  stalledAt: number | undefined
  readonly startedAt = performance.now()
  readonly readAheadBytes: number
  readonly #over = new AbortController()

  constructor(readAheadBytes: number) {
    this.readAheadBytes = readAheadBytes
  }

  /** Aborts when the turn is over. Its holder must then let go of its blocks. */
  get signal(): AbortSignal {
    return this.#over.signal
  }

  end(): void {
    this.#over.abort()
  }
}

export class MemoryTurns {
  readonly #budget: MemoryBudget
  readonly #running = new Set<Turn>()
  /** The functions that start the waiting downloads' turns, in order of arrival. */
  readonly #waiting = new Set<() => void>()
  /** The functions that start the reads from this machine's disks that wait, in order of arrival. */
  readonly #waitingReads: (() => void)[] = []
  #localReads = 0
  #pinnedBytes = 0
  #timer: NodeJS.Timeout | undefined

  constructor(budget: MemoryBudget) {
    this.#budget = budget
  }

  /** The turn also ends when `signal` aborts. */
  take(signal: AbortSignal): Promise<Turn> {
    throwIfAborted(signal)
    const { promise, resolve, reject } = Promise.withResolvers<Turn>()
    // A download that waits counts as a consumer already, so that the others read less far ahead and leave it room.
    const account = new ReadAhead(this.#budget, DEFAULT_WATERMARKS)
    const giveUp = (): void => {
      this.#waiting.delete(start)
      account.close()
      reject(abortError(signal))
    }
    const start = (): void => {
      const turn = new Turn(this.#spareReadAheadBytes())
      const end = (): void => turn.end()
      account.asked(TURN_BYTES)
      this.#running.add(turn)
      signal.removeEventListener('abort', giveUp)
      signal.addEventListener('abort', end)
      turn.signal.addEventListener('abort', () => {
        signal.removeEventListener('abort', end)
        this.#running.delete(turn)
        account.close()
        // The turn's other listeners have yet to free its read-ahead.
        queueMicrotask(() => this.#admit())
      })
      resolve(turn)
    }
    signal.addEventListener('abort', giveUp)
    this.#waiting.add(start)
    this.#admit()
    this.#timer ??= setInterval(() => this.#check(), CHECK_EVERY_MS).unref()
    return promise
  }

  /**
   * Reserves a block that a write holds until the client takes it, even after its turn. Returns false if there is no
   * room.
   */
  pin(): boolean {
    const { limitBytes, freeBytes } = this.#budget
    if (freeBytes < BLOCK_BYTES || this.#pinnedBytes + BLOCK_BYTES > limitBytes * PINNED_SHARE) return false
    this.#pinnedBytes += BLOCK_BYTES
    this.#budget.usedBytes += BLOCK_BYTES
    return true
  }

  unpin(): void {
    this.#pinnedBytes -= BLOCK_BYTES
    this.#budget.usedBytes -= BLOCK_BYTES
  }

  /** Runs a read of a block that is on this machine, once few enough others are running. */
  async readLocally<Value>(read: () => Promise<Value>): Promise<Value> {
    if (++this.#localReads > LOCAL_READS) await new Promise<void>((resolve) => this.#waitingReads.push(resolve))
    const over = Promise.withResolvers<void>()
    const timer = setTimeout(over.resolve, LOCAL_READ_MS)
    void over.promise.then(() => {
      clearTimeout(timer)
      this.#localReads--
      this.#waitingReads.shift()?.()
    })
    return read().finally(over.resolve)
  }

  /** A new turn gets no more than an equal part, and no more than the running ones have left. */
  #spareReadAheadBytes(): number {
    const allBytes = this.#budget.limitBytes * TURNS_SHARE
    const takenBytes = [...this.#running].reduce((sum, turn) => sum + turn.readAheadBytes, 0)
    const equalBytes = allBytes / (1 + this.#running.size + this.#waiting.size)
    return Math.floor(Math.min(MAX_READ_AHEAD_BYTES, equalBytes, allBytes - takenBytes))
  }

  /** One download always runs, even if the peer's other consumers have all of the memory. */
  #admit(): void {
    for (const start of this.#waiting) {
      const { freeBytes, limitBytes } = this.#budget
      // Only one of a turn's two blocks is ever in memory beside what it reads ahead.
      const isFull = freeBytes < TURN_BYTES || this.#running.size * BLOCK_BYTES >= limitBytes * TURNS_SHARE
      if (this.#running.size > 0 && isFull) return
      this.#waiting.delete(start)
      start()
    }
  }

  #check(): void {
    const now = performance.now()
    this.#admit()
    let unserved = this.#waiting.size
    for (const turn of [...this.#running]) {
      const stalledMs = now - (turn.stalledAt ?? now)
      const isInTheWay = stalledMs > CONTESTED_MS.stalled || now - turn.startedAt > CONTESTED_MS.longest
      if (stalledMs > STALLED_MS || (isInTheWay && unserved-- > 0)) turn.end()
    }
    if (this.#running.size + this.#waiting.size > 0) return
    clearInterval(this.#timer)
    this.#timer = undefined
  }
}
