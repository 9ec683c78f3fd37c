// Follows one order on each member until it has an outcome there. The members' work does not depend on being followed.
import { setTimeout as sleep } from 'node:timers/promises'
import { throwIfAborted } from '../../errors.js'
import type { MemberReports, OrderName, OrderReport } from '../../peer/backend/members.js'
import { isFinal, type MemberProgress, type TeamMember, type TeamProgress, WORKING_STATES } from './messages.js'

const REPORT_EVERY_MS = 250
const ASK_EVERY_MS = 250
/** In a large team, each member is asked less often. */
const MAX_QUESTIONS_PER_SECOND = 200
const ANSWER_MS = 5000
/** A member that has never answered is away after fewer misses than it takes to fail one that was at work. */
const MISSES = { untilAway: 2, untilFailed: 3 }
/** How long a member whose session has ended may take to have a new one. */
const RECONNECT_MS = 3000
/** A member has failed after this many failed attempts without progress, or after one and `STALLED_MS`. */
const MAX_FAILED_ATTEMPTS = 3
const STALLED_MS = 20_000
/** A member may wait for an earlier job of its own, but its giver does not wait for ever. */
const UNCHANGED_MS = 900_000

type Outcome = Omit<MemberProgress, keyof TeamMember>

export interface FollowOptions {
  reports: Pick<MemberReports, 'ask'>
  /** The other members, as they are at the time of the call. */
  members: { readonly present: TeamMember[]; readonly away: TeamMember[] }
  order: OrderName
  signal: AbortSignal
  onChange(member: MemberProgress): void
}

function failed(code: string, problem: string): Outcome {
  return { state: 'failed', code, problem }
}

/** Gathers the members' changes, and reports them a few times a second. */
export class Changes {
  isGiven = false
  readonly #changed = new Map<string, MemberProgress>()
  readonly #timer: NodeJS.Timeout
  readonly #last = new Map<string, string>()
  readonly #report: () => void

  constructor(report: (progress: TeamProgress) => void, beforeReport: () => void = () => {}) {
    this.#report = () => {
      beforeReport()
      report({ isGiven: this.isGiven, members: [...this.#changed.values()] })
      this.#changed.clear()
    }
    this.#timer = setInterval(this.#report, REPORT_EVERY_MS)
  }

  /** Ends the command with an error that leaves the members nothing to carry on with. */
  endWith(error: Error): never {
    this.isGiven = false
    this.#report()
    throw error
  }

  readonly note = (member: MemberProgress): void => {
    const text = JSON.stringify(member)
    if (this.#last.get(member.id) !== text) this.#changed.set(member.id, member)
    this.#last.set(member.id, text)
  }

  stop(): void {
    clearInterval(this.#timer)
  }
}

/** A member retries for ever, so it is for the one who waits to say when that has become a failure. */
export class Judge {
  #best = { doneBytes: -1, failures: 0, at: performance.now() }
  #changed = { to: '', at: 0 }

  outcomeOf({ state, failures = 0, kept, ...rest }: OrderReport, now = performance.now()): Outcome {
    if (state === 'held' || state === 'failed') return { state, ...rest }
    if (state === 'removed') return { state, ...rest, kept }
    const working = WORKING_STATES.find((each) => each === state)
    if (working === undefined) return failed('PROTOCOL_ERROR', `it reports the unknown state '${state}'`)
    const { doneBytes = 0, code = 'UNREACHABLE', problem } = rest
    if (doneBytes > this.#best.doneBytes) this.#best = { doneBytes, failures: doneBytes > 0 ? failures : 0, at: now }
    const isStalled = now - this.#best.at > STALLED_MS
    if (working === 'waiting' && isStalled) return failed('TIMEOUT', 'the order has not reached it; see its log')
    const inVain = failures - this.#best.failures
    if (inVain >= MAX_FAILED_ATTEMPTS || (isStalled && (inVain > 0 || working === 'retrying')))
      return { ...rest, ...failed(code, `${problem}; it keeps trying`) }
    const to = `${working} ${doneBytes}`
    if (to !== this.#changed.to) this.#changed = { to, at: now }
    const unchanged = `it has been ${working} for ${UNCHANGED_MS / 60_000} minutes with no progress; it carries on`
    if (now - this.#changed.at > UNCHANGED_MS) return { ...rest, ...failed('TIMEOUT', unchanged) }
    return { state: working, ...rest }
  }
}

async function followOne(member: TeamMember, options: FollowOptions, pause: () => Promise<void>): Promise<Outcome> {
  const { reports, order, signal, onChange } = options
  const judge = new Judge()
  let hasAnswered = false
  let misses = 0
  let goneAt: number | undefined
  for (; !signal.aborted; await pause()) {
    const answer = await reports.ask(member.id, order, ANSWER_MS)
    if (answer === 'gone') {
      goneAt ??= performance.now()
      if (performance.now() - goneAt < RECONNECT_MS) continue
      if (!hasAnswered) break
      return failed('UNREACHABLE', 'its connection has ended; it carries on when it returns')
    }
    goneAt = undefined
    if (answer === 'silent') {
      misses++
      if (!hasAnswered && misses >= MISSES.untilAway) return { state: 'away', problem: 'it does not answer' }
      if (misses < MISSES.untilFailed) continue
      return failed(
        'TIMEOUT',
        `it has said nothing for ${(misses * ANSWER_MS) / 1000} s; it carries on when it returns`,
      )
    }
    hasAnswered = true
    misses = 0
    if (!answer.takesOrders) return { state: 'declined' }
    const outcome = judge.outcomeOf(answer.order ?? { state: 'waiting', kept: [] })
    if (isFinal(outcome)) return outcome
    onChange({ ...member, ...outcome })
  }
  return { state: 'away' }
}

/** Gives every other member's outcome. One that joins meanwhile is followed too. */
export async function followOrder(options: FollowOptions): Promise<MemberProgress[]> {
  const { members, signal, onChange } = options
  const followed = new Set<string>()
  const outcomes: MemberProgress[] = []
  const settle = (member: MemberProgress): void => {
    outcomes.push(member)
    onChange(member)
  }
  const pause = (): Promise<void> =>
    sleep(Math.max(ASK_EVERY_MS, (1000 * (followed.size - outcomes.length)) / MAX_QUESTIONS_PER_SECOND))
  for (;;) {
    throwIfAborted(signal)
    for (const member of members.present.filter(({ id }) => !followed.has(id))) {
      followed.add(member.id)
      void followOne(member, options, pause).then((outcome) => settle({ ...member, ...outcome }))
    }
    if (outcomes.length === followed.size) break
    await sleep(ASK_EVERY_MS)
  }
  for (const member of members.away) if (!followed.has(member.id)) settle({ ...member, state: 'away' })
  return outcomes
}
