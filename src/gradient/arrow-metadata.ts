import { createRequire } from 'node:module'
import type { Footer } from 'apache-arrow/fb/footer'
import type { MetadataVersion } from 'apache-arrow/fb/metadata-version'
import type { RecordBatch } from 'apache-arrow/fb/record-batch'

type ByteBuffer = Parameters<typeof Footer.getRootAsFooter>[0]

/** Tables share their layouts, so sound metadata has each of its bytes read up to about three times. */
const MAX_READS_PER_BYTE = 8

function loadArrow() {
  const load = createRequire(import.meta.url)
  const loadDependency = createRequire(load.resolve('apache-arrow'))
  return {
    ...(load('apache-arrow/fb/compression-type') as typeof import('apache-arrow/fb/compression-type')),
    ...(load('apache-arrow/fb/endianness') as typeof import('apache-arrow/fb/endianness')),
    ...(load('apache-arrow/fb/floating-point') as typeof import('apache-arrow/fb/floating-point')),
    ...(load('apache-arrow/fb/footer') as typeof import('apache-arrow/fb/footer')),
    ...(load('apache-arrow/fb/int') as typeof import('apache-arrow/fb/int')),
    ...(load('apache-arrow/fb/message') as typeof import('apache-arrow/fb/message')),
    ...(load('apache-arrow/fb/message-header') as typeof import('apache-arrow/fb/message-header')),
    ...(load('apache-arrow/fb/metadata-version') as typeof import('apache-arrow/fb/metadata-version')),
    ...(load('apache-arrow/fb/record-batch') as typeof import('apache-arrow/fb/record-batch')),
    ...(load('apache-arrow/fb/type') as typeof import('apache-arrow/fb/type')),
    ...(load('apache-arrow/fb/union') as typeof import('apache-arrow/fb/union')),
    ...(load('apache-arrow/fb/union-mode') as typeof import('apache-arrow/fb/union-mode')),
    ByteBuffer: loadDependency('flatbuffers').ByteBuffer as new (bytes: Uint8Array) => ByteBuffer,
  }
}

let loaded: ReturnType<typeof loadArrow> | undefined

/**
 * apache-arrow's accessors for the format's tables, loaded for the first file that another writer made. Its `Schema`
 * class is not used, because it throws on column types that it cannot decode, and we only step over them.
 */
export function arrow(): ReturnType<typeof loadArrow> {
  loaded ??= loadArrow()
  return loaded
}

/**
 * apache-arrow trusts every count and offset, and takes what lies out of bounds for zeros, so one damaged word can keep
 * it busy until memory runs out. Through this buffer each of its reads is checked and counted.
 */
function checked(bytes: Uint8Array): ByteBuffer {
  let readsLeft = MAX_READS_PER_BYTE * bytes.length
  const check = (start: number, end: number) => {
    if (!(start >= 0 && start <= end && end <= bytes.length)) throw new Error('its metadata points outside itself')
    readsLeft -= end - start
    if (readsLeft < 0) throw new Error('its metadata loops')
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

/** The items of a vector in a table, from its length and its accessor. */
export function* itemsOf<Item>(length: number, itemAt: (index: number) => Item | null): Generator<Item> {
  for (let index = 0; index < length >>> 0; index++) {
    const item = itemAt(index)
    if (item === null) throw new Error('its metadata lacks an item that it counts')
    yield item
  }
}

export function readFooter(bytes: Uint8Array): Footer {
  return arrow().Footer.getRootAsFooter(checked(bytes))
}

export function readBatchHeader(bytes: Uint8Array): { batch: RecordBatch; version: MetadataVersion } {
  const { Message, MessageHeader, RecordBatch } = arrow()
  const message = Message.getRootAsMessage(checked(bytes))
  const batch = message.headerType() === MessageHeader.RecordBatch ? message.header(new RecordBatch()) : null
  if (batch === null) throw new Error('its footer lists a record batch where there is none')
  return { batch, version: message.version() }
}
