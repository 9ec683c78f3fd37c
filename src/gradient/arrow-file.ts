import type { DataType, Field, Schema } from 'apache-arrow'
import type { FileBlock } from 'apache-arrow/ipc/metadata/file'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import type { FormatName } from '../kernels/formats.js'
import { arrow, MetadataReader } from './arrow-metadata.js'
import { COLUMNS, DTYPE_KEY, MAGIC, recognise, VALUE_COLUMN } from './framing.js'

/** The footer's length and the magic. */
const TRAILER_BYTES = 4 + MAGIC.length

function part(bytes: Buffer, what: string, at: number, length: number): Buffer {
  if (!(at >= 0 && length >= 0 && at + length <= bytes.length)) throw new Error(`${what} lies out of bounds`)
  return bytes.subarray(at, at + length)
}

function footerOf(file: Buffer): Buffer {
  const isFile = file.length >= 8 + TRAILER_BYTES && MAGIC.equals(file.subarray(0, MAGIC.length))
  if (!isFile || !MAGIC.equals(file.subarray(-MAGIC.length))) throw new Error('it is not an Arrow IPC file')
  const end = file.length - TRAILER_BYTES
  const length = file.readInt32LE(end)
  return part(file, 'its footer', end - length, length)
}

function findColumn({ fields, metadata }: Schema, dtype: FormatName): number {
  const index = fields.findIndex(({ name }) => name === VALUE_COLUMN)
  if (index < 0) throw new Error(`it has no column named '${VALUE_COLUMN}'`)
  if (fields.findLastIndex(({ name }) => name === VALUE_COLUMN) !== index) {
    throw new Error(`it has several columns named '${VALUE_COLUMN}'`)
  }
  const type = String(fields[index].type)
  const named = metadata.get(DTYPE_KEY)
  const needsName = arrow().DataType.isInt(fields[index].type)
  if (type !== COLUMNS[dtype].typeName || (needsName && named?.toUpperCase() !== dtype)) {
    throw new Error(`it holds ${type} ${named === undefined ? 'with no dtype named' : `named ${named}`}, not ${dtype}`)
  }
  return index
}

/** How many buffers a column has, apart from its children's. `variadic` holds the counts of the view columns to come. */
function bufferCount(type: DataType, variadic: number[]): number {
  const { DataType, Type, UnionMode } = arrow()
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
    if (!arrow().DataType.isDictionary(type)) skip(type.children ?? [], variadic, place)
  }
  return place
}

function readBatch(file: Buffer, block: FileBlock, before: Field[], width: number, reader: MetadataReader): Buffer {
  const metadata = part(file, 'a record batch', block.offset, block.metaDataLength)
  const body = part(file, "a record batch's body", block.offset + block.metaDataLength, block.bodyLength)
  // Writers before Arrow 0.15 put no continuation marker before the length.
  const batch = reader.batch(metadata.subarray(metadata.readInt32LE(0) === -1 ? 8 : 4))
  if (batch.compression) {
    const codec = arrow().CompressionType[batch.compression.type] ?? `codec ${batch.compression.type}`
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
  const reader = new MetadataReader()
  const { schema, blocks } = reader.footer(footerOf(file))
  const before = schema.fields.slice(0, findColumn(schema, dtype))
  const batches = blocks.map((block) => readBatch(file, block, before, COLUMNS[dtype].width, reader))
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
