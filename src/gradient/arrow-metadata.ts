import { createRequire } from 'node:module'
import type { Schema } from 'apache-arrow'
import type { Footer } from 'apache-arrow/fb/footer'
import type { FileBlock } from 'apache-arrow/ipc/metadata/file'
import type { RecordBatch } from 'apache-arrow/ipc/metadata/message'

type ByteBuffer = Parameters<typeof Footer.getRootAsFooter>[0]

/** Of bytes, in one file: enough for over a thousand columns or batches. */
const MAX_READS = 1 << 20

function loadArrow() {
  const load = createRequire(import.meta.url)
  const loadDependency = createRequire(load.resolve('apache-arrow'))
  return {
    ...(load('apache-arrow/enum') as typeof import('apache-arrow/enum')),
    ...(load('apache-arrow/fb/compression-type') as typeof import('apache-arrow/fb/compression-type')),
    ...(load('apache-arrow/fb/endianness') as typeof import('apache-arrow/fb/endianness')),
    ...(load('apache-arrow/ipc/metadata/file') as typeof import('apache-arrow/ipc/metadata/file')),
    ...(load('apache-arrow/ipc/metadata/message') as typeof import('apache-arrow/ipc/metadata/message')),
    ...(load('apache-arrow/schema') as typeof import('apache-arrow/schema')),
    ...(load('apache-arrow/type') as typeof import('apache-arrow/type')),
    tables: {
      ...(load('apache-arrow/fb/footer') as typeof import('apache-arrow/fb/footer')),
      ...(load('apache-arrow/fb/message') as typeof import('apache-arrow/fb/message')),
      ...(load('apache-arrow/fb/record-batch') as typeof import('apache-arrow/fb/record-batch')),
    },
    ByteBuffer: loadDependency('flatbuffers').ByteBuffer as new (bytes: Uint8Array) => ByteBuffer,
  }
}

let loaded: ReturnType<typeof loadArrow> | undefined

/** The parts of apache-arrow that read metadata. They are loaded for the first file that another writer made. */
export function arrow(): ReturnType<typeof loadArrow> {
  loaded ??= loadArrow()
  return loaded
}

/**
 * Parses the metadata of one file. apache-arrow trusts every count and offset, and takes what lies out of bounds for
 * zeros, so one damaged word can keep it busy until memory runs out. Here each of its reads is checked and counted.
 */
export class MetadataReader {
  #readsLeft = MAX_READS

  footer(bytes: Uint8Array): { schema: Schema; blocks: FileBlock[] } {
    const { Endianness, FileBlock, Schema, tables } = arrow()
    const footer = tables.Footer.getRootAsFooter(this.#fenced(bytes))
    const schema = footer.schema()
    if (schema === null) throw new Error('it has no schema')
    if (schema.endianness() !== Endianness.Little) throw new Error('it is not little-endian')
    const blocks: FileBlock[] = []
    for (let index = 0; index < footer.recordBatchesLength() >>> 0; index++) {
      const block = footer.recordBatches(index)
      if (block) blocks.push(FileBlock.decode(block))
    }
    return { schema: Schema.decode(schema, new Map(), footer.version()), blocks }
  }

  batch(bytes: Uint8Array): RecordBatch {
    const { MessageHeader, RecordBatch, tables } = arrow()
    const message = tables.Message.getRootAsMessage(this.#fenced(bytes))
    const batch = message.headerType() === MessageHeader.RecordBatch ? message.header(new tables.RecordBatch()) : null
    if (batch === null) throw new Error('its footer lists a record batch where there is none')
    return RecordBatch.decode(batch, message.version())
  }

  #fenced(bytes: Uint8Array): ByteBuffer {
    const check = (start: number, end: number) => {
      if (!(start >= 0 && start <= end && end <= bytes.length)) throw new Error('its metadata points outside itself')
      this.#readsLeft -= end - start
      if (this.#readsLeft < 0) throw new Error('its metadata is too large, or loops')
    }
    const subarray = (start: number, end: number) => {
      check(start, end)
      return bytes.subarray(start, end)
    }
    const get = (_: Uint8Array, key: string) => {
      if (key === 'subarray') return subarray
      const at = Number(key)
      check(at, at + 1)
      return bytes[at]
    }
    return new (arrow().ByteBuffer)(new Proxy(bytes, { get }))
  }
}
