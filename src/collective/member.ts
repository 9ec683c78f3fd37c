import { asTensorSwapError, type TensorSwapError } from '../errors.js'
import type { StepCall } from './attempt.js'
import type { CoordinatorEvents } from './coordinator.js'
import { Departure } from './departure.js'
import { Kind, type ParsedFrame, parseWorkerFrame } from './envelope.js'
import { EventQueue } from './event-queue.js'
import type { Frame } from './frame.js'
import { Joining } from './joining.js'
import { LinkStates } from './link-states.js'
import { coordinatorLost, dropped, left, misfit, notSynced, removed } from './member-errors.js'
import type { MemberOptions, ReduceCall, State } from './member-types.js'
import { parseRecord } from './record/parser.js'
import { Proposals } from './record/proposals.js'
import { type Drop, type Failure, type GroupRecord, NO_GROUP, ownSite, sitesOf } from './record/record.js'
import { Residuals } from './residuals.js'
import { Presence } from './sites/presence.js'
import { SiteReports } from './sites/reports.js'
import { Steps } from './steps.js'
import type { Summary } from './summary.js'
import { SyncSupply } from './sync-supply.js'

/** One worker's seat in a group. It does no I/O and has no clock. See docs/internals/rounds.md. */
export class GroupMember implements CoordinatorEvents {
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #presence: Presence
  readonly #reports: SiteReports
  readonly #joining: Joining
  readonly #steps: Steps
  readonly #supply: SyncSupply
  readonly #departure: Departure
  readonly #proposals: Proposals
  readonly #events = new EventQueue(
    () => this.#advance(),
    (error) => this.#end(asTensorSwapError(error)),
  )
  #record = NO_GROUP
  #version = -1
  #now = 0
  /**
   * Set once another seat has left with the site. This one stays only to answer the calls that the other made before
   * it left and that need no messages, such as a last free sync.
   */
  #partingError: TensorSwapError | undefined
  /** Set once this seat has ended. Later calls fail with it. */
  #endError: TensorSwapError | undefined

  constructor(options: MemberOptions) {
    const links = new LinkStates(options)
    const presence = new Presence(options)
    const reports = new SiteReports(options, links)
    const joining = new Joining(options, links, presence, reports)
    const corrupt = (seat: string, reason: string) => links.forgive(seat, reason) && this.#proposals.askForRetry()
    const residuals = new Residuals(options.budgetBytes)
    const steps = new Steps({ options, links, residuals, corrupt, handle: this.#handle.bind(this) })
    const supply = new SyncSupply(options, links, steps, reports)
    const departure = new Departure(options)
    this.#options = options
    this.#links = links
    this.#presence = presence
    this.#reports = reports
    this.#joining = joining
    this.#steps = steps
    this.#supply = supply
    this.#departure = departure
    this.#proposals = new Proposals({ options, links, presence, joining, steps, supply, departure })
  }

  record(version: number, text: string): void {
    this.#fromGroup(() => version > this.#version && this.#follow(version, parseRecord(text, this.#presence.seats)))
  }

  present(seats: string[]): void {
    this.#fromGroup(() => {
      if (this.#presence.update(seats)) this.#proposals.giveWay(this.#now)
      if (!this.#presence.isAbsent(this.#options.seat)) return
      throw dropped(`the coordinator heard nothing from it for ${this.#options.timeoutMs} ms`)
    })
  }

  lost(reason: string): void {
    this.#fromGroup(() => this.#endUnlessGoing(coordinatorLost(reason)))
  }

  /** Ends this seat at once, whatever is under way. */
  abort(): void {
    this.#handle(() => this.#endUnlessGoing(coordinatorLost('this worker has stopped')))
  }

  linked(seat: string): void {
    this.#fromGroup(() => this.#links.linked(seat, this.#now))
  }

  unlinked(seat: string, reason: string): void {
    this.#fromGroup(() => this.#links.unlinked(seat, reason))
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
      if (parsed.kind === Kind.report) this.#reports.receive(seat, parsed)
      this.#handle(() => this.#hear(seat, parsed))
    } finally {
      if (!isKept) frame.release()
    }
  }

  tick(elapsedMs: number): void {
    this.#fromGroup(() => {
      this.#now += elapsedMs
      this.#forget(this.#links.expire(this.#record, this.#now))
      this.#departure.error ??= this.#joining.expire(this.#record, this.#now)
      const patience = 2 * this.#options.timeoutMs
      const askedAt = this.#version < 0 ? 0 : this.#proposals.proposedAt
      if (askedAt !== undefined && this.#now - askedAt >= patience) this.lost(`it gave no answer in ${patience} ms`)
    })
  }

  allReduce(id: number, reduce: ReduceCall): void {
    this.#call({ id, isSync: false, reduce })
  }

  /** With `mustCompare`, the members compare their states even if they are known to be equal, so the sync is never free. */
  syncState(id: number, mustCompare = false): void {
    this.#call({ id, isSync: true, mustCompare })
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

  /** Leaves, with its whole site, once the calls already made have finished. The others do not count that as a loss. */
  leave(): void {
    this.#handle(() => {
      this.#departure.isLeaving = true
    })
  }

  get #isMember(): boolean {
    return ownSite(this.#record.members, this.#options) !== undefined
  }

  #call(call: Omit<StepCall, 'madeAt'>): void {
    const refuse = (error = this.#endError ?? left()) => this.#options.actions.settled(call.id, error)
    this.#handle(() => {
      if (this.#departure.isLeaving) refuse()
      else if (this.#isMember || this.#steps.call || this.#partingError) this.#steps.add({ ...call, madeAt: this.#now })
      // A joiner takes part in no step until a sync has made it a member.
      else if (!call.isSync || call.refusal) refuse(notSynced())
      else {
        this.#steps.add({ ...call, madeAt: this.#now })
        this.#joining.ready(this.#now)
      }
    }, refuse)
  }

  /** An error that the event throws ends this seat. */
  #handle(event: () => void, ifEnded?: () => void): void {
    this.#events.run(() => (this.#endError ? ifEnded?.() : event()))
  }

  #fromGroup(event: () => void): void {
    this.#handle(() => this.#partingError ?? event())
  }

  #hear(seat: string, parsed: ParsedFrame): void {
    if (parsed.kind === Kind.stateAck) this.#supply.donation?.acknowledge(seat, parsed, this.#now)
    if (parsed.kind === Kind.giveWay) this.#proposals.giveWay(this.#now)
  }

  #follow(version: number, record: GroupRecord): void {
    const before = this.#record
    const [was, own] = [before, record].map((one) => ownSite(sitesOf(one), this.#options))
    this.#version = version
    this.#record = record
    this.#proposals.follow(before, record, this.#now)
    if (!own) {
      if (was) this.#removed(record.dropped.find(({ seat }) => seat === was.seat))
      return
    }
    if (record.step > before.step && was) {
      const received = this.#joining.take(before)
      this.#supply.reset()
      if (!record.failure) this.#links.committed()
      if (this.#isMember) this.#steps.decide(record, received)
    }
    if (record.epoch !== before.epoch) this.#steps.abandon()
    this.#steps.inbox.discardBefore(record.epoch, record.step)
    this.#forget(this.#links.update(record, own))
  }

  #forget(seats: string[]): void {
    this.#steps.inbox.forget(seats)
    this.#joining.forget(seats)
    this.#reports.forget(seats)
  }

  /** If its calls did not match the group's, later ones get `CLOSED`: a training loop retries after `SHAPE_MISMATCH`. */
  #removed(drop: Drop | undefined): void {
    const error = removed(drop, this.#options.place)
    if (drop?.isMisfit) this.#steps.close(misfit('SHAPE_MISMATCH', drop.reason), true)
    if (drop?.hasLeft) {
      this.#partingError = error
      this.#links.close()
    } else this.#endUnlessGoing(error, true)
  }

  /** Does whatever the state now allows. Nothing here depends on which event led to it. */
  #advance(): void {
    if (this.#endError) return
    const [record, steps, departure, now] = [this.#record, this.#steps, this.#departure, this.#now]
    if (this.#partingError) {
      if (steps.call || departure.isLeaving || !steps.hasAnswers) this.#endUnlessGoing(this.#partingError, true)
      return
    }
    if (this.#version >= 0 && !departure.isDue(steps.call !== undefined))
      departure.error = this.#joining.advance(record)
    const isProposing = this.#proposals.proposedAt !== undefined
    if (departure.isDue(steps.call !== undefined) && departure.mayEnd(record, isProposing, now)) {
      this.#end(departure.error)
      return
    }
    if (this.#version < 0) return
    if (this.#isMember) {
      steps.start(record, now)
      this.#supply.advance(record, now)
    }
    this.#proposals.advance(this.#version, record, now)
  }

  /** A seat that was going anyway ends for its own reason. */
  #endUnlessGoing(error: TensorSwapError, isRecordFinal = false): void {
    const departure = this.#departure
    this.#end(departure.isDue(this.#steps.call !== undefined) ? departure.error : error, isRecordFinal)
  }

  #end(error: TensorSwapError | undefined, isRecordFinal = false): void {
    if (this.#endError) return
    this.#endError = error ?? left()
    this.#supply.reset()
    this.#steps.close(this.#endError, isRecordFinal)
    this.#links.close()
    // It is queued, so that calls made from within `settled` are refused before it.
    this.#events.run(() => this.#options.actions.ended(error))
  }
}
