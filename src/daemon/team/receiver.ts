// Carries out the orders that other members have given, on a daemon that has `--team-adds`.
import { isDeepStrictEqual } from 'node:util'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import { type CatalogEntry, entryJson } from '../../peer/backend/catalog.js'
import { ownFolderName } from '../../peer/backend/disk.js'
import { isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'
import { type KeptPath, type OrderName, type OrderReport, offersPick } from '../../peer/backend/members.js'
import type { TeamRecord } from '../../peer/backend/records.js'
import { RetriedTask } from '../../store/retried-task.js'
import type { Daemon } from '../daemon.js'
import type { Job } from '../job.js'
import type { Log } from '../log.js'
import type { Results } from '../messages.js'
import { takes } from '../orders.js'
import { type AddOrder, isEnded, localOrderOf, pickOf, type RmOrder, readAdd, readRm } from './order.js'
import type { TeamState } from './state.js'

const isTeams = ({ record }: Job): boolean => record.by === 'team' && !record.holds?.length
const isSound = ({ state, failures }: Job): boolean =>
  state === 'held' || (failures === 0 && state !== 'stale' && state !== 'failed')

function entriesOf({ record }: Job): CatalogEntry[] {
  return (record.entries ?? []).map((text) => JSON.parse(entryJson(text)))
}

/** Whether a job has, or is getting, all that the order asks for. */
function covers(job: Job, order: AddOrder): boolean {
  const { record } = job
  const { model, resolved, tensors, layers } = order
  if (resolved === undefined) {
    const isSamePick = record.order.kind === 'fetch' && isDeepStrictEqual(pickOf(record.order), pickOf(order))
    return record.root === model && (takes(record) || isSamePick)
  }
  const { repo } = parseOriginName(model)
  const isOffered = (entry: CatalogEntry): boolean =>
    entry.repo === repo && entry.commit === resolved.commit && offersPick(entry, order)
  return tensors === undefined && layers === undefined && entriesOf(job).some(isOffered)
}

export function failureOf(thrown: unknown): OrderReport {
  const { code, message } = asTensorSwapError(thrown)
  return { state: 'failed', code, problem: message, kept: [] }
}

export function reportOfJob({ status, failures, problem }: Job): OrderReport {
  const { state, root, doneBytes, totalBytes } = status
  const report = { root, doneBytes, totalBytes, failures, code: problem?.code, problem: problem?.message, kept: [] }
  // A job counts as retrying until its first attempt, which may wait for another job's.
  if (state === 'retrying' && failures === 0) return { ...report, state: 'queued' }
  return { ...report, state: state === 'stale' ? 'failed' : state }
}

function reportOfRemovals(removals: Results['rm'][], stillHeld: KeptPath[] = []): OrderReport {
  const kept = removals.flatMap(({ kept, left }) => [...kept, ...left.map((path) => ({ path, reason: 'edited' }))])
  return {
    state: 'removed',
    dropped: removals.reduce((sum, { paths }) => sum + paths.length, 0),
    freedBytes: removals.reduce((sum, { freedBytes }) => sum + freedBytes, 0),
    kept: [...stillHeld, ...kept],
  }
}

export class OrderReceiver {
  readonly #peer: Backend
  readonly #daemon: Daemon
  readonly #state: TeamState
  readonly #log: Log
  readonly #obeying: RetriedTask
  /** What became of the orders that have left no job to ask: removals, refusals, and adds that could not be stored. */
  readonly #outcomes = new WeakMap<TeamRecord, OrderReport>()
  /** The job that each add began with. A later job may have taken its place. */
  readonly #jobs = new WeakMap<TeamRecord, WeakRef<Job>>()
  #isDue = false
  /** How many `rm --team` commands are at work on this daemon. */
  #ownRemovals = 0

  constructor(peer: Backend, daemon: Daemon, state: TeamState, log: Log) {
    this.#peer = peer
    this.#daemon = daemon
    this.#state = state
    this.#log = log
    this.#obeying = new RetriedTask(
      () => this.#obeyAll(),
      ({ code, message }) => log('warning', `cannot carry out the team's orders: ${message}`, { code }),
    )
  }

  /** An order that was taken back while this daemon was away is not begun, so it first hears what the team says. */
  start(): void {
    const { records } = this.#peer
    const obey = (): void => {
      if (this.#isDue) return
      this.#isDue = true
      void records.caughtUp().then(() => this.#obeying.run())
    }
    records.events.on('change', obey)
    obey()
  }

  stop(): Promise<void> {
    return this.#obeying.stop()
  }

  /** Until the result is called, this daemon's own `rm` is left to its command. One that a crash cuts short is done here. */
  leaveOwnRemovals(): () => void {
    this.#ownRemovals++
    return () => void this.#ownRemovals--
  }

  /** This daemon's own add is carried out by its command. A member that gave it at the same time asks how that goes. */
  noteOwnAdd(record: TeamRecord, job: Job): void {
    this.#jobs.set(record, new WeakRef(job))
  }

  noteOwnRemoval(record: TeamRecord, outcome: OrderReport): Promise<void> {
    this.#outcomes.set(record, outcome)
    return this.#state.take(record)
  }

  /** A later record under the order's key answers for it, whoever has signed that. */
  reportOf({ kind, key, number }: OrderName): OrderReport {
    const record = this.#peer.records.get(kind, key)
    if (record === undefined || record.number < number) return { state: 'waiting', kept: [] }
    if (kind === 'add' && isEnded(this.#peer.records, key))
      return failureOf(new TensorSwapError('CLOSED', 'rm --team has taken the order back'))
    const outcome = this.#outcomes.get(record)
    if (outcome !== undefined) return outcome
    if (this.#isToDo(record)) return { state: 'queued', kept: [] }
    if (kind !== 'add') return reportOfRemovals([])
    const job = this.#jobFor(record)
    return job ? reportOfJob(job) : failureOf(new TensorSwapError('CLOSED', 'the model has been removed on that node'))
  }

  /** Drops the team's jobs that the order ends, and the model's pulls. What was added on this node stays. */
  async remove({ models, orders }: RmOrder, number: number, earlier: Results['rm'][] = []): Promise<OrderReport> {
    const { jobs } = this.#daemon
    const isUnwanted = ({ record: { root = '', team } }: Job): boolean => {
      if (team?.order === undefined) return false
      const add = this.#peer.records.get('add', team.order)
      const isOrderedAgain = add?.value !== undefined && add.number > number
      return !isOrderedAgain && (orders.includes(team.order) || models.includes(root))
    }
    const unwanted = jobs.all.filter(isTeams).filter(isUnwanted)
    const removals = [...earlier]
    if (unwanted.length > 0) removals.push(await this.#removeJobs(unwanted))
    for (const model of models) removals.push(await this.#daemon.removePulls(model))
    const own = new Set(models.flatMap((model) => jobs.of(model)).filter((job) => !isTeams(job)))
    const stillHeld = [...own].map(({ record }) => ({ path: record.path, reason: 'added' }))
    return reportOfRemovals(removals, stillHeld)
  }

  /** Whether `#obeyAll` has yet to act on the record. No other may be reported as queued, since it would stay so. */
  #isToDo(record: TeamRecord): boolean {
    const isOwnAdd = record.kind === 'add' && record.signer === this.#peer.id
    return record.value !== undefined && !isOwnAdd && !this.#state.isTaken(record)
  }

  /** Removals come first, since they make room. */
  async #obeyAll(): Promise<void> {
    this.#isDue = false
    const { records } = this.#peer
    const isNew = (record: TeamRecord): boolean => this.#isToDo(record)
    const isOwn = ({ signer }: TeamRecord): boolean => signer === this.#peer.id
    for (const record of records.list('rm')) {
      if (this.#hasStopped) return
      if (!isNew(record) || (isOwn(record) && this.#ownRemovals > 0)) continue
      const removing = async (): Promise<OrderReport> => this.remove(readRm(record), record.number)
      const outcome = await removing().catch(failureOf)
      if (this.#hasStopped) return
      await this.#settle(record, outcome)
    }
    // The team keeps only its latest `rm` records, so after a long absence the removal of the `add` may be all there is.
    const isOver = ({ record: { team } }: Job): boolean => {
      const add = team?.order === undefined ? undefined : records.get('add', team.order)
      return add !== undefined && add.value === undefined && !records.list('rm').some(isNew)
    }
    const over = this.#daemon.jobs.all.filter(isTeams).filter(isOver)
    if (over.length > 0) await this.#removeJobs(over)
    const unstored: unknown[] = []
    for (const record of records.list('add').filter(isNew)) {
      if (this.#hasStopped || records.get('add', record.key) !== record || isEnded(records, record.key)) continue
      await this.#add(record).catch((error) => {
        const outcome = failureOf(error)
        if (outcome.code === 'REFUSED') return this.#settle(record, outcome)
        this.#outcomes.set(record, outcome)
        unstored.push(error)
      })
    }
    if (unstored.length > 0) throw unstored[0]
  }

  /** A name that this daemon gave with `--as` goes with the last of its jobs, and never merely because an order says it. */
  async #removeJobs(jobs: Job[]): Promise<Results['rm']> {
    await this.#daemon.names.takeBack('', jobs, false)
    return this.#daemon.removeJobs(jobs)
  }

  get #hasStopped(): boolean {
    return this.#daemon.phase === 'stopping'
  }

  async #settle(record: TeamRecord, outcome: OrderReport): Promise<void> {
    const { code, problem, dropped, freedBytes } = outcome
    const fields = { kind: record.kind, from: record.signer }
    if (problem !== undefined) this.#log('warning', problem, { ...fields, code })
    else if (dropped) this.#log('info', 'ordered', { ...fields, model: readRm(record).models[0], freedBytes })
    this.#outcomes.set(record, outcome)
    await this.#state.take(record)
  }

  async #add(record: TeamRecord): Promise<void> {
    const order = readAdd(record)
    const job = this.#daemon.jobs.all.findLast((each) => isSound(each) && this.#serves(each, record, order))
    this.#jobs.set(record, new WeakRef(job ?? (await this.#makeJob(record, order))))
    this.#outcomes.delete(record)
    this.#log('info', 'ordered', { kind: 'add', from: record.signer, model: order.model })
    await this.#state.take(record)
  }

  /** A job of another order does not count, since that order may be taken back alone. A root's orders all end together. */
  #serves(job: Job, { key }: TeamRecord, order: AddOrder): boolean {
    const { team, order: held } = job.record
    if (!isTeams(job)) return covers(job, order)
    if (team?.order !== key) return false
    if (!isS3Name(order.model)) return true
    return held.kind === 'hub' ? held.resolved?.commit === order.resolved?.commit : covers(job, order)
  }

  async #makeJob({ key }: TeamRecord, order: AddOrder): Promise<Job> {
    const { jobs } = this.#daemon
    const folder = isS3Name(order.model) ? ownFolderName(order.model, order) : undefined
    const isInTheWay = (job: Job): boolean => {
      const { record } = job
      if (isTeams(job)) return false
      if (folder !== undefined) return record.folder === folder
      return record.root === order.model && record.order.public === true
    }
    const other = jobs.all.find(isInTheWay)
    if (other !== undefined) {
      const what = folder === undefined ? 'a part of it that is public' : 'another version of it'
      throw new TensorSwapError('REFUSED', `${what} was added on that node, at ${other.record.path}; rm that first`)
    }
    // The job that has been failing may be a minute from its next attempt. What it has fetched stays for the new one.
    const failing = jobs.all.filter((job) => isTeams(job) && job.record.team?.order === key && job.state !== 'held')
    await jobs.drop(failing, new TensorSwapError('CLOSED', 'a later order has taken its place'))
    return this.#daemon.keep(localOrderOf(order), { by: 'team', team: { order: key } })
  }

  #jobFor(record: TeamRecord): Job | undefined {
    const { jobs } = this.#daemon
    const first = this.#jobs.get(record)?.deref()
    if (first !== undefined && jobs.has(first)) return first
    const { model } = record.value as AddOrder
    const root = first?.record.root ?? (isOriginName(model) ? undefined : model)
    return jobs.all.findLast((job) => job.record.team?.order === record.key || (root && job.record.root === root))
  }
}
