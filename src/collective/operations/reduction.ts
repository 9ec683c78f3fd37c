import { TensorSwapError } from '../../errors.js'
import { CHUNK_ELEMENTS } from '../../gradient/header.js'
import { isNarrow } from '../../kernels/exact.js'
import type { Frame, FramePool } from '../frame.js'
import { RunningJobs } from '../jobs/running-jobs.js'
import type { Checksummed, JobOutcome, JobPool, Pass } from '../jobs/slice-job.js'
import type { Failure } from '../record/record.js'
import type { Residuals } from '../residuals.js'
import { adopt, contribute, reduce, type Tensors } from './arithmetic.js'
import { reduceExactly } from './exact-arithmetic.js'
import type { Operation, Phase, ReduceOp } from './operation.js'
import { type Operand, planOf, type Slice, type WireMode } from './plan.js'
import { checksummed, damageError, frameBytesOf, frameChunk, unseal, type Values } from './slice-frame.js'

export type { Operand, WireMode }

export interface ReductionOptions {
  /** Sorted by name, and never changed. */
  inputs: Operand[]
  /** The same sizes as the inputs, with any contents. */
  outputs: Uint8Array[]
  op: ReduceOp
  wire: WireMode
  rank: number
  weight: number
  /** For each rank, how many of its chunks another may have sent ahead of their results. At least 1. */
  windows: number[]
  /** How much of that rank's window is worth using now. At least 1. */
  usefulWindow?(owner: number): number
  residuals: Residuals
  scope?: string | false
  generation?: number
  frames: FramePool
  /** Takes over one reference. The chunk starts at `ENVELOPE_BYTES`. */
  send(ranks: number[], phase: Phase, slice: number, frame: Frame): void
  chunkElements?: number
  /** Without it, every slice is computed within the call that makes it due. */
  elsewhere?: {
    pool: JobPool
    /** A job has found a chunk of this rank damaged, after `receive` had returned. The reduction will never be done. */
    damaged(rank: number, error: TensorSwapError): void
  }
}

/** The contributions that have come for a slice of ours. */
interface Contributions {
  /** By rank. */
  shares: (Values | undefined)[]
  /** In the order in which they came. */
  frames: Frame[]
  senders: number[]
}

function noContributions(): Contributions {
  return { shares: [], frames: [], senders: [] }
}

function protocolError(message: string): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', message)
}

/**
 * One attempt at one all-reduce among fixed ranks, with no I/O. Every rank sends each slice to its owner (scatter),
 * which sends the result to all (gather). A result is also the acknowledgement that opens the window.
 */
export class Reduction implements Operation {
  readonly #options: ReductionOptions
  readonly #ranks: number
  readonly #plan: Slice[]
  readonly #tensors: Tensors
  readonly #others: number[] = []
  /** NaN until it is set. */
  readonly #weights: Float32Array
  /** As they were given, for the slices that do not pass through f32. */
  readonly #exactWeights: Float64Array
  /** By owner: its first slice whose result is not here, and the first that we have not sent it. */
  readonly #oldest: number[] = []
  readonly #unsent: number[] = []
  readonly #hasResult: Uint8Array
  /** By slice: whether the job that gives its result has begun, after which any chunk for it is a duplicate. */
  readonly #isClosed: Uint8Array
  readonly #jobs: RunningJobs
  readonly #contributions = new Map<number, Contributions>()
  #missingResults: number
  #missingWeights: number
  #overflow: Failure | undefined
  #state: 'new' | 'running' | 'ended' = 'new'

  constructor(options: ReductionOptions) {
    const { inputs, outputs, op, wire, rank, windows, residuals, chunkElements = CHUNK_ELEMENTS } = options
    if (!windows.every((window) => window >= 1)) throw protocolError(`a window is at least 1; these are ${windows}`)
    this.#options = options
    this.#ranks = windows.length
    this.#plan = planOf(inputs, wire, this.#ranks, chunkElements, op === 'sum' || op === 'mean')
    const { scope, generation } = options
    const draftOf = (input: Operand) => (isNarrow(input.dtype) ? residuals.draft(input, scope, generation) : undefined)
    const drafts = wire === 'int8' ? inputs.map(draftOf) : undefined
    this.#tensors = { inputs, outputs, drafts, rank, ranks: this.#ranks }
    for (let owner = 0; owner < this.#ranks; owner++) {
      this.#oldest.push(owner)
      this.#unsent.push(owner)
      // Each rank starts with the next, so that they do not all send to the same one first.
      if (owner > 0) this.#others.push((rank + owner) % this.#ranks)
    }
    this.#hasResult = new Uint8Array(this.#plan.length)
    this.#isClosed = new Uint8Array(this.#plan.length)
    this.#jobs = new RunningJobs(options.elsewhere?.pool)
    this.#missingResults = this.#plan.length
    this.#weights = new Float32Array(this.#ranks).fill(Number.NaN)
    this.#exactWeights = new Float64Array(this.#ranks)
    this.#missingWeights = this.#ranks
    this.setWeight(rank, options.weight)
  }

  /** The outputs are whole, every weight is set, and all that others need has been handed to `send`. */
  get isDone(): boolean {
    return this.#state !== 'new' && this.#missingResults === 0 && this.#missingWeights === 0 && this.#jobs.isIdle
  }

  get failure(): Failure | undefined {
    const { op } = this.#options
    if (op === 'sum' || this.#weights.some((weight) => weight !== 0)) return this.#overflow
    return { code: 'BAD_ARGUMENT', message: `every worker gave a weight of 0, so there is no ${op}` }
  }

  /** Sends the first contributions. It needs no other rank's weight. */
  start(): void {
    if (this.#state !== 'new') return
    this.#state = 'running'
    // One chunk to each owner in turn, so that all can begin at once.
    for (let hasSent = true; hasSent; ) {
      hasSent = false
      for (const owner of this.#others) if (this.#scatterNext(owner)) hasSent = true
    }
    const { rank } = this.#options
    if (this.#ranks === 1) this.#gatherAlone()
    else for (let slice = rank; slice < this.#windowEnd(rank); slice += this.#ranks) this.#gatherIfWhole(slice)
  }

  /** Comes before that rank's chunks. The float kernels round it to f32. */
  setWeight(rank: number, weight: number): void {
    const rounded = Math.fround(weight)
    const known = this.#weights[rank]
    if (known === rounded) return
    if (known === undefined) throw protocolError(`there is no rank ${rank} among ${this.#ranks}`)
    if (!Number.isNaN(known)) throw protocolError(`rank ${rank} gave a weight of ${known}, and then ${weight}`)
    if (!(rounded >= 0 && Number.isFinite(rounded))) {
      throw protocolError(`rank ${rank} has a weight of ${weight}, which is negative or not a finite f32`)
    }
    this.#weights[rank] = rounded
    this.#exactWeights[rank] = weight
    this.#missingWeights--
  }

  /** Takes over the reference, even if it throws. Ignores a duplicate, and counts nothing of a chunk that it refuses. */
  receive(rank: number, phase: Phase, slice: number, frame: Frame): void {
    try {
      if (this.#state === 'ended') return
      this.#checkRoute(rank, phase, slice)
      if (this.#isClosed[slice]) return
      if (phase === 'scatter') this.#takeShare(rank, slice, frame)
      else this.#takeResult(rank, slice, frame)
    } finally {
      frame.release()
    }
    if (phase === 'scatter') this.#gatherIfWhole(slice)
  }

  /** Adopts the new residuals. */
  commit(): void {
    if (this.#state === 'ended' || !this.isDone) {
      throw new TensorSwapError('INTERNAL', 'a reduction was committed before it was done, or after it had ended')
    }
    this.#state = 'ended'
    const { drafts = [], rank, ranks } = this.#tensors
    const weighting = {
      rank,
      ranks,
      own: this.#weights[rank],
      total: this.#weights.reduce((sum, weight) => sum + weight),
    }
    this.#options.residuals.commit(
      drafts.filter((draft) => draft !== undefined),
      weighting,
    )
  }

  /** Releases its frames, and touches no input or output again. The residuals stay as they were. */
  abandon(): void {
    this.#state = 'ended'
    this.#jobs.cancel()
    for (const { frames } of this.#contributions.values()) for (const frame of frames) frame.release()
    this.#contributions.clear()
  }

  #checkRoute(rank: number, phase: Phase, slice: number): void {
    const own = this.#options.rank
    if (rank === own || this.#weights[rank] === undefined) throw protocolError(`a chunk cannot come from rank ${rank}`)
    if (this.#plan[slice] === undefined) {
      throw protocolError(`rank ${rank} sent chunk ${slice} in a round of ${this.#plan.length}`)
    }
    const owner = slice % this.#ranks
    if (phase === 'ack' || owner !== (phase === 'scatter' ? own : rank)) {
      throw protocolError(`rank ${rank} sent rank ${own} the ${phase} of chunk ${slice}, whose owner is rank ${owner}`)
    }
    if (slice >= (phase === 'scatter' ? this.#windowEnd(own) : this.#unsent[rank])) {
      throw protocolError(`rank ${rank} sent the ${phase} of chunk ${slice}, which is outside the window`)
    }
    if (Number.isNaN(this.#weights[rank])) throw protocolError(`rank ${rank} sent chunk ${slice} before its weight`)
  }

  #windowEnd(owner: number): number {
    return Math.min(this.#plan.length, this.#oldest[owner] + this.#options.windows[owner] * this.#ranks)
  }

  #unseal(rank: number, slice: number, { bytes }: Frame): Values {
    return unseal(bytes, this.#plan, slice, rank, this.#defersChecksum(slice))
  }

  /** An exact slice is used at once, so its checksums cannot wait for a job. */
  #defersChecksum(slice: number): boolean {
    return this.#options.elsewhere !== undefined && !('width' in this.#plan[slice])
  }

  #takeShare(rank: number, slice: number, frame: Frame): void {
    const received = this.#contributions.get(slice) ?? noContributions()
    if (received.shares[rank]) return
    received.shares[rank] = this.#unseal(rank, slice, frame)
    received.frames.push(frame.retain())
    received.senders.push(rank)
    this.#contributions.set(slice, received)
  }

  #takeResult(rank: number, slice: number, frame: Frame): void {
    const passes = adopt(this.#tensors, this.#plan[slice], this.#unseal(rank, slice, frame))
    this.#isClosed[slice] = 1
    const job = { checks: this.#checksOf(slice, [frame]), passes, seal: undefined }
    this.#jobs.run(job, [frame.retain()], (outcome) => {
      if (this.#settle(slice, outcome, [frame], [rank])) while (this.#scatterNext(rank));
    })
  }

  /** The checksums that `#unseal` has left to a job. */
  #checksOf(slice: number, frames: Frame[]): Checksummed[] {
    return this.#defersChecksum(slice) ? frames.map(({ bytes }) => checksummed(bytes)) : []
  }

  /** Counts the result that a job has adopted, unless one of the frames that it read was damaged. */
  #settle(slice: number, { damage, nonFinite }: JobOutcome, frames: Frame[], senders: number[]): boolean {
    if (damage) {
      const rank = senders[damage.check]
      this.#options.elsewhere?.damaged(rank, damageError(frames[damage.check].bytes, slice, rank, damage.found))
      return false
    }
    const { drafts } = this.#tensors
    const { segments } = this.#plan[slice]
    // A job's passes go through the segments once, or twice if it reduces them too.
    for (const pass of nonFinite) {
      const draft = drafts?.[segments[pass % segments.length].tensor]
      if (draft) draft.isSpoiled = true
    }
    this.#hasResult[slice] = 1
    this.#missingResults--
    const owner = slice % this.#ranks
    while (this.#hasResult[this.#oldest[owner]]) this.#oldest[owner] += this.#ranks
    return true
  }

  #scatterNext(owner: number): boolean {
    const slice = this.#unsent[owner]
    if (this.#state !== 'running' || slice >= this.#windowEnd(owner)) return false
    const { frames, rank, send, usefulWindow } = this.#options
    if (usefulWindow && slice >= this.#oldest[owner] + usefulWindow(owner) * this.#ranks) return false
    const layout = this.#plan[slice]
    const frame = frames.take(frameBytesOf(layout))
    const passes = contribute(this.#tensors, layout, this.#weights[rank], frameChunk(frame.bytes, this.#plan, slice))
    this.#unsent[owner] += this.#ranks
    const job = { checks: [], passes, seal: checksummed(frame.bytes) }
    this.#jobs.run(job, [frame], () => send([owner], 'scatter', slice, frame.retain()))
    return true
  }

  #gatherIfWhole(slice: number): void {
    const received = this.#contributions.get(slice)
    if (received?.frames.length === this.#others.length) this.#gather(slice, received)
  }

  #gather(slice: number, { shares, frames, senders }: Contributions): void {
    if (this.#state !== 'running') return
    const { send } = this.#options
    const layout = this.#plan[slice]
    const frame = this.#options.frames.take(frameBytesOf(layout))
    const result = frameChunk(frame.bytes, this.#plan, slice)
    const summing = this.#reduce(layout, shares, result)
    // The round can only fail now, and no rank may vote on it.
    if (this.#overflow) {
      frame.release()
      return
    }
    const passes = summing.concat(adopt(this.#tensors, layout, result))
    const seal = this.#ranks > 1 ? checksummed(frame.bytes) : undefined
    this.#contributions.delete(slice)
    this.#isClosed[slice] = 1
    this.#jobs.run({ checks: this.#checksOf(slice, frames), passes, seal }, [...frames, frame], (outcome) => {
      if (!this.#settle(slice, outcome, frames, senders)) return
      if (seal) send([...this.#others], 'gather', slice, frame.retain())
      else if (this.#options.elsewhere) this.#gatherAlone()
    })
  }

  #reduce(layout: Slice, shares: Contributions['shares'], to: Values): Pass[] {
    const { op, inputs } = this.#options
    if ('width' in layout) {
      this.#overflow ??= reduceExactly(inputs, layout, op, shares, this.#exactWeights, to)
      return []
    }
    // With no weight at all there is nothing to average, and the result is zeros.
    const divisor = op === 'mean' ? this.#weights.reduce((sum, weight) => sum + weight) || 1 : 1
    return reduce(this.#tensors, layout, shares, this.#weights, divisor, to)
  }

  /** A rank with no others keeps to its window too, so that a pool never holds a frame for every slice. */
  #gatherAlone(): void {
    while (this.#unsent[0] < this.#windowEnd(0)) this.#gather(this.#unsent[0]++, noContributions())
  }
}
