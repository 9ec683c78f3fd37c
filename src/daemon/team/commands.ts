// `add`, `rm` and `status` with `--team`, on the daemon that the command asks.
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import type { MemberModel, MemberReport, OrderName, OrderReport, ResolvedName } from '../../peer/backend/members.js'
import type { TeamRecord } from '../../peer/backend/records.js'
import { RetriedTask } from '../../store/retried-task.js'
import { isOfAll } from '../adds/picks.js'
import type { Daemon } from '../daemon.js'
import type { Job } from '../job.js'
import type { Log } from '../log.js'
import type { Order, Requests, Results } from '../messages.js'
import { pinWarnings } from '../names/pinning.js'
import { Changes, followOrder } from './follow.js'
import { holdersOf, modelsOf, removalOf } from './holdings.js'
import type { MemberProgress, MemberStatus, TeamMember, TeamProgress } from './messages.js'
import { type AddOrder, isEnded, keyFor, keyOfAdd, pickOf, type RmOrder } from './order.js'
import { failureOf, OrderReceiver, reportOfJob } from './receiver.js'
import { TeamState } from './state.js'

const STATUS_WAITS_MS = 3000
/** An `rm` record is needed only for pulls once the records of its adds are removed, so old ones may go. */
const MAX_RM_RECORDS = 512

type OnProgress = (progress: TeamProgress) => void

function byName(a: TeamMember, b: TeamMember): number {
  const [first, second] = [a, b].map(({ name = '', address }) => `${name} ${address}`)
  return first.localeCompare(second, 'en', { numeric: true })
}

/** The order for a model that is held here, which the others fetch by its root. A shared path's root is its pick. */
function orderOfRoot(root: string, order: Order, name: string | undefined): AddOrder {
  return { model: root, name, ...(order.kind === 'fetch' && pickOf(order)) }
}

/** A daemon's part in what its team is told to do, whichever member is told. */
export class TeamCommands {
  readonly #peer: Backend
  readonly #daemon: Daemon
  readonly #state: TeamState
  readonly #orders: OrderReceiver
  readonly #giving: RetriedTask
  readonly #warn: (error: unknown) => void
  /** The jobs whose `add --team` is still running, and gives the order itself. */
  readonly #attended = new Set<Job>()

  constructor(peer: Backend, daemon: Daemon, folder: string, log: Log) {
    this.#peer = peer
    this.#daemon = daemon
    this.#state = new TeamState(peer, folder, log)
    this.#orders = new OrderReceiver(peer, daemon, this.#state, log)
    this.#warn = (error) => {
      const { code, message } = asTensorSwapError(error)
      log('warning', `cannot go on with an add --team: ${message}`, { code })
    }
    this.#giving = new RetriedTask(() => this.#giveOverdue(), this.#warn)
  }

  /** Call it once the daemon has been restored. */
  async start(): Promise<void> {
    if (this.#peer.settings.secretFile === undefined) return
    await this.#state.open()
    this.#peer.members.answerWith((order) => this.#report(order))
    if (this.#daemon.policy.teamAdds) this.#orders.start()
    void this.#giving.run()
  }

  async stop(): Promise<void> {
    await Promise.all([this.#orders.stop(), this.#giving.stop()])
    await this.#state.close()
  }

  async status(): Promise<MemberStatus[]> {
    this.#checkTeam()
    const statusOf = (member: TeamMember, report: MemberReport | 'gone' | 'silent'): MemberStatus => {
      if (typeof report === 'string') return { ...member, state: report === 'gone' ? 'away' : report, models: [] }
      const { takesOrders, usedBytes, capBytes, modelCount, models } = report
      return { ...member, state: 'present', takesOrders, usedBytes, capBytes, modelCount, models }
    }
    const { self, present, away } = this.#state
    const [own, ...others] = await Promise.all([
      this.#report(undefined).then((report) => statusOf(self, report)),
      ...present.map(async (each) => statusOf(each, await this.#peer.members.ask(each.id, undefined, STATUS_WAITS_MS))),
    ])
    return [own, ...[...others, ...away.map((each) => statusOf(each, 'gone'))].sort(byName)]
  }

  /**
   * A name at an origin is ordered as soon as it is resolved, so that all members fetch it together. So is a root that a
   * member holds. Anything else is ordered once it is held here. `signal` ends only the following of the order.
   */
  async add(request: Requests['add'], report: OnProgress, signal: AbortSignal): Promise<Results['teamAdd']> {
    const { order, newSecret, overwrite, refresh, as } = request
    this.#checkTeam()
    if (order.public || (order.kind !== 'share' && order.dir !== undefined))
      throw new TensorSwapError('BAD_ARGUMENT', "a team's order can neither name a folder nor make a model public")
    let job: Job | undefined
    let giving: Promise<TeamRecord> | undefined
    const given = Promise.withResolvers<TeamRecord>()
    const give = (ordered: AddOrder): void => {
      giving ??= this.#give(ordered, job)
      given.resolve(giving)
    }
    const onResolved = (resolved: ResolvedName): void => {
      if (job?.record.order.kind !== 'hub' || order.kind !== 'hub' || as !== undefined || giving !== undefined) return
      // This daemon too keeps to that commit if it must try again.
      job.record.order = { ...job.record.order, resolved }
      give({ model: order.name, resolved, ...pickOf(order) })
    }
    let own: MemberProgress | undefined
    const changes = new Changes(report, () => {
      if (own === undefined && job !== undefined && job.state !== 'held' && job.state !== 'retrying')
        changes.note(this.#own(reportOfJob(job)))
    })
    const flags = {
      overwrite: overwrite === true,
      refresh: refresh === true,
      onResolved,
      by: 'team',
      team: { isOwn: true, as },
    } as const
    const addHere = async (): Promise<Results['add']> => {
      const root = as === undefined ? await this.#rootInTeam(order) : undefined
      const onJob = (made: Job): void => {
        job = made
        this.#attended.add(made)
        if (root !== undefined) give({ model: root })
      }
      return { ...(await this.#daemon.add(order, newSecret, onJob, flags)), named: await this.#name(job as Job, as) }
    }
    const adding = addHere().then(
      (added) => {
        give(orderOfRoot(added.root, order, added.named?.name))
        own = this.#own({ state: 'held', root: added.root, doneBytes: added.bytes, totalBytes: added.bytes, kept: [] })
        changes.note(own)
        return added
      },
      async (error) => {
        if (giving === undefined) return void given.reject(error)
        await giving.then((record) => this.#keepTrying(job as Job, record, error)).catch(this.#warn)
        own = this.#own(failureOf(error))
        changes.note(own)
        return undefined
      },
    )
    void Promise.allSettled([adding, given.promise]).then(() => {
      if (job !== undefined) this.#attended.delete(job)
      return this.#giving.run()
    })
    try {
      const record = await given.promise
      const others = await this.#follow(record, changes, signal)
      const added = await adding
      if (isEnded(this.#peer.records, record.key))
        changes.endWith(new TensorSwapError('CLOSED', 'an rm --team has taken the order back meanwhile'))
      return { added, members: [own as MemberProgress, ...others] }
    } finally {
      changes.stop()
    }
  }

  async remove({ root, force }: Requests['rm'], report: OnProgress, signal: AbortSignal): Promise<Results['teamRm']> {
    this.#checkTeam()
    const changes = new Changes(report)
    try {
      await this.#peer.records.caughtUp()
      const held = await this.#held()
      const order = removalOf(this.#rootsAt(root) ?? [root], held, this.#peer.records.list('add'))
      const resume = this.#orders.leaveOwnRemovals()
      const record = await this.#takeBack(order).catch((error) => {
        resume()
        throw error
      })
      const removing = this.#removeHere(root, force === true, order, record).then(async (outcome) => {
        await this.#orders.noteOwnRemoval(record, outcome).finally(resume)
        changes.note(this.#own(outcome))
        return this.#own(outcome)
      })
      const others = await this.#follow(record, changes, signal)
      const members = [await removing, ...others]
      const isUntouched = ({ state, dropped, kept }: MemberProgress): boolean =>
        state === 'declined' || (state === 'removed' && !dropped && !kept?.length)
      if (order.orders.length === 0 && members.every(isUntouched)) {
        const problem = `${root} has no order, and no member that takes orders holds it`
        changes.endWith(new TensorSwapError('NOT_FOUND', `${problem}; see tensorswap status --team`))
      }
      return { members, warnings: await this.#pinWarnings(held) }
    } finally {
      changes.stop()
    }
  }

  async #held(): Promise<MemberModel[]> {
    return (await this.status()).flatMap(({ models }) => models)
  }

  async #pinWarnings(before: MemberModel[]): Promise<string[]> {
    const pins = this.#peer.pins.list().filter((pin) => pin.kind === 'pin' && holdersOf(pin, before) > 0)
    const after = pins.length > 0 ? await this.#held() : []
    return pinWarnings(pins.filter((pin) => holdersOf(pin, after) < holdersOf(pin, before)))
  }

  #checkTeam(): void {
    if (this.#peer.settings.secretFile === undefined)
      throw new TensorSwapError('BAD_ARGUMENT', '--team needs a team, and this daemon has no --secret-file')
  }

  #own({ state, failures, kept, ...rest }: OrderReport): MemberProgress {
    const outcome = { state: state as MemberProgress['state'], ...rest, ...(state === 'removed' && { kept }) }
    return { ...this.#state.self, ...outcome }
  }

  async #report(order: OrderName | undefined): Promise<MemberReport> {
    const takesOrders = this.#daemon.policy.teamAdds
    if (order !== undefined)
      return { takesOrders, order: takesOrders ? this.#orders.reportOf(order) : undefined, models: [], modelCount: 0 }
    // A home that cannot be read is when the rest is wanted most.
    const { usedBytes, capBytes } = (await this.#daemon.disk.usage().catch(() => undefined)) ?? {}
    const models = modelsOf(this.#peer, this.#daemon)
    return { takesOrders, models, modelCount: models.length, usedBytes, capBytes }
  }

  #follow({ kind, key, number }: TeamRecord, changes: Changes, signal: AbortSignal): Promise<MemberProgress[]> {
    changes.isGiven = true
    const options = { reports: this.#peer.members, members: this.#state, signal, onChange: changes.note }
    return followOrder({ ...options, order: { kind, key, number } }).then((members) => members.sort(byName))
  }

  /** The order's model, if that is a bare root which a member holds. A pick must first be tried here, since it may match nothing. */
  async #rootInTeam(order: Order): Promise<string | undefined> {
    if (order.kind !== 'fetch' || !isOfAll(order) || /^tswap/i.test(order.model)) return undefined
    const held = await this.#held()
    return held.find(({ root, state }) => root === order.model && state === 'held')?.root
  }

  async #name(job: Job, as: string | undefined): Promise<Results['add']['named']> {
    return as === undefined ? undefined : this.#daemon.names.give(job, as)
  }

  async #give(order: AddOrder, job: Job | undefined): Promise<TeamRecord> {
    const record = await this.#peer.records.put('add', keyOfAdd(order), order)
    if (job !== undefined) this.#orders.noteOwnAdd(record, job)
    if (job?.record.team !== undefined) job.record.team = { ...job.record.team, order: record.key }
    await this.#daemon.jobs.storeOrRetry()
    return record
  }

  /** The order stands though it has failed here, so this daemon goes on trying as any member does. */
  async #keepTrying(job: Job, { key }: TeamRecord, error: unknown): Promise<void> {
    const isOver = ['CLOSED', 'ABORTED'].includes(asTensorSwapError(error).code) || isEnded(this.#peer.records, key)
    if (isOver || this.#daemon.jobs.has(job)) return
    await this.#daemon.keep(job.record.order, { by: 'team', team: { order: key, isOwn: true } })
  }

  /** Gives the orders that a restart or a failed attempt has held up. Resolves to whether none is left. */
  async #giveOverdue(): Promise<boolean> {
    const isOverdue = (job: Job): boolean =>
      job.record.team !== undefined && job.record.team.order === undefined && !this.#attended.has(job)
    for (const job of this.#daemon.jobs.all.filter(isOverdue)) {
      const { root, order, team } = job.record
      if (job.state !== 'held' || root === undefined) continue
      await this.#give(orderOfRoot(root, order, (await this.#name(job, team?.as))?.name), job)
    }
    return !this.#daemon.jobs.all.some(isOverdue)
  }

  /** Undefined unless the text is a path, which means nothing to the other members. */
  #rootsAt(text: string): string[] | undefined {
    if (!text.startsWith('/')) return undefined
    const roots = this.#daemon.status().models.flatMap(({ path, root }) => (path === text && root) || [])
    if (roots.length > 0) return roots
    const advice = 'name the model by the root that tensorswap status --team shows'
    throw new TensorSwapError('NOT_FOUND', `this daemon holds nothing at ${text}; ${advice}`)
  }

  /** The `rm` comes first, so that a member can say what it has freed for it. */
  async #takeBack(order: RmOrder): Promise<TeamRecord> {
    const { records } = this.#peer
    const record = await records.put('rm', keyFor(order.models[0]), order)
    for (const key of order.orders) await records.remove('add', key)
    for (const { key } of records.list('rm').slice(0, -MAX_RM_RECORDS)) await records.remove('rm', key)
    return record
  }

  /** Here the command is the user's own, so it also removes what that user has added. What `--hold` names stays. */
  async #removeHere(text: string, force: boolean, order: RmOrder, { number }: TeamRecord): Promise<OrderReport> {
    try {
      const isKept = this.#daemon.jobs.of(text).some(({ record }) => record.holds?.length)
      const removed = isKept
        ? undefined
        : await this.#daemon.remove(text, force).catch((error) => {
            if (asTensorSwapError(error).code !== 'NOT_FOUND') throw error
          })
      return await this.#orders.remove(order, number, removed ? [removed] : [])
    } catch (error) {
      return failureOf(error)
    }
  }
}
