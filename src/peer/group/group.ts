import { messageOf, TensorSwapError } from '../../errors.js'
import { allocate } from '../../kernels/memory.js'
import { badArgument, checkKeys, oneOf } from '../settings.js'
import type * as api from './api.js'
import type { Membership } from './membership.js'
import { type Form, isLendable, Loans, namedOf, type Plain, plainsOf, targetsOf } from './tensors.js'
import type { Outcome, OwnerCommand, ReduceCall } from './thread-messages.js'

const REDUCIBLE = ['F32', 'F16', 'BF16']

/** What travels beside a state's tensors. */
interface StateNote {
  metadata: unknown
  forms: Form[]
  isMap: boolean
}

/** JSON would turn a best loss of Infinity into null. */
function spellNonFinite(_: string, value: unknown): unknown {
  return typeof value === 'number' && !Number.isFinite(value) ? { $nonFinite: String(value) } : value
}

function readNonFinite(_: string, value: { $nonFinite?: string } | null): unknown {
  return value?.$nonFinite === undefined ? value : Number(value.$nonFinite)
}

function checkSignal({ signal }: { signal?: AbortSignal }): AbortSignal | undefined {
  if (signal === undefined || signal instanceof AbortSignal) return signal
  throw badArgument('signal', 'an AbortSignal', signal)
}

function termsOf(options: api.AllReduceOptions<api.NamedTensors>): Pick<ReduceCall, 'op' | 'wire' | 'weight'> {
  checkKeys('allReduce', options, ['signal', 'op', 'weight', 'wire', 'into'])
  const { op = 'sum', wire = 'exact', weight = 1 } = options
  if (
    typeof weight !== 'number' ||
    !(weight >= 0) ||
    !Number.isFinite(Math.fround(weight)) ||
    (weight > 0 && Math.fround(weight) === 0)
  )
    throw badArgument('weight', '0, or a positive number that an f32 can hold', weight)
  return { op: oneOf('op', op, ['sum', 'mean']), wire: oneOf('wire', wire, ['exact', 'bf16', 'int8']), weight }
}

/** A worker's calls in one group. */
export class JoinedGroup implements api.Group {
  readonly #membership: Membership

  constructor(membership: Membership) {
    this.#membership = membership
  }

  async allReduce<Tensors extends api.NamedTensors>(
    tensors: Tensors,
    options: api.AllReduceOptions<Tensors> = {},
  ): Promise<api.AllReduceResult<Tensors>> {
    const plains = plainsOf(tensors)
    const terms = termsOf(options)
    const other = plains.find(({ dtype }) => !REDUCIBLE.includes(dtype))
    if (other !== undefined)
      throw new TensorSwapError(
        'BAD_ARGUMENT',
        `the tensor '${other.name}' is ${other.dtype}, and only F32, F16 and BF16 are reduced`,
      )
    const { into } = options
    const targets = into === undefined ? undefined : targetsOf(plains, plainsOf(into))
    const sorted = plains.toSorted((a, b) => (a.name < b.name ? -1 : 1))
    const loans = new Loans()
    const unlent: Plain[] = []
    const command = (id: number): [OwnerCommand, Uint8Array[]] => {
      const inputs = sorted.map((plain) => loans.lend(plain))
      const outputs = sorted.map((plain) => {
        // Made here, since V8 frees an array that has come from another thread only in a full collection.
        const target = targets?.get(plain.name) ?? (isLendable(plain.data) ? allocate(plain.data.length) : undefined)
        if (target === undefined || !isLendable(target)) return void unlent.push(plain)
        plain.data = target
        return loans.token(target)
      })
      return [{ type: 'allReduce', id, call: { ...terms, inputs, outputs } }, loans.moved]
    }
    try {
      const { outputs, contributors, round } = await this.#membership.call(command, checkSignal(options))
      for (const [index, plain] of unlent.entries()) {
        plain.data = outputs[index]
        targets?.get(plain.name)?.set(plain.data)
      }
      return { tensors: into ?? (namedOf(plains, tensors instanceof Map) as Tensors), contributors, round }
    } finally {
      loans.takeBack()
    }
  }

  async syncState<Tensors extends api.NamedTensors>(
    supply: () => api.WorkerState<Tensors> | Promise<api.WorkerState<Tensors>>,
    options: { signal?: AbortSignal } = {},
  ): Promise<api.SyncResult<Tensors>> {
    checkKeys('syncState', options, ['signal'])
    if (typeof supply !== 'function')
      throw new TensorSwapError('BAD_ARGUMENT', 'syncState needs a function that returns { tensors, metadata }')
    const { port } = this.#membership
    const loans = new Loans()
    let isSettled = false
    const give = async (id: number): Promise<void> => {
      const supplied = await supply()
      checkKeys('the state', supplied, ['tensors', 'metadata'])
      const { tensors = {}, metadata } = supplied
      if (isSettled) return
      const plains = plainsOf(tensors)
      const note: StateNote = { metadata, forms: plains.map(({ form }) => form), isMap: tensors instanceof Map }
      const state = {
        metadata: JSON.stringify(note, spellNonFinite),
        tensors: plains.map((plain) => loans.lend(plain)),
      }
      port.post({ type: 'supplyState', id, state }, loans.moved.splice(0))
    }
    const needState = (id: number): void =>
      void give(id).catch((error) => {
        const message = messageOf(error)
        if (!isSettled) port.post({ type: 'supplyState', id, state: { code: 'BAD_ARGUMENT', message } })
      })
    try {
      const { state } = await this.#membership.call(
        (id) => [{ type: 'syncState', id }],
        checkSignal(options),
        needState,
      )
      return { state: state && (stateOf(state) as api.WorkerState<Tensors>) }
    } finally {
      isSettled = true
      loans.takeBack()
    }
  }

  leave(): Promise<void> {
    return this.#membership.leave()
  }
}

function stateOf({ tensors, metadata: text }: NonNullable<Outcome['state']>): api.WorkerState {
  try {
    const { metadata, forms, isMap }: StateNote = JSON.parse(text, readNonFinite)
    const plains = tensors.map((tensor, index): Plain => ({ ...tensor, form: forms[index] }))
    return { tensors: namedOf(plains, isMap), metadata }
  } catch (cause) {
    throw new TensorSwapError('PROTOCOL_ERROR', `the state that came is malformed: ${messageOf(cause)}`, { cause })
  }
}
