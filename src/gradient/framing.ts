// Only apache-arrow's metadata modules are imported: the whole package takes several times as long to load.
import { MetadataVersion } from 'apache-arrow/enum'
import { FileBlock, Footer } from 'apache-arrow/ipc/metadata/file'
import { BufferRegion, FieldNode, Message, RecordBatch } from 'apache-arrow/ipc/metadata/message'
import { Field, Schema } from 'apache-arrow/schema'
import { Float16, Float32, Uint8, Uint16 } from 'apache-arrow/type'
import type { FormatName } from '../kernels/formats.js'

export const MAGIC = Buffer.from('ARROW1')
export const VALUE_COLUMN = 'value'
/** The key in the schema's metadata. */
export const DTYPE_KEY = 'dtype'

export const COLUMNS = {
  F32: { type: new Float32(), width: 4 },
  F16: { type: new Float16(), width: 2 },
  BF16: { type: new Uint16(), width: 2 },
  INT8: { type: new Uint8(), width: 1 },
} satisfies Record<FormatName, unknown>

const MAX_CACHED_FRAMINGS = 256

/** An Arrow IPC file of one record batch, less its values, which lie between `head` and `tail`. */
export interface Framing {
  dtype: FormatName
  head: Buffer
  valueBytes: number
  tail: Buffer
  fileBytes: number
}

export function padded(length: number): number {
  return Math.ceil(length / 8) * 8
}

/** A continuation marker, a length, and the metadata padded to 8 bytes. With none, it ends the stream. */
function encapsulate(metadata: Uint8Array): Buffer {
  const bytes = Buffer.alloc(8 + padded(metadata.length))
  bytes.writeInt32LE(-1, 0)
  bytes.writeInt32LE(bytes.length - 8, 4)
  bytes.set(metadata, 8)
  return bytes
}

function build(dtype: FormatName, valueBytes: number): Framing {
  const { type, width } = COLUMNS[dtype]
  const rows = valueBytes / width
  const bodyBytes = padded(valueBytes)
  const schema = new Schema([new Field(VALUE_COLUMN, type, false)], new Map([[DTYPE_KEY, dtype]]))
  const buffers = [new BufferRegion(0, 0), new BufferRegion(0, valueBytes)]
  const batch = new RecordBatch(rows, [new FieldNode(rows, 0)], buffers, null)
  const batchMessage = encapsulate(Message.encode(Message.from(batch, bodyBytes)))
  const head = Buffer.concat([MAGIC, Buffer.alloc(2), encapsulate(Message.encode(Message.from(schema))), batchMessage])

  const block = new FileBlock(batchMessage.length, bodyBytes, head.length - batchMessage.length)
  const footer = Footer.encode(new Footer(schema, MetadataVersion.V5, [block], []))
  const footerLength = Buffer.alloc(4)
  footerLength.writeInt32LE(footer.length)
  const endOfStream = encapsulate(new Uint8Array())
  const tail = Buffer.concat([Buffer.alloc(bodyBytes - valueBytes), endOfStream, footer, footerLength, MAGIC])
  return { dtype, head, valueBytes, tail, fileBytes: head.length + valueBytes + tail.length }
}

const framings = new Map<string, Framing>()

export function framingOf(dtype: FormatName, valueBytes: number): Framing {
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

/** Whether `bytes`, from `at` to its end, is a file with exactly this framing. */
export function hasFraming({ head, tail, fileBytes }: Framing, bytes: Uint8Array, at: number): boolean {
  return (
    bytes.length - at === fileBytes &&
    head.compare(bytes, at, at + head.length) === 0 &&
    tail.compare(bytes, bytes.length - tail.length) === 0
  )
}

/** The framing of a file that we wrote, found without parsing it. */
export function recognise(dtype: FormatName, file: Uint8Array): Framing | undefined {
  // Framings of all but empty files differ only in a few numbers, so a sample shows where the values' length is.
  const sample = framingOf(dtype, 0x7654_3210)
  const lengthAt = sample.head.lastIndexOf('10325476', undefined, 'hex')
  if (file.length < sample.head.length) return undefined
  const valueBytes = new DataView(file.buffer, file.byteOffset).getUint32(lengthAt, true)
  const fits = file.length - padded(valueBytes) === sample.fileBytes - sample.valueBytes
  if (!fits || valueBytes % COLUMNS[dtype].width !== 0) return undefined
  const framing = framingOf(dtype, valueBytes)
  return hasFraming(framing, file, 0) ? framing : undefined
}
