import { TensorSwapError } from '../../errors.js'
import { CHUNK_ELEMENTS } from '../../gradient/header.js'
import { protocolError } from '../envelope.js'
import { ENVELOPE_BYTES, type Frame } from '../frame.js'
import { runJob } from '../jobs/slice-job.js'
import type { Failure } from '../record/record.js'
import type { Operation, Phase, Source, SpreadOp } from './operation.js'
import { bytePlanOf, type ExactSlice } from './plan.js'
import type { ReductionOptions } from './reduction.js'
import { checksummed, frameBytesOf, frameChunk, unseal } from './slice-frame.js'

export interface SpreadOptions
  extends Pick<ReductionOptions, 'inputs' | 'outputs' | 'rank' | 'windows' | 'frames' | 'send' | 'chunkElements'> {
  op: SpreadOp
  /** The members' ids, in rank order. */
  contributors: string[]
  source?: Source
  /** A gather has a set of outputs for each rank. This gives more, if there are more ranks than the caller knew of. */
  newOutput?(length: number): Uint8Array
}

/** The slices that this rank sends to one other: `next`, and each `stride`th after it. */
interface Route {
  to: number
  next: number
  /** For each slice that is under way: the ranks that have yet to acknowledge it. */
  awaited: Map<number, Set<number>>
}

/**
 * One attempt at a broadcast, a gather or a barrier. In a gather, every rank sends each of its slices to each other. In
 * a broadcast, the source sends each slice once, to the rank that owns it, which passes it on to the rest.
 */
export class Spread implements Operation {
  readonly failure: Failure | undefined
  readonly #options: SpreadOptions
  /** The rank of a broadcast's source. */
  readonly #source: number | undefined
  /** The ranks that are not the source, or in a gather not this one. Slice k of a broadcast belongs to the kth. */
  readonly #receivers: number[]
  readonly #stride: number
  readonly #plan: ExactSlice[]
  readonly #routes: Route[] = []
  readonly #begun = new Set<number>()
  /** By set of outputs, and then by slice. */
  readonly #isFilled: Uint8Array[]
  #missing: number
  #state: 'new' | 'running' | 'ended' = 'new'

  constructor(options: SpreadOptions) {
    const { inputs, outputs, rank, contributors, source, newOutput, chunkElements = CHUNK_ELEMENTS } = options
    this.#options = options
    this.#source = source && contributors.indexOf(source.id)
    this.failure = source && this.#source === -1 ? sourceGone(source) : undefined
    const origin = this.#source ?? rank
    // Each rank starts with the next, so that they do not all send to the same one first.
    this.#receivers = contributors.slice(1).map((_, index) => (origin + 1 + index) % contributors.length)
    this.#stride = source ? Math.max(1, this.#receivers.length) : 1
    this.#plan = this.failure ? [] : bytePlanOf(inputs, this.#stride, chunkElements)
    const sets = source ? 1 : contributors.length
    while (newOutput && outputs.length < sets * inputs.length)
      outputs.push(newOutput(inputs[outputs.length % inputs.length].data.length))
    this.#isFilled = Array.from({ length: sets }, () => new Uint8Array(this.#plan.length))
    this.#missing = sets * this.#plan.length
    this.#begun.add(rank)
    if (origin !== rank) return
    this.#routes = this.#receivers.map((to, index) => ({ to, next: source ? index : 0, awaited: new Map() }))
  }

  get isDone(): boolean {
    const isSent = ({ next }: Route) => next >= this.#plan.length
    return this.#state !== 'new' && !this.failure && this.#missing === 0 && this.#routes.every(isSent)
  }

  start(): void {
    if (this.#state !== 'new') return
    this.#state = 'running'
    if (this.#receivers.length === 0) for (const slice of this.#plan.keys()) this.#keepOwn(slice)
    this.#sendAll()
  }

  setWeight(rank: number): void {
    this.#begun.add(rank)
    this.#sendAll()
  }

  /** Ignores a duplicate, and counts nothing of a chunk that it refuses. */
  receive(rank: number, phase: Phase, slice: number, frame: Frame): void {
    try {
      if (this.#state === 'ended') return
      if (this.#plan[slice] === undefined) throw protocolError(`chunk ${slice} in a round of ${this.#plan.length}`)
      if (phase === 'ack') this.#acknowledged(rank, slice)
      else this.#take(rank, phase, slice, frame)
    } finally {
      frame.release()
    }
  }

  commit(): void {
    if (this.#state === 'ended' || !this.isDone)
      throw new TensorSwapError('INTERNAL', 'a round was committed before it was done, or after it had ended')
    this.#state = 'ended'
  }

  abandon(): void {
    this.#state = 'ended'
  }

  #ownerOf(slice: number): number {
    return this.#receivers[slice % this.#stride]
  }

  /** The last slice of a route opens no window, so a small round needs no acknowledgement at all. */
  #needsAck(slice: number): boolean {
    return slice + this.#stride < this.#plan.length
  }

  #take(from: number, phase: Phase, slice: number, frame: Frame): void {
    const { rank, frames, send } = this.#options
    const source = this.#source
    const isOwner = source !== undefined && this.#ownerOf(slice) === rank
    const sender = source === undefined ? from : isOwner ? source : this.#ownerOf(slice)
    if (from !== sender || from === rank || rank === source || phase !== (isOwner ? 'scatter' : 'gather'))
      throw protocolError(`the ${phase} of chunk ${slice}, which rank ${from} does not owe rank ${rank}`)
    const set = source === undefined ? from : 0
    if (this.#isFilled[set][slice]) return
    const values = unseal(frame.bytes, this.#plan, slice, from)
    this.#fill(set, slice, ({ at, count }) => values.bytes.subarray(values.at + at, values.at + at + count))
    const rest = isOwner ? this.#receivers.filter((other) => other !== rank) : []
    if (rest.length > 0) send(rest, 'gather', slice, frame.retain())
    if (this.#needsAck(slice)) send([source ?? from], 'ack', slice, frames.take(ENVELOPE_BYTES))
  }

  #acknowledged(from: number, slice: number): void {
    const to = this.#source === undefined ? from : this.#ownerOf(slice)
    const route = this.#routes.find((one) => one.to === to)
    const awaited = route?.awaited.get(slice)
    if (!route || !awaited?.delete(from) || awaited.size > 0) return
    route.awaited.delete(slice)
    while (this.#sendNext(route));
  }

  /** One chunk to each rank in turn, so that all can begin at once. */
  #sendAll(): void {
    for (let hasSent = true; hasSent; ) {
      hasSent = false
      for (const route of this.#routes) if (this.#sendNext(route)) hasSent = true
    }
  }

  #sendNext(route: Route): boolean {
    const { inputs, windows, frames, send } = this.#options
    const { to, next: slice, awaited } = route
    const isRelayed = this.#source !== undefined
    // A rank that has not begun must keep whatever every owner passes on, which its own window would not bound.
    const window = isRelayed && this.#begun.size < windows.length ? 1 : windows[to]
    if (this.#state !== 'running' || slice >= this.#plan.length || awaited.size >= window) return false
    const frame = frames.take(frameBytesOf(this.#plan[slice]))
    const values = frameChunk(frame.bytes, this.#plan, slice)
    for (const { tensor, first, count, at } of this.#plan[slice].segments)
      values.bytes.set(inputs[tensor].data.subarray(first, first + count), values.at + at)
    runJob({ checks: [], passes: [], seal: checksummed(frame.bytes) })
    this.#keepOwn(slice)
    route.next += this.#stride
    awaited.set(slice, new Set(isRelayed ? this.#receivers : [to]))
    send([to], isRelayed ? 'scatter' : 'gather', slice, frame)
    return true
  }

  /** Copies a slice of this rank's inputs to its outputs. One copy of everything would hold up the thread's pings. */
  #keepOwn(slice: number): void {
    const { inputs, rank } = this.#options
    const set = this.#source === undefined ? rank : 0
    if (this.#isFilled[set][slice]) return
    this.#fill(set, slice, ({ tensor, first, count }) => inputs[tensor].data.subarray(first, first + count))
  }

  #fill(set: number, slice: number, bytesOf: (segment: ExactSlice['segments'][number]) => Uint8Array): void {
    const { inputs, outputs } = this.#options
    for (const segment of this.#plan[slice].segments)
      outputs[set * inputs.length + segment.tensor].set(bytesOf(segment), segment.first)
    this.#isFilled[set][slice] = 1
    this.#missing--
  }
}

function sourceGone({ id, rank }: Source): Failure {
  const advice = 'the ranks are numbered afresh by the next round or sync that succeeds, such as a barrier'
  return {
    code: 'WORKER_LOST',
    message: `the broadcast's source, ${id} of rank ${rank}, has left the group; ${advice}`,
  }
}
