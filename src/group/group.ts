import { badArgument, checkInteger, checkKeys, oneOf } from '../arguments.js'
import { checkHeldResidual } from '../collective/held-residual.js'
import type { Summary } from '../collective/summary.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { allocate } from '../kernels/memory.js'
import type * as api from './api.js'
import { isLendable, Loans } from './loans.js'
import type { Membership } from './membership.js'
import { checkFit, type FlatState, flattenState, noteOf, receivedState, summaryOf } from './state.js'
import { byName, type FlatTensor, flattenTensors, namedOf, targetsOf } from './tensors.js'
import type { Failure, Outcome, ReduceCall, StateRequest } from './thread-messages.js'

const REDUCIBLE = ['F32', 'F16', 'BF16']

/** How many committed rounds have gone into a peer's state. It is kept for when the group is founded again. */
export interface RoundCount {
  rounds: number
}

/** Where a sync gets what it needs of this worker's state. Each is asked for at most once. */
export interface StateSource {
  summary: () => Promise<Summary>
  state: () => Promise<api.WorkerState>
}

export interface ReduceRequest<Tensors> {
  tensors: Tensors
  options: api.AllReduceOptions<Tensors>
  scope?: ReduceCall['scope']
  fingerprint?: ReduceCall['fingerprint']
  residual?: ReduceCall['residual']
}

function checkSignal({ signal }: api.SyncStateOptions): AbortSignal | undefined {
  if (signal === undefined || signal instanceof AbortSignal) return signal
  throw badArgument('signal', 'an AbortSignal', signal)
}

function termsOf(options: api.AllReduceOptions<unknown>): Pick<ReduceCall, 'op' | 'wire' | 'weight' | 'step'> {
  checkKeys('allReduce', options, ['signal', 'op', 'weight', 'wire', 'into', 'step'])
  const { op = 'sum', wire = 'exact', weight = 1, step } = options
  if (
    typeof weight !== 'number' ||
    !(weight >= 0) ||
    !Number.isFinite(Math.fround(weight)) ||
    (weight > 0 && Math.fround(weight) === 0)
  )
    throw badArgument('weight', '0, or a positive number that an f32 can hold', weight)
  if (step !== undefined) checkInteger('step', step, 0)
  return { op: oneOf('op', op, ['sum', 'mean']), wire: oneOf('wire', wire, ['exact', 'bf16', 'int8']), weight, step }
}

/** Checks a call and lends its arrays. `unlent` are the results that will come as new arrays from the thread. */
function prepare({ tensors, options, scope, fingerprint, residual }: ReduceRequest<api.NamedTensors>, loans: Loans) {
  const flats = flattenTensors(tensors)
  const terms = termsOf(options)
  const other = flats.find(({ dtype }) => !REDUCIBLE.includes(dtype))
  if (other !== undefined)
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      `the tensor '${other.name}' is ${other.dtype}, and only F32, F16 and BF16 are reduced`,
    )
  if (residual !== undefined) checkHeldResidual(residual, flats, terms.wire)
  const { into } = options
  const targets = into === undefined ? undefined : targetsOf(flats, flattenTensors(into))
  const sorted = flats.toSorted(byName)
  const unlent: FlatTensor[] = []
  const inputs = loans.lendTensors(sorted)
  // Made here, since V8 frees an array that has come from another thread only in a full collection.
  const arrays = sorted.map(
    ({ name, data }) => targets?.get(name) ?? (isLendable(data) ? allocate(data.length) : undefined),
  )
  const ranges = loans.lendRanges(arrays.filter((array) => array !== undefined))
  const outputs = sorted.map((flat, index) => {
    const target = arrays[index]
    if (target === undefined || !ranges.has(target)) return void unlent.push(flat)
    flat.data = target
    return ranges.get(target)
  })
  const resultsOf = (fresh: Uint8Array[]): api.NamedTensors => {
    for (const [index, flat] of unlent.entries()) {
      flat.data = fresh[index]
      targets?.get(flat.name)?.set(flat.data)
    }
    return into ?? namedOf(flats, tensors instanceof Map)
  }
  return { call: { ...terms, scope, fingerprint, residual, inputs, outputs }, signal: checkSignal(options), resultsOf }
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
  /** Before the first sync, the group's count of rounds says nothing about this worker's state. */
  #hasSynced = false

  constructor(membership: Membership, roundCount: RoundCount) {
    this.#membership = membership
    this.#roundCount = roundCount
  }

  async allReduce<Tensors extends api.TensorsByName<Tensors>>(
    tensors: Tensors,
    options: api.AllReduceOptions<Tensors> = {},
  ): Promise<api.AllReduceResult<Tensors>> {
    const request = { tensors, options } as ReduceRequest<api.NamedTensors>
    const { results, contributors, round } = await this.reduce(() => request)
    return { tensors: results as Tensors, contributors, round }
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
  async reduce(request: () => ReduceRequest<api.NamedTensors>): Promise<Outcome & { results: api.NamedTensors }> {
    const loans = new Loans()
    try {
      const { call, signal, resultsOf } = this.#checkOrRefuse(false, () => prepare(request(), loans))
      const outcome = await this.#membership.call((id) => [{ type: 'allReduce', id, call }, loans.moved], signal)
      if (this.#hasSynced) this.#roundCount.rounds = outcome.totalRounds
      return { ...outcome, results: resultsOf(outcome.outputs) }
    } finally {
      loans.takeBack()
    }
  }

  sync(source: StateSource, signal: AbortSignal | undefined): Promise<Outcome> {
    return this.#sync(source.summary, async () => flattenState(await source.state()), signal)
  }

  /** Uses up the turn of a call that this worker cannot make, so that the step fails for all. */
  refuse(isSync: boolean, error: unknown): void {
    this.#membership.refuse(isSync, refusalOf(error))
  }

  async #sync(
    summary: () => Promise<Summary>,
    ownState: () => Promise<FlatState>,
    signal: AbortSignal | undefined,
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
      return await this.#membership.call((id) => [{ type: 'syncState', id }], signal, onRequest)
    } finally {
      isSettled = true
      loans.takeBack()
    }
  }

  #checkOrRefuse<Value>(isSync: boolean, check: () => Value): Value {
    try {
      return check()
    } catch (error) {
      this.refuse(isSync, error)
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
