import { Type, UnionMode } from 'apache-arrow/enum'
import { CompressionType } from 'apache-arrow/fb/compression-type'
import { Endianness } from 'apache-arrow/fb/endianness'
import type { Footer as FooterTable } from 'apache-arrow/fb/footer'
import { type FileBlock, Footer } from 'apache-arrow/ipc/metadata/file'
import { Message } from 'apache-arrow/ipc/metadata/message'
import type { Field, Schema } from 'apache-arrow/schema'
import { DataType } from 'apache-arrow/type'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import type { FormatName } from '../kernels/formats.js'
import { COLUMNS, DTYPE_KEY, MAGIC, recognise, VALUE_COLUMN } from './framing.js'

/** The footer's length and the magic. */
const TRAILER_BYTES = 4 + MAGIC.length
/** Sound metadata takes about four reads a byte. */
const MAX_METADATA_READS = 1 << 20

/** What the parser may still read of one file. */
interface Budget {
  reads: number
}

/**
 * apache-arrow's parser trusts every count and offset, and takes what lies out of bounds for zeros, so a few damaged
 * bytes can keep it busy until memory runs out. It is given metadata that throws instead.
 */
function fenced(metadata: Buffer, budget: Budget): Uint8Array {
  const spend = (reads: number) => {
    budget.reads -= reads
    if (budget.reads < 0) throw new Error('its metadata is too large, or loops')
  }
  const subarray = (start: number, end: number) => {
    const part = metadata.subarray(start, end)
    spend(part.length)
    return part
  }
  return new Proxy(metadata, {
    get(target, key) {
      spend(1)
      const found = key === 'subarray' ? subarray : Reflect.get(target, key)
      if (found === undefined && typeof key === 'string' && /^-?\d/.test(key)) {
        throw new Error('its metadata points outside itself')
      }
      return found
    },
  })
}

function part(bytes: Buffer, what: string, at: number, length: number): Buffer {
  if (!(at >= 0 && length >= 0 && at + length <= bytes.length)) throw new Error(`${what} lies out of bounds`)
  return bytes.subarray(at, at + length)
}

function readFooter(file: Buffer, budget: Budget): Footer {
  const isFile = file.length >= 8 + TRAILER_BYTES && MAGIC.equals(file.subarray(0, MAGIC.length))
  if (!isFile || !MAGIC.equals(file.subarray(-MAGIC.length))) throw new Error('it is not an Arrow IPC file')
  const end = file.length - TRAILER_BYTES
  const length = file.readInt32LE(end)
  const footer = Footer.decode(fenced(part(file, 'its footer', end - length, length), budget))
  // apache-arrow's own Schema drops the byte order.
  const table = (footer as unknown as { _footer: FooterTable })._footer
  if (table.schema()?.endianness() === Endianness.Big) throw new Error('it is big-endian')
  return footer
}

function findColumn({ fields, metadata }: Schema, dtype: FormatName): number {
  const index = fields.findIndex(({ name }) => name === VALUE_COLUMN)
  if (index < 0) throw new Error(`it has no column named '${VALUE_COLUMN}'`)
  if (fields.findLastIndex(({ name }) => name === VALUE_COLUMN) !== index) {
    throw new Error(`it has several columns named '${VALUE_COLUMN}'`)
  }
  const type = String(fields[index].type)
  const named = metadata.get(DTYPE_KEY)
  const needsName = DataType.isInt(COLUMNS[dtype].type)
  if (type !== String(COLUMNS[dtype].type) || (needsName && named?.toUpperCase() !== dtype)) {
    throw new Error(`it holds ${type} ${named === undefined ? 'with no dtype named' : `named ${named}`}, not ${dtype}`)
  }
  return index
}

/** How many buffers a column has, apart from its children's. `variadic` holds the counts of the view columns to come. */
function bufferCount(type: DataType, variadic: number[]): number {
  if (DataType.isUnion(type)) return type.mode === UnionMode.Dense ? 2 : 1
  switch (type.typeId) {
    case Type.Null:
      return 0
    case Type.Struct:
    case Type.FixedSizeList:
      return 1
    case Type.Utf8:
    case Type.LargeUtf8:
    case Type.Binary:
    case Type.LargeBinary:
      return 3
    case Type.Utf8View:
    case Type.BinaryView:
      return 2 + (variadic.shift() ?? 0)
    default:
      return 2
  }
}

function skip(fields: Field[], variadic: number[], place = { node: 0, buffer: 0 }): { node: number; buffer: number } {
  for (const { type } of fields) {
    place.node++
    place.buffer += bufferCount(type, variadic)
    if (!DataType.isDictionary(type)) skip(type.children ?? [], variadic, place)
  }
  return place
}

function readBatch(file: Buffer, block: FileBlock, before: Field[], width: number, budget: Budget): Buffer {
  const metadata = part(file, 'a record batch', block.offset, block.metaDataLength)
  const body = part(file, "a record batch's body", block.offset + block.metaDataLength, block.bodyLength)
  // Writers before Arrow 0.15 put no continuation marker before the length.
  const message = Message.decode(fenced(metadata.subarray(metadata.readInt32LE(0) === -1 ? 8 : 4), budget))
  if (!message.isRecordBatch()) throw new Error('its footer lists a record batch where there is none')
  const batch = message.header()
  if (batch.compression) {
    const codec = CompressionType[batch.compression.type] ?? `codec ${batch.compression.type}`
    throw new TensorSwapError('UNSUPPORTED_FORMAT', `it is compressed with ${codec}; write it uncompressed`)
  }
  const place = skip(before, [...batch.variadicBufferCounts])
  const node = batch.nodes[place.node]
  const buffer = batch.buffers[place.buffer + 1]
  if (node?.length !== batch.length || buffer === undefined) throw new Error('a record batch does not fit the schema')
  if (node.nullCount !== 0) throw new Error(`it has nulls among its values (${grouped(node.nullCount)})`)
  return part(part(body, 'a buffer', buffer.offset, buffer.length), 'the last value', 0, node.length * width)
}

function parse(file: Buffer, dtype: FormatName): Buffer[] {
  const budget = { reads: MAX_METADATA_READS }
  const footer = readFooter(file, budget)
  const before = footer.schema.fields.slice(0, findColumn(footer.schema, dtype))
  const batches = Array.from(footer.recordBatches(), (block) =>
    readBatch(file, block, before, COLUMNS[dtype].width, budget),
  )
  if (batches.reduce((sum, { length }) => sum + length, 0) > file.length) throw new Error('its record batches overlap')
  return batches
}

/** The bytes of the `value` column of any writer's Arrow IPC file: a view for each record batch. */
export function readValues(file: Uint8Array, dtype: FormatName, chunkName: string): Uint8Array[] {
  const ours = recognise(dtype, file)
  if (ours) return [file.subarray(ours.head.length, ours.head.length + ours.valueBytes)]
  try {
    return parse(Buffer.from(file.buffer, file.byteOffset, file.length), dtype)
  } catch (error) {
    const code = error instanceof TensorSwapError ? error.code : 'BAD_CHUNK'
    throw new TensorSwapError(code, `cannot read ${chunkName}: ${messageOf(error)}`, { cause: error })
  }
}
