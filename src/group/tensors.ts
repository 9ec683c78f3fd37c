// Checks the caller's named tensors, and gives results back in the same forms.

import { badArgument } from '../arguments.js'
import { grouped, TensorSwapError } from '../errors.js'
import { dtypeBits } from '../safetensors/dtypes.js'
import type { GroupTensor, NamedTensors } from './api.js'

type ViewMaker = new (buffer: ArrayBufferLike) => ArrayBufferView

const DTYPES: Record<string, string> = {
  Float16Array: 'F16',
  Float32Array: 'F32',
  Float64Array: 'F64',
  Int8Array: 'I8',
  Int16Array: 'I16',
  Int32Array: 'I32',
  BigInt64Array: 'I64',
  Uint8Array: 'U8',
  Uint8ClampedArray: 'U8',
  Uint16Array: 'U16',
  Uint32Array: 'U32',
  BigUint64Array: 'U64',
}

/** The other arrays also serve to hold the bits of any dtype. These hold values, which no dtype converts. */
const VALUE_ARRAYS = new Set(['Float16Array', 'Float32Array', 'Float64Array', 'Int32Array', 'BigInt64Array'])

/** How a tensor was given: the class of its typed array, and whether that came bare or as `{ dtype, shape, data }`. */
export interface Form {
  array: string
  isBare: boolean
}

/** A checked tensor, as bytes. */
export interface FlatTensor {
  name: string
  dtype: string
  shape: number[]
  data: Uint8Array
  form: Form
}

function arrayNameOf(value: unknown): string | undefined {
  const name = ArrayBuffer.isView(value) ? (value as Uint8Array)[Symbol.toStringTag] : ''
  return Object.hasOwn(DTYPES, name) ? name : undefined
}

function flattenTensor(name: string, given: GroupTensor): FlatTensor {
  const isBare = ArrayBuffer.isView(given)
  const view = isBare ? given : given?.data
  const array = arrayNameOf(view)
  const where = `the tensor '${name}'`
  if (array === undefined)
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      `${where} must be a typed array, or { dtype, shape, data } with one as data`,
    )
  const data = new Uint8Array(view.buffer, view.byteOffset, view.byteLength)
  if (isBare)
    return { name, dtype: DTYPES[array], shape: [(given as Uint8Array).length], data, form: { array, isBare } }
  const { dtype, shape } = given
  const bits = dtypeBits(dtype)
  if (bits === undefined) throw badArgument(`the dtype of ${where}`, 'one of safetensors, such as F32 or BF16', dtype)
  if (!Array.isArray(shape) || !shape.every((size) => Number.isSafeInteger(size) && size >= 0))
    throw badArgument(`the shape of ${where}`, 'an array of sizes', shape)
  if (VALUE_ARRAYS.has(array) && DTYPES[array] !== (dtype === 'C64' ? 'F32' : dtype)) {
    const advice = `convert the values, or give the bytes of ${dtype} as a Uint8Array`
    throw new TensorSwapError('BAD_ARGUMENT', `${where} is ${dtype}, but its data has the class ${array}; ${advice}`)
  }
  const bytes = shape.reduce((product, size) => product * size, bits / 8)
  if (bytes === data.length) return { name, dtype, shape: [...shape], data, form: { array, isBare } }
  const sizes = `needs ${grouped(bytes)} bytes as ${dtype} [${shape.join(', ')}], and has ${grouped(data.length)}`
  throw new TensorSwapError('SHAPE_MISMATCH', `${where} ${sizes}`)
}

export const byName = (a: FlatTensor, b: FlatTensor): number => (a.name < b.name ? -1 : 1)

/** In the caller's order. */
export function flattenTensors(tensors: NamedTensors): FlatTensor[] {
  if (typeof tensors !== 'object' || tensors === null || ArrayBuffer.isView(tensors) || Array.isArray(tensors))
    throw new TensorSwapError('BAD_ARGUMENT', 'tensors need names, as in { w: values }')
  const entries = tensors instanceof Map ? [...tensors] : Object.entries(tensors)
  const flats = entries.map(([name, tensor]) => flattenTensor(String(name), tensor))
  if (new Set(flats.map(({ name }) => name)).size === flats.length) return flats
  throw new TensorSwapError('BAD_ARGUMENT', 'two tensors have the same name')
}

/** Each `data` must span its own buffer. */
export function namedOf(flats: FlatTensor[], isMap: boolean): NamedTensors {
  const entries = flats.map(({ name, dtype, shape, data, form }): [string, GroupTensor] => {
    const maker = Object.hasOwn(DTYPES, form.array) && (globalThis as Record<string, unknown>)[form.array]
    const view = maker ? new (maker as ViewMaker)(data.buffer) : new Uint8Array(data.buffer)
    return [name, form.isBare && maker ? view : { dtype, shape, data: view }]
  })
  return isMap ? new Map(entries) : Object.fromEntries(entries)
}

/** Where each input's result goes, by name. A retry needs the inputs as they were, so no result may lie over one. */
export function targetsOf(inputs: FlatTensor[], into: FlatTensor[]): Map<string, Uint8Array> {
  const targets = new Map(into.map((flat) => [flat.name, flat]))
  const spans = new Map<ArrayBufferLike, { name: string; start: number; end: number; isTarget: boolean }[]>()
  for (const { name, dtype, data } of inputs) {
    const target = targets.get(name)
    if (target?.dtype !== dtype || target.data.length !== data.length)
      throw new TensorSwapError(
        'SHAPE_MISMATCH',
        `into needs a tensor '${name}' of the same dtype and size as the input`,
      )
    for (const view of data.length > 0 ? [data, target.data] : []) {
      if (!spans.has(view.buffer)) spans.set(view.buffer, [])
      spans
        .get(view.buffer)
        ?.push({ name, start: view.byteOffset, end: view.byteOffset + view.length, isTarget: view !== data })
    }
  }
  for (const ofBuffer of spans.values()) {
    let [anyEnd, targetEnd] = [0, 0]
    for (const { name, start, end, isTarget } of ofBuffer.sort((a, b) => a.start - b.start)) {
      if (start < (isTarget ? anyEnd : targetEnd))
        throw new TensorSwapError(
          'BAD_ARGUMENT',
          `into must share no memory with the inputs or itself, and does at '${name}'`,
        )
      anyEnd = Math.max(anyEnd, end)
      if (isTarget) targetEnd = Math.max(targetEnd, end)
    }
  }
  return new Map(into.map(({ name, data }) => [name, data]))
}
