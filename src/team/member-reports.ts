// Daemons ask each other what they hold, and how far they have got with an order. No question changes anything.
import { EventEmitter } from 'node:events'
import { hostname } from 'node:os'
import type { Session } from '../session/admission.js'
import { type Member, memberOf } from './known-members.js'
import type { Team } from './team.js'
import { type MemberAnswer, MemberMessage, type MemberModel, type OrderName, type OrderReport } from './wire.js'

const MAX_REPORTED_MODELS = 256
const MAX_KEPT_PATHS = 16
const MAX_NAME_CHARACTERS = 64
const MAX_TEXT_CHARACTERS = 1100
const MAX_OPEN_QUESTIONS = 64

export type MemberReport = Omit<MemberAnswer, 'id'>
type Reporter = (order: OrderName | undefined) => Promise<MemberReport>

function amount(value: number | undefined): number | undefined {
  return value !== undefined && value >= 0 && value <= Number.MAX_SAFE_INTEGER ? value : undefined
}

function cut<Text extends string | undefined>(text: Text, most = MAX_TEXT_CHARACTERS): Text {
  return text?.slice(0, most) as Text
}

function boundedModel(model: MemberModel): MemberModel {
  return {
    root: cut(model.root, 2 * MAX_NAME_CHARACTERS),
    name: cut(model.name),
    commit: cut(model.commit, MAX_NAME_CHARACTERS),
    state: cut(model.state, MAX_NAME_CHARACTERS),
    isPulled: model.isPulled,
    order: cut(model.order, MAX_NAME_CHARACTERS),
    doneBytes: amount(model.doneBytes),
    totalBytes: amount(model.totalBytes),
    problem: cut(model.problem),
  }
}

function boundedOrder(report: OrderReport): OrderReport {
  return {
    ...report,
    state: cut(report.state, MAX_NAME_CHARACTERS),
    root: cut(report.root, 2 * MAX_NAME_CHARACTERS),
    doneBytes: amount(report.doneBytes),
    totalBytes: amount(report.totalBytes),
    code: cut(report.code, MAX_NAME_CHARACTERS),
    problem: cut(report.problem),
    freedBytes: amount(report.freedBytes),
    kept: report.kept
      .slice(0, MAX_KEPT_PATHS)
      .map(({ path, reason }) => ({ path: cut(path), reason: cut(reason, MAX_NAME_CHARACTERS) })),
  }
}

/** Both ends apply it: the sender so that its message fits, and the receiver because it keeps and shows the report. */
function bounded({ takesOrders, order, models, modelCount, usedBytes, capBytes }: MemberReport): MemberReport {
  return {
    takesOrders,
    order: order && boundedOrder(order),
    models: models.slice(0, MAX_REPORTED_MODELS).map(boundedModel),
    modelCount,
    usedBytes: amount(usedBytes),
    capBytes: amount(capBytes),
  }
}

/** One daemon's questions to the others of its team, and its answers to theirs. */
export class MemberReports {
  /** What this daemon is called in the others' output. The pods of a DaemonSet may all have one host name. */
  readonly name = cut(process.env.TENSORSWAP_NODE_NAME || hostname(), MAX_NAME_CHARACTERS)
  /** `named` is emitted when a member has said what it is called. */
  readonly events = new EventEmitter<{ named: [] }>()
  readonly #names = new WeakMap<Session, string>()
  readonly #waiting = new Map<number, { session: Session; settle(report?: MemberReport): void }>()
  readonly #reporter = Promise.withResolvers<Reporter>()
  #team: Team | undefined
  #lastId = 0

  /** The members that have a session now. `nodeName` is undefined until that member has said it. */
  get present(): (Member & { nodeName: string | undefined })[] {
    return (this.#team?.members ?? []).map((each) => ({ ...memberOf(each), nodeName: this.#names.get(each.session) }))
  }

  exchangeWith(team: Team): void {
    this.#team = team
    team.events.on('joined', (session) => this.#join(session))
  }

  /** Questions that come before this call wait for it. */
  answerWith(reporter: Reporter): void {
    this.#reporter.resolve(reporter)
  }

  /** Gives `gone` if the member has no session or loses it, and `silent` if it does not answer in time. */
  async ask(id: string, order: OrderName | undefined, timeoutMs: number): Promise<MemberReport | 'gone' | 'silent'> {
    // A member that has lost power and returned may have a dead session beside its new one.
    const session = [...(this.#team?.sessions ?? [])].findLast((each) => each.session.remoteId === id)?.session
    if (!session?.stream.isOpen) return 'gone'
    const question = { id: ++this.#lastId, order }
    const { promise, resolve } = Promise.withResolvers<MemberReport | 'gone' | 'silent'>()
    const timer = setTimeout(() => resolve('silent'), timeoutMs)
    this.#waiting.set(question.id, { session, settle: (report) => resolve(report ?? 'gone') })
    session.stream.send(MemberMessage, { memberQuestion: question })
    const answer = await promise
    clearTimeout(timer)
    this.#waiting.delete(question.id)
    return answer
  }

  #join(session: Session): void {
    const { stream } = session
    let open = 0
    stream.on(MemberMessage, {
      memberName: (name) => {
        if (this.#names.has(session)) return
        this.#names.set(session, cut(name, MAX_NAME_CHARACTERS))
        this.events.emit('named')
      },
      memberQuestion: ({ id, order }) => {
        if (open >= MAX_OPEN_QUESTIONS) return
        open++
        void this.#reporter.promise
          .then((reporter) => reporter(order))
          .then((report) => stream.send(MemberMessage, { memberAnswer: { ...bounded(report), id } }))
          // The asker shows this member as one that does not answer.
          .catch(() => {})
          .finally(() => open--)
      },
      memberAnswer: (answer) => {
        const waiting = this.#waiting.get(answer.id)
        if (waiting?.session === session) waiting.settle(bounded(answer))
      },
    })
    stream.send(MemberMessage, { memberName: this.name })
    void stream.gone.then(() => {
      for (const waiting of this.#waiting.values()) if (waiting.session === session) waiting.settle()
    })
  }
}
