// The Arrow framing of our own chunks. It is written here because even apache-arrow's metadata modules take 80 ms to
// import, which every worker would pay. The tables are those of Arrow's Schema.fbs, Message.fbs and File.fbs.
import { copyWithCrc32, crc32 } from '../kernels/crc32.js'
import { flatbuffer, type Table } from './flatbuffer.js'

export const MAGIC = Buffer.from('ARROW1')
export const VALUE_COLUMN = 'value'
/** The key in the schema's metadata. */
export const DTYPE_KEY = 'dtype'

const VERSION_5 = 4
const SCHEMA_MESSAGE = 1
const BATCH_MESSAGE = 3
const INT = 2
const FLOAT = 3

/** `type` is a float's precision, or an integer's bits and signedness. `typeName` is as errors spell it. */
export const COLUMNS = {
  F32: { typeName: 'Float32', width: 4, typeId: FLOAT, type: [1] },
  F16: { typeName: 'Float16', width: 2, typeId: FLOAT, type: [0] },
  BF16: { typeName: 'Uint16', width: 2, typeId: INT, type: [16, 0] },
  INT8: { typeName: 'Uint8', width: 1, typeId: INT, type: [8, 0] },
  F64: { typeName: 'Float64', width: 8, typeId: FLOAT, type: [2] },
  I32: { typeName: 'Int32', width: 4, typeId: INT, type: [32, 1] },
  I64: { typeName: 'Int64', width: 8, typeId: INT, type: [64, 1] },
  U8: { typeName: 'Uint8', width: 1, typeId: INT, type: [8, 0] },
}

/** What a chunk can hold. */
export type ChunkDtype = keyof typeof COLUMNS

const MAX_CACHED_FRAMINGS = 256

/** An Arrow IPC file of one record batch, less its values, which lie between `head` and `tail`. */
export interface Framing {
  dtype: ChunkDtype
  head: Buffer
  valueBytes: number
  tail: Buffer
  fileBytes: number
}

function padded(length: number): number {
  return Math.ceil(length / 8) * 8
}

function int32(value: number): Buffer {
  const bytes = Buffer.alloc(4)
  bytes.writeInt32LE(value)
  return bytes
}

function message(kind: number, header: Table, bodyBytes: number): Buffer {
  const metadata = flatbuffer([VERSION_5, kind, { table: header }, bodyBytes])
  return Buffer.concat([int32(-1), int32(metadata.length), metadata])
}

function build(dtype: ChunkDtype, valueBytes: number): Framing {
  const { typeId, type, width } = COLUMNS[dtype]
  const [isNullable, dictionary, children] = [0, undefined, { tables: [] }]
  const field = [VALUE_COLUMN, isNullable, typeId, { table: type }, dictionary, children]
  const littleEndian = 0
  const schema = [littleEndian, { tables: [field] }, { tables: [[DTYPE_KEY, dtype]] }]

  const rows = valueBytes / width
  const bodyBytes = padded(valueBytes)
  const node = [rows, 0]
  const validity = [0, 0]
  const values = [0, valueBytes]
  const batch = message(BATCH_MESSAGE, [rows, { structs: [node] }, { structs: [validity, values] }], bodyBytes)
  const head = Buffer.concat([MAGIC, Buffer.alloc(2), message(SCHEMA_MESSAGE, schema, 0), batch])

  const block = [head.length - batch.length, batch.length, bodyBytes]
  const footer = flatbuffer([VERSION_5, { table: schema }, { structs: [] }, { structs: [block] }])
  const endOfStream = [int32(-1), int32(0)]
  const tail = Buffer.concat([
    Buffer.alloc(bodyBytes - valueBytes),
    ...endOfStream,
    footer,
    int32(footer.length),
    MAGIC,
  ])
  return { dtype, head, valueBytes, tail, fileBytes: head.length + valueBytes + tail.length }
}

const framings = new Map<string, Framing>()

export function framingOf(dtype: ChunkDtype, valueBytes: number): Framing {
  const key = `${dtype} ${valueBytes}`
  let framing = framings.get(key)
  if (framing === undefined) {
    if (framings.size >= MAX_CACHED_FRAMINGS) framings.clear()
    framing = build(dtype, valueBytes)
    framings.set(key, framing)
  }
  return framing
}

/** Makes a file at `at`, around values that are in their place or will be. */
export function writeFraming({ head, valueBytes, tail }: Framing, target: Uint8Array, at: number): void {
  target.set(head, at)
  target.set(tail, at + head.length + valueBytes)
}

/** Copies a file's values to `at`, and returns the CRC-32 of the whole file. */
export function copyValues({ head, tail }: Framing, values: Uint8Array, target: Uint8Array, at: number): number {
  return crc32(tail, 0, tail.length, copyWithCrc32(values, target, at, crc32(head, 0, head.length, 0)))
}

/** Whether `bytes`, from `at` to its end, is a file with exactly this framing. */
export function hasFraming({ head, tail, fileBytes }: Framing, bytes: Uint8Array, at: number): boolean {
  return (
    bytes.length - at === fileBytes &&
    head.compare(bytes, at, at + head.length) === 0 &&
    tail.compare(bytes, bytes.length - tail.length) === 0
  )
}

/** The framing of a file that we wrote, found without parsing it. */
export function recognise(dtype: ChunkDtype, file: Uint8Array): Framing | undefined {
  // All framings of a dtype are as long as the empty one, and their heads end with the length of the values.
  const empty = framingOf(dtype, 0)
  if (file.length < empty.fileBytes) return undefined
  const valueBytes = new DataView(file.buffer, file.byteOffset).getUint32(empty.head.length - 8, true)
  const fits = file.length === empty.fileBytes + padded(valueBytes)
  if (!fits || valueBytes % COLUMNS[dtype].width !== 0) return undefined
  const framing = framingOf(dtype, valueBytes)
  return hasFraming(framing, file, 0) ? framing : undefined
}
