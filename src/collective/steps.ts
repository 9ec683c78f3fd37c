import { TensorSwapError } from '../errors.js'
import { type AttemptContext, type DescribedCall, StepAttempt, type StepCall } from './attempt.js'
import { describe, digestOf } from './description.js'
import type { ParsedFrame } from './envelope.js'
import { Inbox, MAX_ACTIVE_STEPS } from './inbox.js'
import type { Outcome, ReduceCall, State } from './member-types.js'
import { RoundMeter } from './metrics/round-meter.js'
import { type GroupRecord, joinersOf } from './record/record.js'

/** Blanks what may differ between the shards of one site. */
const OF_NO_SHARD: Partial<ReduceCall> = { inputs: [], wire: 'exact', fingerprint: undefined }

interface Decision {
  /** The record that decided the step. */
  record: GroupRecord
  state?: State
}

type MeteredCall = StepCall & { meter: RoundMeter }

/** This seat's calls: gives each its step, keeps the first few active, and settles them in order. */
export class Steps {
  readonly inbox = new Inbox()
  readonly #context: AttemptContext
  readonly #calls: MeteredCall[] = []
  /** One for each of the first calls. */
  #attempts: StepAttempt[] = []
  /** Steps that failed before this seat called them. */
  readonly #decisions: Decision[] = []
  /** Set if a `syncState` as the next call would be free: it then gives this at once, and sends no message. */
  #freeSync: Outcome | undefined
  #followsSync = false
  #described: Pick<DescribedCall, 'description' | 'digest'> | undefined

  constructor(context: AttemptContext) {
    this.#context = context
  }

  /** The call for the record's next step. */
  get call(): MeteredCall | undefined {
    return this.#calls[0]
  }

  get attempt(): StepAttempt | undefined {
    return this.#attempts[0]
  }

  get hasLaterCall(): boolean {
    return this.#calls.length > 1
  }

  /** Whether the last call that settled was a free sync. */
  get followsSync(): boolean {
    return this.#followsSync
  }

  /** Whether the next call may settle at once, with no message. */
  get hasAnswers(): boolean {
    return this.#freeSync !== undefined || this.#decisions.length > 0
  }

  add(call: StepCall): void {
    this.#calls.push({ ...call, meter: new RoundMeter(this.#context.options.clock, call.reduce?.op === 'broadcast') })
    this.#settle()
  }

  /** Follows the record that decides the next step. A joiner that it lets in has no attempt. */
  decide(record: GroupRecord, received: { isDue: boolean; state: State | undefined }): void {
    const attempt = this.attempt
    const state = received.isDue ? received.state : undefined
    const isHeld = this.call?.isSync ? (received.isDue ? state : attempt) !== undefined : attempt?.hasVoted
    if (!record.failure && !isHeld) {
      throw new TensorSwapError('PROTOCOL_ERROR', 'the group committed a step whose result this worker does not hold')
    }
    this.#attempts.shift()
    if (record.failure) attempt?.abandon()
    else attempt?.commit()
    this.#decisions.push({ record, state })
    this.#settle()
  }

  abandon(): void {
    for (const attempt of this.#attempts) attempt.abandon()
    this.#attempts = []
  }

  /** Starts an attempt for each call that can have one. The record must have this seat as a member. */
  start(record: GroupRecord, now: number): void {
    while (this.#attempts.length < Math.min(this.#calls.length, MAX_ACTIVE_STEPS)) {
      const index = this.#attempts.length
      if (!this.#canStart(record, index)) return
      const attempt = new StepAttempt(this.#context, this.#describe(index), record, record.step + index, now)
      this.#attempts.push(attempt)
      attempt.start()
      for (const { seat } of attempt.senders) {
        for (const parsed of this.inbox.take(seat, record.epoch, record.step + index))
          attempt.receive(seat, parsed, now)
      }
    }
  }

  /** Takes the frame's reference. */
  receive(record: GroupRecord, seat: string, parsed: ParsedFrame, now: number): void {
    parsed.arrivedAt = this.#context.options.clock?.now()
    const index = parsed.step - record.step
    if (parsed.epoch > record.epoch) this.inbox.keep(seat, parsed)
    else if (parsed.epoch < record.epoch || index < 0) parsed.frame.release()
    else if (index < this.#attempts.length) this.#attempts[index].receive(seat, parsed, now)
    else this.inbox.keep(seat, parsed)
  }

  /** Fails every call. A round that this seat has voted on may have committed, unless the record says otherwise. */
  close(error: TensorSwapError, isRecordFinal: boolean): void {
    const voted = this.#attempts.map(({ hasVoted }, index) => hasVoted && !this.#calls[index].isSync && !isRecordFinal)
    this.abandon()
    this.inbox.forget()
    for (const [index, { id }] of this.#calls.splice(0).entries()) {
      const message = `the round may have committed on the others; join and sync again: ${error.message}`
      const outcome = voted[index] ? new TensorSwapError('ROUND_OUTCOME_UNKNOWN', message, { cause: error }) : error
      this.#context.options.actions.settled(id, outcome)
    }
  }

  /** A loop makes the same call again and again, so the last digest is kept. */
  #describe(index: number): DescribedCall {
    const call = this.#calls[index]
    const followsSync = index === 0 && this.#followsSync
    const description = describe(call.reduce, followsSync, call.mustCompare)
    if (this.#described?.description !== description) this.#described = { description, digest: digestOf(description) }
    const terms = () => describe(call.reduce && { ...call.reduce, ...OF_NO_SHARD }, followsSync, call.mustCompare)
    return { ...call, ...this.#described, terms }
  }

  #canStart(record: GroupRecord, index: number): boolean {
    const { reduce, refusal } = this.#calls[index]
    if (refusal || this.#context.links.missing(record.members).length > 0) return false
    // A sync may turn out to be free, and so take no number, or may change the members.
    if (!reduce) return index === 0
    if (record.members.length < this.#context.options.minWorkers) return false
    return this.#calls.slice(0, index).every((earlier) => earlier.reduce && !shareResiduals(earlier.reduce, reduce))
  }

  #settle(): void {
    const { actions, minWorkers } = this.#context.options
    for (let call = this.call; call; call = this.call) {
      const free = call.isSync && !call.mustCompare ? this.#freeSync : undefined
      const decision = free ? undefined : this.#decisions.shift()
      if (!free && !decision) return
      this.#calls.shift()
      this.#freeSync = undefined
      this.#followsSync = free !== undefined
      if (free) actions.settled(call.id, free)
      if (!decision) continue
      const { record, state } = decision
      const { round, totalRounds, members, failure } = record
      const outcome: Outcome = { round, totalRounds, contributors: members.map(({ peerId }) => peerId) }
      if (!call.isSync && record.isAligned && members.length >= minWorkers && joinersOf(record).length === 0)
        this.#freeSync = outcome
      if (call.isSync && members.some(({ isNew }) => isNew)) outcome.hasAdmitted = true
      if (state) outcome.state = state
      if (failure) actions.settled(call.id, new TensorSwapError(failure.code, failure.message))
      else
        actions.settled(call.id, call.isSync ? outcome : { ...outcome, measures: call.meter.measures(record.slowest) })
    }
  }
}

function shareResiduals(earlier: ReduceCall, later: ReduceCall): boolean {
  if (earlier.wire !== 'int8' || later.wire !== 'int8' || earlier.scope !== later.scope) return false
  const names = new Set(earlier.inputs.map(({ name }) => name))
  return later.inputs.some(({ name }) => names.has(name))
}
