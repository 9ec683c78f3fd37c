import { checkKeys } from '../arguments.js'
import type { Roster } from '../collective/member-types.js'
import type { Summary } from '../collective/summary.js'
import { messageOf, TensorSwapError } from '../errors.js'
import type * as api from './api.js'
import { Loans } from './loans.js'
import type { Membership } from './membership.js'
import { logRound, metricsOf } from './metrics/reports.js'
import type { MetricsServer } from './metrics/server.js'
import { checkSignal, prepare, type RoundRequest } from './round-calls.js'
import { checkFit, type FlatState, flattenState, noteOf, receivedState, summaryOf } from './state.js'
import type { Failure, Outcome, StateRequest } from './thread-messages.js'

/** How many committed rounds have gone into a peer's state. It is kept for when the group is founded again. */
export interface RoundCount {
  rounds: number
}

/** Where a sync gets what it needs of this worker's state. Each is asked for at most once. */
export interface StateSource {
  summary: () => Promise<Summary>
  state: () => Promise<api.WorkerState>
}

/** The failure that an invalid call gives the other workers. Its code must be one after which a group goes on. */
function refusalOf(error: unknown): Failure {
  const isMismatch = error instanceof TensorSwapError && error.code === 'SHAPE_MISMATCH'
  return { code: isMismatch ? 'SHAPE_MISMATCH' : 'BAD_ARGUMENT', message: messageOf(error) }
}

/** A worker's calls in one group. The bridge uses those that are not public. */
export class JoinedGroup implements api.Group {
  readonly #membership: Membership
  readonly #roundCount: RoundCount
  readonly #server: MetricsServer | undefined
  /** Before the first sync, the group's count of rounds says nothing about this worker's state. */
  #hasSynced = false
  /** It changes only when a call succeeds. A worker whose own call was refused never hears how that step ended. */
  #roster: Roster

  constructor(membership: Membership, roundCount: RoundCount, roster: Roster, server: MetricsServer | undefined) {
    this.#server = server
    this.#membership = membership
    this.#roundCount = roundCount
    this.#roster = roster
  }

  get roster(): Roster {
    return this.#roster
  }

  get rank(): number {
    return this.#roster.ids.lastIndexOf(this.#roster.own)
  }

  get size(): number {
    return this.#roster.ids.length
  }

  async allReduce<Tensors extends api.TensorsByName<Tensors>>(
    tensors: Tensors,
    options: api.AllReduceOptions<Tensors> = {},
  ): Promise<api.AllReduceResult<Tensors>> {
    const [[results], outcome] = await this.#call('allReduce', tensors, options)
    return { tensors: results, ...outcome }
  }

  async broadcast<Tensors extends api.TensorsByName<Tensors>>(
    tensors: Tensors,
    options: api.BroadcastOptions<Tensors> = {},
  ): Promise<api.AllReduceResult<Tensors>> {
    const [[results], outcome] = await this.#call('broadcast', tensors, options)
    return { tensors: results, ...outcome }
  }

  async allGather<Tensors extends api.TensorsByName<Tensors>>(
    tensors: Tensors,
    options: api.RoundOptions = {},
  ): Promise<api.AllReduceResult<Tensors[]>> {
    const [results, outcome] = await this.#call('allGather', tensors, options)
    return { tensors: results, ...outcome }
  }

  async barrier(options: api.RoundOptions = {}): Promise<api.RoundResult> {
    const [, outcome] = await this.#call('barrier', {}, options)
    return outcome
  }

  async syncState<Tensors extends api.TensorsByName<Tensors>, Metadata>(
    supply: () => api.WorkerState<Tensors, Metadata> | Promise<api.WorkerState<Tensors, Metadata>>,
    options: api.SyncStateOptions = {},
  ): Promise<api.SyncResult<Tensors, Metadata>> {
    const signal = this.#checkOrRefuse(true, () => {
      checkKeys('syncState', options, ['signal'])
      if (typeof supply === 'function') return checkSignal(options)
      throw new TensorSwapError('BAD_ARGUMENT', 'syncState needs a function that returns { tensors, metadata }')
    })
    let supplied: Promise<FlatState> | undefined
    const state = (): Promise<FlatState> => {
      supplied ??= (async () => flattenState((await supply()) as api.WorkerState))()
      return supplied
    }
    const summary = async (): Promise<Summary> => summaryOf(await state(), this.#roundCount.rounds)
    const outcome = await this.#sync(summary, state, signal)
    const taken = outcome.state && (await this.#take(outcome.state, state))
    this.#hasSynced = true
    this.#roundCount.rounds = outcome.totalRounds
    return { state: taken as api.SyncResult<Tensors, Metadata>['state'] }
  }

  leave(): Promise<void> {
    return this.#membership.leave()
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.leave()
  }

  /** If `request` throws, the call is refused like any other invalid one. */
  async round(
    request: () => RoundRequest,
  ): Promise<Outcome & { results: api.NamedTensors[]; metrics: api.RoundMetrics }> {
    const loans = new Loans()
    try {
      const { call, signal, resultsOf } = this.#checkOrRefuse(false, () => prepare(request(), this.#roster, loans))
      const outcome = await this.#membership.call((id) => [{ type: 'allReduce', id, call }, loans.moved], signal)
      if (this.#hasSynced) this.#roundCount.rounds = outcome.totalRounds
      const metrics = metricsOf(this.#follow(outcome))
      logRound(outcome.round, metrics)
      this.#server?.committed(metrics, this.rank)
      return { ...outcome, metrics, results: resultsOf(outcome.outputs, outcome.contributors.length) }
    } catch (error) {
      this.#server?.failed(error)
      throw error
    } finally {
      loans.takeBack()
    }
  }

  sync(source: StateSource, signal: AbortSignal | undefined, mustCompare = false): Promise<Outcome> {
    return this.#sync(source.summary, async () => flattenState(await source.state()), signal, mustCompare)
  }

  /** Uses up the turn of a call that the bridge's client cannot make, so that the step fails for all. */
  refuse(isSync: boolean, error: unknown): void {
    const refusal = refusalOf(error)
    this.#membership.refuse(isSync, refusal)
    if (!isSync) this.#server?.failed(new TensorSwapError(refusal.code, refusal.message))
  }

  async #call<Tensors>(
    kind: RoundRequest['kind'],
    tensors: Tensors,
    options: object,
  ): Promise<[Tensors[], api.RoundResult]> {
    const { results, contributors, round, metrics } = await this.round(
      () => ({ kind, tensors, options }) as RoundRequest,
    )
    return [results as Tensors[], { contributors, round, metrics }]
  }

  #follow(outcome: Outcome): Outcome {
    this.#roster = { ...this.#roster, ids: [...outcome.contributors] }
    return outcome
  }

  async #sync(
    summary: () => Promise<Summary>,
    ownState: () => Promise<FlatState>,
    signal: AbortSignal | undefined,
    mustCompare = false,
  ): Promise<Outcome> {
    const { port } = this.#membership
    const loans = new Loans()
    let isSettled = false
    const give = async ({ type, id }: StateRequest): Promise<void> => {
      if (type === 'needSummary') return port.post({ type: 'summarize', id, summary: await summary() })
      const own = await ownState()
      if (isSettled) return
      const state = { metadata: noteOf(own), tensors: loans.lendTensors(own.flats) }
      port.post({ type: 'supplyState', id, state }, loans.moved.splice(0))
    }
    const onRequest = (request: StateRequest): void =>
      void give(request).catch((error) => {
        const [{ id }, failure] = [request, refusalOf(error)]
        if (request.type === 'needSummary') port.post({ type: 'summarize', id, summary: failure })
        else port.post({ type: 'supplyState', id, state: failure })
      })
    try {
      return this.#follow(
        await this.#membership.call((id) => [{ type: 'syncState', id, mustCompare }], signal, onRequest),
      )
    } finally {
      isSettled = true
      loans.takeBack()
    }
  }

  #checkOrRefuse<Value>(isSync: boolean, check: () => Value): Value {
    try {
      return check()
    } catch (error) {
      this.#membership.refuse(isSync, refusalOf(error))
      throw error
    }
  }

  /** The others count this worker as a member by now, so it leaves if it cannot use the state. */
  async #take(came: NonNullable<Outcome['state']>, own: () => Promise<FlatState>): Promise<api.WorkerState> {
    try {
      const state = receivedState(came)
      // A joiner need not have a state yet. If its callback fails, there is nothing to compare with.
      const [supplied] = await Promise.allSettled([own()])
      if (supplied.status === 'fulfilled') checkFit(supplied.value.flats, came.tensors)
      return state
    } catch (error) {
      await this.leave()
      throw error
    }
  }
}
