// A Node worker's state: as it travels, as a summary to compare, and the check that another's fits it.
import { createHash } from 'node:crypto'
import { setImmediate as yieldToEvents } from 'node:timers/promises'
import { checkKeys } from '../arguments.js'
import type { Summary } from '../collective/summary.js'
import { messageOf, TensorSwapError } from '../errors.js'
import type { WorkerState } from './api.js'
import { byName, type FlatTensor, type Form, flattenTensors, namedOf } from './tensors.js'
import type { Outcome } from './thread-messages.js'

/** The main thread hashes this much at a time, since it may also be carrying the group's frames. */
const HASH_TURN_BYTES = 16 * 2 ** 20

/** What travels beside a state's tensors. */
interface StateNote {
  metadata: unknown
  forms: Form[]
  isMap: boolean
}

export interface FlatState extends Omit<StateNote, 'forms'> {
  flats: FlatTensor[]
}

/** JSON would turn a best loss of Infinity into null. */
function spellNonFinite(_: string, value: unknown): unknown {
  return typeof value === 'number' && !Number.isFinite(value) ? { $nonFinite: String(value) } : value
}

function readNonFinite(_: string, value: { $nonFinite?: string } | null): unknown {
  return value?.$nonFinite === undefined ? value : Number(value.$nonFinite)
}

export function flattenState(supplied: WorkerState): FlatState {
  checkKeys('the state', supplied, ['tensors', 'metadata'])
  const { tensors = {}, metadata } = supplied
  return { flats: flattenTensors(tensors), metadata, isMap: tensors instanceof Map }
}

export function noteOf({ flats, metadata, isMap }: FlatState): string {
  return JSON.stringify({ metadata, forms: flats.map(({ form }) => form), isMap } satisfies StateNote, spellNonFinite)
}

export function receivedState({ tensors, metadata: note }: NonNullable<Outcome['state']>): WorkerState {
  try {
    const { metadata, forms, isMap }: StateNote = JSON.parse(note, readNonFinite)
    const flats = tensors.map((tensor, index): FlatTensor => ({ ...tensor, form: forms[index] }))
    return { tensors: namedOf(flats, isMap), metadata }
  } catch (cause) {
    throw new TensorSwapError('PROTOCOL_ERROR', `the state that came is malformed: ${messageOf(cause)}`, { cause })
  }
}

const kindOf = ({ dtype, shape }: Omit<FlatTensor, 'form'>): string => `${dtype} [${shape.join(', ')}]`

export async function summaryOf({ flats, metadata }: FlatState, rounds: number): Promise<Summary> {
  const sorted = flats.toSorted(byName)
  const layout = createHash('sha256').update(JSON.stringify(sorted.map((flat) => [flat.name, kindOf(flat)])))
  const digest = layout.copy().update(JSON.stringify([metadata], spellNonFinite))
  for (const { data } of sorted) {
    for (let at = 0; at < data.length; at += HASH_TURN_BYTES) {
      digest.update(data.subarray(at, at + HASH_TURN_BYTES))
      await yieldToEvents()
    }
  }
  const step = (metadata as { step?: unknown } | null | undefined)?.step
  const steps = typeof step === 'number' && Number.isFinite(step) ? [step] : []
  return { digest: digest.digest('base64url'), layout: layout.digest('base64url'), rounds, steps }
}

/** Throws unless the state that came is of this worker's model. A tensor that is empty or missing here may come as anything. */
export function checkFit(own: FlatTensor[], came: Omit<FlatTensor, 'form'>[]): void {
  const kinds = new Map(came.filter(({ data }) => data.length > 0).map((tensor) => [tensor.name, kindOf(tensor)]))
  const filled = own.filter(({ data }) => data.length > 0)
  const hasNoneInCommon = kinds.size > 0 && !filled.some(({ name }) => kinds.has(name))
  const odd = filled.find((flat) => hasNoneInCommon || (kinds.get(flat.name) ?? kindOf(flat)) !== kindOf(flat))
  if (odd === undefined) return
  const difference = `the tensor '${odd.name}' is ${kinds.get(odd.name) ?? 'missing'} there, and ${kindOf(odd)} here`
  throw new TensorSwapError(
    'SHAPE_MISMATCH',
    `the group's state does not fit this worker, which has left: ${difference}`,
  )
}
