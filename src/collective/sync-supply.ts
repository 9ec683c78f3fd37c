import { TensorSwapError } from '../errors.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions } from './member-types.js'
import { amend, donorOf, find, type GroupRecord, receiversOf } from './record.js'
import { Donation } from './state-transfer.js'
import { workersAfterSync } from './step-decisions.js'
import type { Steps } from './steps.js'
import { isSummary, type Summary } from './summary.js'

/** What a member supplies to one sync: a summary of its state if the members compare theirs, and the state if it is the donor. */
export class SyncSupply {
  donation: Donation | undefined
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #steps: Steps
  #hasAsked = false
  #summary: Summary | undefined

  constructor(options: MemberOptions, links: LinkStates, steps: Steps) {
    this.#options = options
    this.#links = links
    this.#steps = steps
  }

  /** Asks the caller for what the sync needs, and sends the state. The record must have this seat as a member. */
  advance(record: GroupRecord, now: number): void {
    const { call, attempt } = this.#steps
    const { seat, minWorkers, actions } = this.#options
    if (!call?.isSync || call.refusal) return
    if (!record.isAligned && !this.#hasAsked) {
      this.#hasAsked = true
      actions.needSummary(call.id)
    }
    // The donor changes if it is lost, or if a founder with a more advanced state arrives during the sync.
    if (donorOf(record)?.seat !== seat) return
    if (!this.donation && attempt?.haveAllBegun) {
      if (receiversOf(record).length === 0 || workersAfterSync(record) < minWorkers) return
      this.donation = new Donation(this.#options, this.#links, record.step, now)
      actions.needState(call.id)
    }
    this.donation?.pump(record, now)
  }

  /** A worker that cannot describe its state has its sync refused. */
  summarize(summary: Summary | TensorSwapError): void {
    const { call } = this.#steps
    if (!call || !this.#hasAsked || this.#summary) return
    if (summary instanceof TensorSwapError) call.refusal = summary
    else if (isSummary(summary)) this.#summary = summary
    else call.refusal = new TensorSwapError('BAD_ARGUMENT', 'the summary of its state is malformed')
  }

  /** Puts this member's summary in the record, if it is not there yet. */
  change(record: GroupRecord): GroupRecord | undefined {
    const { seat } = this.#options
    const isNews = this.#summary && !find(record.members, seat)?.summary
    return isNews ? amend(record, seat, { summary: this.#summary }) : undefined
  }

  /** The step has been decided, or the seat has ended. */
  reset(): void {
    this.donation = undefined
    this.#hasAsked = false
    this.#summary = undefined
  }
}
