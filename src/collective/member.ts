import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { StepCall } from './attempt.js'
import type { CoordinatorEvents } from './coordinator.js'
import { Disputes } from './disputes.js'
import { Kind, type ParsedFrame, parseWorkerFrame } from './envelope.js'
import type { Frame } from './frame.js'
import { Joining } from './joining.js'
import { LinkStates } from './link-states.js'
import { dropped, left, misfit, notSynced } from './member-errors.js'
import type { MemberOptions, ReduceCall, State } from './member-types.js'
import {
  accuse,
  type Drop,
  drop,
  type Failure,
  find,
  type GroupRecord,
  NO_GROUP,
  parseRecord,
  remove,
  retry,
  seatsOf,
} from './record.js'
import { Residuals } from './residuals.js'
import { commitOf, failureOrDropOf, withoutAbsent } from './step-decisions.js'
import { Steps } from './steps.js'
import type { Summary } from './summary.js'
import { SyncSupply } from './sync-supply.js'

/** A seat that sends this many corrupt chunks, with no commit between them, is accused. */
const MAX_CORRUPT_CHUNKS = 3
/** How long the leader delays commits for a joiner. In a busy group its proposals would otherwise always be stale. */
const GIVE_WAY_MS = 500

/** One worker's seat in a group. It does no I/O and has no clock. See docs/internals/rounds.md. */
export class GroupMember implements CoordinatorEvents {
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #disputes: Disputes
  readonly #joining: Joining
  readonly #steps: Steps
  readonly #supply: SyncSupply
  readonly #corruptChunks = new Map<string, number>()
  /** The event that is being handled, and then those that its actions have caused. */
  readonly #backlog: (() => void)[] = []
  #record = NO_GROUP
  #version = -1
  #present: Set<string> | undefined
  #now = 0
  #waitingSince = 0
  #shortSince = 0
  #givesWayUntil = 0
  /** When this seat proposed a change to the current record, if it has. */
  #proposedAt: number | undefined
  #needsRetry = false
  #isLeaving = false
  /** Set once this seat has ended. Later calls fail with it. */
  #endError: TensorSwapError | undefined

  constructor(options: MemberOptions) {
    this.#options = options
    this.#links = new LinkStates(options)
    this.#disputes = new Disputes(options.timeoutMs)
    this.#joining = new Joining(options, this.#links)
    const corrupt = (seat: string, reason: string) => this.#corrupt(seat, reason)
    const residuals = new Residuals(options.budgetBytes)
    this.#steps = new Steps({ options, links: this.#links, residuals, corrupt, handle: this.#handle.bind(this) })
    this.#supply = new SyncSupply(options, this.#links, this.#steps)
  }

  record(version: number, text: string): void {
    this.#handle(() => version > this.#version && this.#follow(version, parseRecord(text, this.#present)))
  }

  present(seats: string[]): void {
    this.#handle(() => {
      if (seats.some((seat) => this.#present?.has(seat) === false)) this.#givesWayUntil = this.#now + GIVE_WAY_MS
      this.#present = new Set(seats)
      if (this.#present.has(this.#options.seat)) return
      throw dropped(`the coordinator heard nothing from it for ${this.#options.timeoutMs} ms`)
    })
  }

  lost(reason: string): void {
    this.#handle(() => {
      const error = new TensorSwapError('COORDINATOR_LOST', `the group's coordinator was lost: ${reason}`)
      this.#end(this.#isLeaving && !this.#steps.call ? undefined : error)
    })
  }

  linked(seat: string): void {
    this.#handle(() => this.#links.linked(seat, this.#now))
  }

  unlinked(seat: string, reason: string): void {
    this.#handle(() => this.#links.unlinked(seat, reason))
  }

  /** Takes the reference. Throws only on a protocol error, and the link must then be closed. */
  frame(seat: string, frame: Frame): void {
    let isKept = false
    try {
      if (this.#endError || !this.#links.isLinked(seat)) return
      const parsed = parseWorkerFrame(frame)
      if (parsed.kind < Kind.state) {
        this.#steps.inbox.note(seat, parsed)
        isKept = true
        this.#handle(() => this.#steps.receive(this.#record, seat, parsed, this.#now), frame.release.bind(frame))
        return
      }
      if (parsed.kind === Kind.state) this.#joining.receive(this.#record, seat, parsed, this.#now)
      this.#handle(() => this.#hear(seat, parsed))
    } finally {
      if (!isKept) frame.release()
    }
  }

  tick(elapsedMs: number): void {
    this.#handle(() => {
      this.#now += elapsedMs
      this.#steps.inbox.forget(this.#links.expire(this.#record, this.#now))
      this.#joining.expire(this.#record, this.#now)
      const patience = 2 * this.#options.timeoutMs
      const askedAt = this.#version < 0 ? 0 : this.#proposedAt
      if (askedAt !== undefined && this.#now - askedAt >= patience) this.lost(`it gave no answer in ${patience} ms`)
    })
  }

  allReduce(id: number, reduce: ReduceCall): void {
    this.#call({ id, isSync: false, reduce })
  }

  syncState(id: number): void {
    this.#call({ id, isSync: true })
  }

  /** Uses up the turn of an invalid call. The step fails for all, unless it is a sync that needs no messages. */
  refuse(id: number, isSync: boolean, refusal: Failure): void {
    this.#call({ id, isSync, refusal })
  }

  summarize(summary: Summary | TensorSwapError): void {
    this.#handle(() => this.#supply.summarize(summary))
  }

  supplyState(state: State | TensorSwapError): void {
    this.#handle(() => this.#supply.donation?.supply(state))
  }

  /** Leaves once the calls already made have finished. The others do not count that as a lost worker. */
  leave(): void {
    this.#handle(() => {
      this.#isLeaving = true
    })
  }

  get #isMember(): boolean {
    return find(this.#record.members, this.#options.seat) !== undefined
  }

  #call(call: Omit<StepCall, 'madeAt'>): void {
    const refuse = (error = this.#endError ?? left()) => this.#options.actions.settled(call.id, error)
    this.#handle(() => {
      if (this.#isLeaving) refuse()
      else if (this.#isMember || this.#steps.call) this.#steps.add({ ...call, madeAt: this.#now })
      // A joiner takes part in no step until a sync has made it a member.
      else if (!call.isSync || call.refusal) refuse(notSynced())
      else {
        this.#steps.add({ ...call, madeAt: this.#now })
        this.#joining.ready(this.#now)
      }
    }, refuse)
  }

  /** Runs events one at a time. An error that one throws ends this seat. */
  #handle(event: () => void, ifEnded?: () => void): void {
    if (this.#backlog.push(() => (this.#endError ? ifEnded?.() : event())) > 1) return
    while (this.#backlog.length > 0) {
      try {
        this.#backlog[0]()
        if (!this.#endError) this.#advance()
      } catch (error) {
        this.#end(asTensorSwapError(error))
      } finally {
        this.#backlog.shift()
      }
    }
  }

  #hear(seat: string, parsed: ParsedFrame): void {
    if (parsed.kind === Kind.stateAck) this.#supply.donation?.acknowledge(seat, parsed, this.#now)
    if (parsed.kind === Kind.giveWay) this.#givesWayUntil = this.#now + GIVE_WAY_MS
  }

  #corrupt(seat: string, reason: string): void {
    const count = (this.#corruptChunks.get(seat) ?? 0) + 1
    this.#corruptChunks.set(seat, count)
    if (count < MAX_CORRUPT_CHUNKS) this.#needsRetry = true
    else this.#links.blame(seat, `${count} chunks were corrupt: ${reason}`)
  }

  #follow(version: number, record: GroupRecord): void {
    const { seat, minWorkers } = this.#options
    const before = this.#record
    const wasMember = this.#isMember
    const self = find(seatsOf(before), seat)
    this.#version = version
    this.#record = record
    this.#proposedAt = undefined
    if (!find(seatsOf(record), seat)) {
      if (self) this.#removed(record.dropped.find((one) => one.seat === seat))
      return
    }
    const isDecided = record.step > before.step
    if (isDecided && self) {
      const received = this.#joining.take(before)
      this.#supply.reset()
      if (!record.failure) this.#corruptChunks.clear()
      if (this.#isMember) this.#steps.decide(record, received)
    }
    if (record.epoch !== before.epoch) {
      this.#steps.abandon()
      this.#needsRetry = false
    }
    if (isDecided || !wasMember || record.members.length > before.members.length) this.#waitingSince = this.#now
    if (before.members.length >= minWorkers) this.#shortSince = this.#now
    if (!isDecided) this.#givesWayUntil = 0
    this.#steps.inbox.discardBefore(record.epoch, record.step)
    const gone = this.#links.update(record)
    this.#steps.inbox.forget(gone)
    this.#joining.forget(gone)
    this.#disputes.update(record, this.#now)
  }

  /** If its calls did not match the group's, later ones get `CLOSED`: a training loop retries after `SHAPE_MISMATCH`. */
  #removed({ reason = "the group's record no longer lists it", isMisfit }: Partial<Drop> = {}): void {
    if (isMisfit) this.#steps.close(misfit('SHAPE_MISMATCH', reason), true)
    const error = isMisfit ? misfit('CLOSED', reason) : dropped(reason)
    this.#end(this.#isLeaving && !this.#steps.call ? undefined : error, true)
  }

  /** Does whatever the state now allows. Nothing here depends on which event led to it. */
  #advance(): void {
    const record = this.#record
    if (this.#isLeaving && !this.#steps.call && !this.#isMember && this.#proposedAt === undefined) {
      this.#end(undefined)
      return
    }
    if (this.#version < 0) return
    this.#joining.advance(record)
    if (this.#isMember) {
      this.#steps.start(record, this.#now)
      this.#supply.advance(record, this.#now)
    }
    const next = this.#proposedAt === undefined && this.#change(record)
    if (!next) return
    this.#proposedAt = this.#now
    const dropped = next.dropped === record.dropped ? [] : next.dropped
    this.#options.actions.propose(this.#version, JSON.stringify({ ...next, dropped }))
  }

  /** The most urgent change that this seat should propose, if any. */
  #change(record: GroupRecord): GroupRecord | undefined {
    const [options, steps, now] = [this.#options, this.#steps, this.#now]
    const view = {
      options,
      record,
      steps,
      now,
      donation: this.#supply.donation,
      isLeaving: this.#isLeaving,
      waitingSince: this.#waitingSince,
      shortSince: this.#shortSince,
    }
    const commit = commitOf(view)
    // A round that every member has voted on commits, even if one of them has gone since.
    if (commit && now >= this.#givesWayUntil) return commit
    if (this.#isLeaving && !steps.call) return remove(record, [{ seat: options.seat, reason: 'it left' }])
    const tidied = this.#present && withoutAbsent(record, this.#present, options)
    if (tidied) return tidied
    const accusations = this.#links.accusations(record)
    if (accusations.length > 0) return accuse(record, accusations)
    const verdict = this.#disputes.verdict(record, now)
    if (verdict) return drop(record, [verdict], options)
    if (this.#needsRetry) return retry(record)
    const own = this.#joining.change(record) ?? this.#supply.change(record)
    return own ?? (this.#isMember && !commit ? failureOrDropOf(view) : undefined)
  }

  #end(error: TensorSwapError | undefined, isRecordFinal = false): void {
    if (this.#endError) return
    this.#endError = error ?? left()
    this.#supply.reset()
    this.#steps.close(this.#endError, isRecordFinal)
    this.#links.close()
    // It is queued, so that calls made from within `settled` are refused before it.
    this.#backlog.push(() => this.#options.actions.ended(error))
  }
}
