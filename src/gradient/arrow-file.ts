import type { MetadataVersion } from 'apache-arrow/fb/metadata-version'
import type { RecordBatch } from 'apache-arrow/fb/record-batch'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import { type ColumnCounts, findValues } from './arrow-columns.js'
import { arrow, itemsOf, readBatchHeader, readFooter } from './arrow-metadata.js'
import { type ChunkDtype, COLUMNS, MAGIC, recognise } from './framing.js'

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

type Columns = ReturnType<typeof findValues>

/** The index of the buffer that holds the values. The whole batch must add up, or it could be another column's. */
function valueBufferIn(batch: RecordBatch, version: MetadataVersion, { before, rest }: Columns): number {
  const counts = [...itemsOf(batch.variadicBufferCountsLength(), (index) => batch.variadicBufferCounts(index))]
  const isOld = version < arrow().MetadataVersion.V5
  const buffersOf = ({ buffers, views, withoutValidity }: ColumnCounts, firstView: number): number => {
    const variadic = counts.slice(firstView, firstView + views).reduce((sum, count) => sum + count, 0n)
    return buffers + Number(variadic) + (isOld ? withoutValidity : 0)
  }
  const skipped = buffersOf(before, 0)
  const fits =
    counts.every((count) => count >= 0n) &&
    batch.nodesLength() === before.nodes + rest.nodes &&
    batch.buffersLength() === skipped + buffersOf(rest, before.views)
  if (!fits) throw new Error('a record batch does not fit the schema')
  // The column's validity buffer comes first.
  return skipped + 1
}

function readBatch(metadata: Buffer, body: Buffer, columns: Columns, width: number): Buffer {
  // Writers before Arrow 0.15 put no continuation marker before the length.
  const { batch, version } = readBatchHeader(metadata.subarray(metadata.readInt32LE(0) === -1 ? 8 : 4))
  const codec = batch.compression()?.codec()
  if (codec !== undefined) {
    const name = arrow().CompressionType[codec] ?? `codec ${codec}`
    throw new TensorSwapError('UNSUPPORTED_FORMAT', `it is compressed with ${name}; write it uncompressed`)
  }
  const buffer = batch.buffers(valueBufferIn(batch, version, columns))
  const node = batch.nodes(columns.before.nodes)
  const rows = batch.length()
  if (node?.length() !== rows || buffer === null) throw new Error('a record batch does not fit the schema')
  if (node.nullCount() !== 0n) throw new Error(`it has nulls among its values (${grouped(node.nullCount())})`)
  const values = part(body, 'a buffer', Number(buffer.offset()), Number(buffer.length()))
  return part(values, 'the last value', 0, Number(rows) * width)
}

function parse(file: Buffer, dtype: ChunkDtype): Buffer[] {
  const footer = readFooter(footerOf(file))
  const schema = footer.schema()
  if (schema === null) throw new Error('it has no schema')
  if (schema.endianness() !== arrow().Endianness.Little) throw new Error('it is not little-endian')
  const columns = findValues(schema, dtype)
  const batches: Buffer[] = []
  let usedBytes = 0
  for (const block of itemsOf(footer.recordBatchesLength(), (index) => footer.recordBatches(index))) {
    const offset = Number(block.offset())
    const metadata = part(file, 'a record batch', offset, block.metaDataLength())
    const body = part(file, "a record batch's body", offset + metadata.length, Number(block.bodyLength()))
    usedBytes += metadata.length + body.length
    if (usedBytes > file.length) throw new Error('its record batches overlap')
    batches.push(readBatch(metadata, body, columns, COLUMNS[dtype].width))
  }
  return batches
}

/** The bytes of the `value` column of any writer's Arrow IPC file: a view for each record batch. */
export function readValues(file: Uint8Array, dtype: ChunkDtype, chunkName: string): Uint8Array[] {
  const ours = recognise(dtype, file)
  if (ours) return [file.subarray(ours.head.length, ours.head.length + ours.valueBytes)]
  try {
    return parse(Buffer.from(file.buffer, file.byteOffset, file.length), dtype)
  } catch (error) {
    const code = error instanceof TensorSwapError ? error.code : 'BAD_CHUNK'
    throw new TensorSwapError(code, `cannot read ${chunkName}: ${messageOf(error)}`, { cause: error })
  }
}
