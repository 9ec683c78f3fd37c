// Runs the slices of large rounds on the addon's threads, so that more cores give a faster round.
import { availableParallelism } from 'node:os'
import { checkInteger } from '../arguments.js'
import type { Checksummed, JobOutcome, JobPool, Pass, SliceJob } from '../collective/jobs/slice-job.js'
import type { ReduceCall } from '../collective/member-types.js'
import { addon, type JobQueue } from '../kernels/addon.js'

/** With fewer cores the lanes need them all, and a hand-over costs more than it saves. */
const LEAST_CORES = 4
/** More than this only compete for the memory's bandwidth. */
const DEFAULT_MAX_THREADS = 4
const MAX_THREADS = 64
/** A smaller round is over sooner than threads would wake for it. */
const LEAST_ROUND_BYTES = 2 << 20

/** How many threads a peer's rounds use. If the user has said, even the smallest round uses them. */
export interface RoundThreads {
  count: number
  leastRoundBytes: number
}

export function roundThreads(
  given = process.env.TENSORSWAP_ROUND_THREADS,
  cores = availableParallelism(),
): RoundThreads {
  if (given) {
    const count = checkInteger('TENSORSWAP_ROUND_THREADS', /^\d+$/.test(given) ? Number(given) : given, 0, MAX_THREADS)
    return { count, leastRoundBytes: 0 }
  }
  const count = cores < LEAST_CORES ? 0 : Math.min(DEFAULT_MAX_THREADS, Math.floor(cores / 2))
  return { count, leastRoundBytes: LEAST_ROUND_BYTES }
}

/** A job in the form that `JobReader` in `native/job-binding.cc` reads. */
class FlatJob {
  readonly numbers: number[] = []
  readonly arrays: Uint8Array[] = []

  constructor(ticket: number, { checks, passes, seal }: SliceJob) {
    this.numbers.push(ticket)
    this.#chunks(checks)
    this.numbers.push(passes.length)
    for (const pass of passes) this.#pass(pass)
    this.#chunks(seal ? [seal] : [])
  }

  #range(array: Uint8Array, at: number): void {
    this.arrays.push(array)
    this.numbers.push(at)
  }

  #chunks(chunks: Checksummed[]): void {
    this.numbers.push(chunks.length)
    for (const { bytes, start, checksumAt } of chunks) {
      this.#range(bytes, start)
      this.numbers.push(checksumAt)
    }
  }

  #pass({ terms, count, divisor, target, at, format, feedback }: Pass): void {
    const { numbers } = this
    numbers.push(count, divisor, format)
    this.#range(target, at)
    numbers.push(terms.length)
    for (const term of terms) {
      numbers.push(term.format, term.weight)
      this.#range(term.bytes, term.at)
    }
    if (feedback === undefined) return
    numbers.push(feedback.divisor)
    this.#range(feedback.next, feedback.at)
    numbers.push(feedback.current ? 1 : 0)
    if (feedback.current) this.#range(feedback.current, feedback.at)
  }
}

/** The addon's threads, as a pool. They end with the thread that started them, and do not keep it running. */
export class JobThreads implements JobPool {
  readonly #queue: JobQueue | undefined
  /** By ticket. A job is kept here because the addon holds only the addresses of its arrays. */
  readonly #running = new Map<number, { job: SliceJob; done(outcome: JobOutcome): void }>()
  #numbers = new Float64Array(256)
  #lastTicket = 0

  private constructor(count: number) {
    this.#queue = addon?.startJobQueue?.(count, () => this.#finish())
  }

  /** Undefined without the addon's float kernels, or if the system gives no thread. */
  static start(count: number): JobThreads | undefined {
    const threads = new JobThreads(count)
    return threads.#queue && threads
  }

  run(job: SliceJob, done: (outcome: JobOutcome) => void): number {
    const ticket = ++this.#lastTicket
    const { numbers, arrays } = new FlatJob(ticket, job)
    if (this.#numbers.length < numbers.length) this.#numbers = new Float64Array(2 * numbers.length)
    this.#numbers.set(numbers)
    this.#queue?.add(this.#numbers, arrays)
    this.#running.set(ticket, { job, done })
    return ticket
  }

  cancel(tickets: number[]): void {
    this.#queue?.cancel(BigInt64Array.from(tickets, BigInt))
    for (const ticket of tickets) this.#running.delete(ticket)
  }

  #finish(): void {
    const numbers = this.#queue?.takeOutcomes() ?? []
    for (let at = 0; at < numbers.length; ) {
      const [ticket, check, found, nonFiniteCount] = numbers.slice(at, at + 4)
      const nonFinite = numbers.slice(at + 4, at + 4 + nonFiniteCount)
      at += 4 + nonFiniteCount
      const running = this.#running.get(ticket)
      this.#running.delete(ticket)
      running?.done(check < 0 ? { nonFinite } : { damage: { check, found }, nonFinite })
    }
  }
}

/** All of a thread's groups share one pool, which starts with the first round that needs it. */
let shared: { pool: JobThreads | undefined } | undefined

export function poolFor({ inputs }: ReduceCall, { count, leastRoundBytes }: RoundThreads): JobPool | undefined {
  if (count === 0 || inputs.reduce((bytes, { data }) => bytes + data.length, 0) < leastRoundBytes) return undefined
  shared ??= { pool: JobThreads.start(count) }
  return shared.pool
}
