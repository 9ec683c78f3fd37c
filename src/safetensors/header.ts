import { grouped, TensorSwapError } from '../errors.js'
import { atOnce, endsStep, forEachSliced, type Sliced, sortSliced } from '../slices.js'
import { type Dtype, dtypeBits } from './dtypes.js'
import { JsonReader } from './json-reader.js'

/** What a header says of one tensor. */
export interface TensorEntry {
  /** The element type. */
  dtype: Dtype
  /** The size of each dimension. */
  shape: number[]
  /** Where its data begins, counted from the header's `dataStart`. */
  offset: number
  /** The size of its data. */
  byteLength: number
}

/** The header of a safetensors file. */
export interface Header {
  /** Where the first tensor begins in the file. */
  dataStart: number
  /** The header's `__metadata__`. */
  metadata: Record<string, string>
  /** The tensors by name, in the order of their data. */
  tensors: Map<string, TensorEntry>
}

/** A file opens with the length of its JSON, as a little-endian u64. */
export const LENGTH_BYTES = 8
/** The reference reader's limit. */
export const MAX_JSON_BYTES = 100_000_000
export const METADATA_KEY = '__metadata__'

const SNIFFED_BYTES = 256
const AGAIN = 'download it again'

/** What is often found under a safetensors name, told by its first bytes. */
const IMPOSTORS: [RegExp, string][] = [
  [/^version https:\/\/git-lfs/, 'is a Git LFS pointer, not the weights; run `git lfs pull`'],
  [/^\s*<(?:!doctype|!--|html|head|body|\?xml)/i, `is an HTML or XML page, not the weights; ${AGAIN}`],
  [/^GGUF/, 'is a GGUF file, not safetensors; rename it'],
]

/** The bytes before the first tensor, from the first 8 to 256 bytes of a file. */
export function headerSize(prefix: Uint8Array, fileSize: number, fileName: string): number {
  if (fileSize === 0) throw bad(`${fileName} is empty; ${AGAIN}`)
  const size = declaredSize(prefix, fileName)
  if (size > fileSize) {
    throw bad(`${fileName} ends ${bytesText(size - fileSize)} before the end of its header; ${AGAIN}`)
  }
  return size
}

/**
 * Parses and checks the header in a file's first 8+N bytes, where N is the little-endian u64 that the file starts with.
 * Any further bytes are ignored. With `fileSize`, it also checks that the tensors end where the file does. A tensor of
 * an unknown dtype is accepted, with the size that its offsets give.
 *
 * @example
 * ```ts
 * import { readFile } from 'node:fs/promises'
 * import { parseHeader } from 'tensorswap/safetensors'
 *
 * const bytes = await readFile('./smollm2/model.safetensors')
 * const { dataStart, tensors } = parseHeader(bytes, { fileSize: bytes.length })
 * for (const [name, { offset }] of tensors) console.log(`${name} starts at byte ${dataStart + offset}`)
 * ```
 */
export function parseHeader(
  bytes: Uint8Array,
  options: { fileName?: string | undefined; fileSize?: number | undefined } = {},
): Header {
  return atOnce(parseHeaderSliced(bytes, options))
}

export function* parseHeaderSliced(
  bytes: Uint8Array,
  options: { fileName?: string | undefined; fileSize?: number | undefined },
): Sliced<Header> {
  const { fileName = 'the safetensors file', fileSize } = options
  const dataStart = fileSize === undefined ? declaredSize(bytes, fileName) : headerSize(bytes, fileSize, fileName)
  if (bytes.length < dataStart) {
    throw bad(`the header of ${fileName} takes ${bytesText(dataStart)}, but only ${grouped(bytes.length)} were given`)
  }
  const { metadata, entries } = yield* readJson(decode(bytes.subarray(LENGTH_BYTES, dataStart), fileName), fileName)
  const { tensors, dataBytes } = yield* layOut(entries, fileName)
  if (fileSize !== undefined) checkFileSize(fileSize - dataStart - dataBytes, fileName)
  return { dataStart, metadata, tensors }
}

function declaredSize(prefix: Uint8Array, fileName: string): number {
  if (prefix.length < LENGTH_BYTES) {
    throw bad(`${fileName} has only ${bytesText(prefix.length)}, too few for a safetensors header; ${AGAIN}`)
  }
  const length = new DataView(prefix.buffer, prefix.byteOffset, LENGTH_BYTES).getBigUint64(0, true)
  if (length <= MAX_JSON_BYTES) return LENGTH_BYTES + Number(length)

  // Text always reads as a length over the limit, so no valid file is ever sniffed.
  const text = new TextDecoder().decode(prefix.subarray(0, SNIFFED_BYTES))
  const impostor = IMPOSTORS.find(([pattern]) => pattern.test(text))
  if (impostor) throw bad(`${fileName} ${impostor[1]}`)
  throw bad(
    `${fileName} is not safetensors: it claims a header of ${bytesText(length)}, ` +
      `and the limit is ${grouped(MAX_JSON_BYTES)}`,
  )
}

function decode(json: Uint8Array, fileName: string): string {
  try {
    return new TextDecoder('utf-8', { fatal: true, ignoreBOM: true }).decode(json)
  } catch (cause) {
    throw bad(`the header of ${fileName} is not valid UTF-8`, { cause })
  }
}

type Named = [name: string, entry: TensorEntry]

function* readJson(text: string, fileName: string): Sliced<{ metadata: Record<string, string>; entries: Named[] }> {
  const reader = new JsonReader(text)
  const entries: Named[] = []
  let metadata: Record<string, string> | undefined
  let current: string | undefined
  try {
    for (let key = reader.firstKey(); key !== undefined; key = reader.nextKey()) {
      current = key
      if (key === METADATA_KEY) metadata = once(metadata, key, readMetadata(reader))
      else entries.push([key, readTensor(reader)])
      current = undefined
      if (endsStep(entries.length)) yield
    }
    reader.end()
  } catch (cause) {
    if (!(cause instanceof SyntaxError)) throw cause
    let part = 'header'
    if (current !== undefined) part = current === METADATA_KEY ? METADATA_KEY : `tensor ${quoted(current)}`
    throw bad(`${fileName} has an invalid ${part}: ${cause.message}`, { cause })
  }
  return { metadata: metadata ?? {}, entries }
}

function readMetadata(reader: JsonReader): Record<string, string> {
  const pairs: [string, string][] = []
  if (!reader.takeNull()) reader.object((key) => pairs.push([key, reader.string()]))
  // Unlike assignment, this keeps a key named `__proto__`.
  return Object.fromEntries(pairs)
}

function readTensor(reader: JsonReader): TensorEntry {
  let dtype: string | undefined
  let shape: number[] | undefined
  let span: number[] | undefined
  reader.object((field) => {
    if (field === 'dtype') dtype = once(dtype, field, reader.string())
    else if (field === 'shape') shape = once(shape, field, reader.counts())
    else if (field === 'data_offsets') span = once(span, field, reader.counts())
    else reader.skip()
  })
  if (dtype === undefined) throw new SyntaxError('dtype is missing')
  if (shape === undefined) throw new SyntaxError('shape is missing')
  if (span === undefined) throw new SyntaxError('data_offsets is missing')
  if (span.length !== 2 || span[0] > span[1]) {
    throw new SyntaxError(`data_offsets must be a start and an end that is not before it, not ${listed(span)}`)
  }
  const entry = { dtype: dtype as Dtype, shape, offset: span[0], byteLength: span[1] - span[0] }
  checkShape(entry)
  return entry
}

function once<T>(previous: T | undefined, field: string, value: T): T {
  if (previous !== undefined) throw new SyntaxError(`${field} appears twice`)
  return value
}

function checkShape({ dtype, shape, byteLength }: TensorEntry): void {
  const bits = dtypeBits(dtype)
  if (bits === undefined) return
  let elements = 1
  for (const size of shape) elements *= size
  // Dividing first keeps every product that fits in a file exact.
  const needed = (elements / 8) * bits
  const countable = Number.isSafeInteger(elements) && needed <= Number.MAX_SAFE_INTEGER
  const whole = ((elements % 8) * bits) % 8 === 0
  if (countable && whole && needed === byteLength) return

  const what = `${dtype} of shape ${listed(shape)}`
  if (countable && !whole) throw new SyntaxError(`${what} takes ${grouped(elements * bits)} bits, not whole bytes`)
  const size = countable ? bytesText(needed) : 'more bytes than a file can hold'
  throw new SyntaxError(`${what} takes ${size}, but its data_offsets span ${bytesText(byteLength)}`)
}

/** Puts the tensors in data order, and checks that each begins where the one before it ends. */
function* layOut(
  unsorted: Named[],
  fileName: string,
): Sliced<{ tensors: Map<string, TensorEntry>; dataBytes: number }> {
  const entries = yield* sortSliced(unsorted, (a, b) => a[1].offset - b[1].offset || a[1].byteLength - b[1].byteLength)
  const tensors = new Map<string, TensorEntry>()
  // Names come first, because a repeated one usually overlaps as well and is the better explanation.
  yield* forEachSliced(entries, ([name, entry]) => {
    const before = tensors.size
    if (tensors.set(name, entry).size === before) throw bad(`${fileName} lists tensor ${quoted(name)} twice`)
  })
  let end = 0
  let previous = ''
  yield* forEachSliced(entries, ([name, { offset, byteLength }]) => {
    if (offset > end) {
      throw bad(`${fileName} has a hole of ${bytesText(offset - end)} before tensor ${quoted(name)}`)
    }
    if (offset < end) {
      throw bad(
        `${fileName} has tensors that overlap: ${quoted(name)} begins ${bytesText(end - offset)} ` +
          `before the end of ${quoted(previous)}`,
      )
    }
    end += byteLength
    previous = name
  })
  return { tensors, dataBytes: end }
}

function checkFileSize(excessBytes: number, fileName: string): void {
  if (excessBytes === 0) return
  const difference = `${bytesText(Math.abs(excessBytes))} ${excessBytes < 0 ? 'shorter' : 'longer'}`
  throw bad(`${fileName} is ${difference} than its header says; ${AGAIN}`)
}

function bad(message: string, options?: ErrorOptions): TensorSwapError {
  return new TensorSwapError('BAD_SAFETENSORS', message, options)
}

function bytesText(count: number | bigint): string {
  return `${grouped(count)} ${Number(count) === 1 ? 'byte' : 'bytes'}`
}

function listed(counts: number[]): string {
  return `[${counts.slice(0, 8).join(', ')}${counts.length > 8 ? ', …' : ''}]`
}

/** A name from a file, made fit for a message: short, and with no raw line break or escape character. */
export function quoted(name: string): string {
  return JSON.stringify(name.length > 200 ? `${name.slice(0, 200)}…` : name)
}
