// Checks a call of `allReduce`, `broadcast`, `allGather` or `barrier`, and lends its arrays to the group's thread.
import { badArgument, checkInteger, checkKeys, oneOf } from '../arguments.js'
import { checkHeldResidual } from '../collective/feedback/held-residual.js'
import type { Roster } from '../collective/member-types.js'
import { REDUCE_OPS, type SpreadOp } from '../collective/operations/operation.js'
import { TensorSwapError } from '../errors.js'
import { isInteger, isReducible } from '../kernels/exact.js'
import { allocate } from '../kernels/memory.js'
import type * as api from './api.js'
import { isLendable, type Loans } from './loans.js'
import { byName, type FlatTensor, flattenTensors, namedOf, targetsOf } from './tensors.js'
import type { ReduceCall } from './thread-messages.js'

export interface RoundRequest extends Pick<ReduceCall, 'scope' | 'generation' | 'fingerprint' | 'residual' | 'source'> {
  kind: 'allReduce' | SpreadOp
  tensors: api.NamedTensors
  options: api.AllReduceOptions<api.NamedTensors> & api.BroadcastOptions<api.NamedTensors>
  /** How the tensors that are shards were cut from their wholes, by name. */
  shardings?: Map<string, string | undefined>
  /** Where a gather puts the tensors of the first few ranks. */
  intoEach?: api.NamedTensors[]
}

type Terms = Pick<ReduceCall, 'op' | 'wire' | 'weight' | 'source'>

const OPTIONS = {
  allReduce: ['signal', 'op', 'weight', 'wire', 'into', 'step'],
  broadcast: ['signal', 'src', 'into', 'step'],
  allGather: ['signal', 'step'],
  barrier: ['signal', 'step'],
}

const refusal = (message: string) => new TensorSwapError('BAD_ARGUMENT', message)

export function checkSignal({ signal }: api.SyncStateOptions): AbortSignal | undefined {
  if (signal === undefined || signal instanceof AbortSignal) return signal
  throw badArgument('signal', 'an AbortSignal', signal)
}

function checkWeight(weight: unknown): number {
  const rounded = typeof weight === 'number' ? Math.fround(weight) : Number.NaN
  if (weight === 0 || (rounded > 0 && Number.isFinite(rounded))) return weight as number
  throw badArgument('weight', '0, or a positive number that an f32 can hold', weight)
}

function reduceTermsOf({ options, residual }: RoundRequest, flats: FlatTensor[]): Terms {
  const { op = 'sum', wire = 'exact', weight = 1 } = options
  oneOf('op', op, [...REDUCE_OPS])
  oneOf('wire', wire, ['exact', 'bf16', 'int8'])
  checkWeight(weight)
  if (op === 'max' || op === 'min') {
    if (wire !== 'exact') throw refusal(`op '${op}' gives one worker's own value, so wire must be exact, not ${wire}`)
    if (weight !== 0 && weight !== 1) throw refusal(`op '${op}' takes a weight of 1, or 0 to abstain, not ${weight}`)
  }
  for (const { name, dtype } of flats) {
    const is = `the tensor '${name}' is ${dtype}`
    if (!isReducible(dtype)) throw refusal(`${is}, and only F32, F16, BF16, F64, I32 and I64 are reduced`)
    if (!isInteger(dtype)) continue
    if (op === 'mean') throw refusal(`${is}, which cannot hold a mean; use op 'sum', or a float dtype`)
    if (!Number.isSafeInteger(weight)) throw refusal(`${is}, so weight must be a whole number, not ${weight}`)
  }
  if (residual !== undefined) checkHeldResidual(residual, flats, wire)
  return { op, wire, weight }
}

function termsOf(request: RoundRequest, flats: FlatTensor[], { ids }: Roster): Terms {
  const { kind, options } = request
  if (kind === 'allReduce') return reduceTermsOf(request, flats)
  const terms = { op: kind, wire: 'exact', weight: 1 } as const
  if (kind !== 'broadcast') return terms
  if (request.source) return { ...terms, source: request.source }
  const { src = 0 } = options
  return { ...terms, source: { rank: checkInteger('src', src, 0, ids.length - 1), id: ids[src] } }
}

/** `resultsOf` takes the arrays that the thread has made, and gives the results: for a gather, one for each rank. */
export function prepare(request: RoundRequest, roster: Roster, loans: Loans) {
  const { kind, tensors, options, scope, generation, fingerprint, residual } = request
  const flats = flattenTensors(tensors)
  checkKeys(kind, options, OPTIONS[kind])
  const terms = termsOf(request, flats, roster)
  const step = options.step === undefined ? undefined : checkInteger('step', options.step, 0)
  const signal = checkSignal(options)
  const intos = kind === 'allGather' ? (request.intoEach ?? roster.ids.map(() => undefined)) : [options.into]
  const targets = intos.map((into) => (into === undefined ? undefined : targetsOf(flats, flattenTensors(into))))
  const sorted = flats.toSorted(byName)
  const inputs = loans.lendTensors(sorted)
  for (const input of request.shardings?.size ? inputs : []) input.sharding = request.shardings?.get(input.name)
  // Made here, since V8 frees an array that has come from another thread only in a full collection.
  const arrays = targets.flatMap((byTensor) =>
    sorted.map(({ name, data }) => byTensor?.get(name) ?? (isLendable(data) ? allocate(data.length) : undefined)),
  )
  const ranges = loans.lendRanges(arrays.filter((array) => array !== undefined))
  const outputs = arrays.map((array) => array && ranges.get(array))

  const resultsOf = (fresh: Uint8Array[], ranks: number): api.NamedTensors[] => {
    let used = 0
    return Array.from({ length: kind === 'allGather' ? ranks : 1 }, (_, set) => {
      for (const [index, flat] of sorted.entries()) {
        const place = set * sorted.length + index
        const lent = outputs[place] && arrays[place]
        flat.data = lent ?? fresh[used++]
        if (lent === undefined) arrays[place]?.set(flat.data)
      }
      return intos[set] ?? namedOf(flats, tensors instanceof Map)
    })
  }
  return { call: { ...terms, step, scope, generation, fingerprint, residual, inputs, outputs }, signal, resultsOf }
}
