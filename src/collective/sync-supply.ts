import { TensorSwapError } from '../errors.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions } from './member-types.js'
import { amend } from './record/changes.js'
import { donorOf, type GroupRecord, ownSite, receiversOf, type SiteEntry } from './record/record.js'
import { workersAfterSync } from './record/step-decisions.js'
import type { SiteReports } from './sites/reports.js'
import { Donation } from './state-transfer.js'
import type { Steps } from './steps.js'
import { combined, isSummary, type Summary } from './summary.js'

/** What a member supplies to one sync: a summary of its state if the members compare theirs, and the state if it is the donor. */
export class SyncSupply {
  donation: Donation | undefined
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #steps: Steps
  readonly #reports: SiteReports
  #hasAsked = false
  #summary: Summary | undefined

  constructor(options: MemberOptions, links: LinkStates, steps: Steps, reports: SiteReports) {
    this.#options = options
    this.#links = links
    this.#steps = steps
    this.#reports = reports
  }

  /** Asks the caller for what the sync needs, and sends the state. The record must have this seat as a member. */
  advance(record: GroupRecord, now: number): void {
    const { call, attempt } = this.#steps
    const { minWorkers, actions } = this.#options
    if (!call?.isSync || call.refusal || (call.mustCompare && record.isAligned)) return
    if (!record.isAligned && !this.#hasAsked) {
      this.#hasAsked = true
      actions.needSummary(call.id)
    }
    // The donor changes if it is lost, or if a founder with a more advanced state arrives during the sync.
    if (donorOf(record) !== ownSite(record.members, this.#options)) return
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

  /** Asks for a comparison, or puts this site's summary in the record. A seat that is not the head only reports its own. */
  change(record: GroupRecord, own: SiteEntry): GroupRecord | undefined {
    if (this.#steps.call?.mustCompare && record.isAligned) return { ...record, isAligned: false }
    const shards = this.#summary && !own.summary && this.#reports.gather(own, 'summary', this.#summary, record.step)
    return shards ? amend(record, own.seat, { summary: combined(shards) }) : undefined
  }

  /** The step has been decided, or the seat has ended. */
  reset(): void {
    this.donation = undefined
    this.#hasAsked = false
    this.#summary = undefined
  }
}
