import { encodeUint8Array, encodingLength } from 'uint8-varint'
import { badManifest } from './limits.js'

const VARINT = 0
const FIXED_64 = 1
const LENGTH_DELIMITED = 2
const FIXED_32 = 5
const MAX_VARINT_BYTES = 10

export const numberTag = (field: number): number => field * 8 + VARINT
export const bytesTag = (field: number): number => field * 8 + LENGTH_DELIMITED

/** The room that a length-delimited field takes, given a tag of one byte. */
export function fieldBytes(length: number): number {
  return 1 + encodingLength(length) + length
}

/** Bytes that the caller must fill. Small ones share Node's pool, since an ArrayBuffer each costs microseconds. */
export function allocate(size: number): Uint8Array<ArrayBuffer> {
  const { buffer, byteOffset } = Buffer.allocUnsafe(size)
  return new Uint8Array(buffer, byteOffset, size)
}

/** Fills a buffer whose exact size the caller has worked out. */
export class Writer {
  readonly bytes: Uint8Array
  at = 0

  constructor(size: number) {
    this.bytes = allocate(size)
  }

  varint(value: number): void {
    encodeUint8Array(value, this.bytes, this.at)
    this.at += encodingLength(value)
  }

  /** A tag and its number, or a tag and the length of the bytes to follow. */
  field(tag: number, value: number): void {
    this.bytes[this.at++] = tag
    this.varint(value)
  }

  append(bytes: Uint8Array): void {
    this.bytes.set(bytes, this.at)
    this.at += bytes.length
  }
}

/** Reads a range of untrusted bytes in place. */
export class Reader {
  readonly bytes: Uint8Array
  at: number
  readonly end: number

  constructor(bytes: Uint8Array, start = 0, end = bytes.length) {
    this.bytes = bytes
    this.at = start
    this.end = end
  }

  get done(): boolean {
    return this.at >= this.end
  }

  /**
   * A value past 2^53, which is far over every limit, is rounded. `uint8-varint` cannot read here: it neither stops at
   * `end` nor tells how many bytes a padded number took.
   */
  varint(): number {
    let value = 0
    for (let count = 0, scale = 1; count < MAX_VARINT_BYTES && this.at < this.end; count++, scale *= 0x80) {
      const byte = this.bytes[this.at++]
      value += (byte & 0x7f) * scale
      if (byte < 0x80) return value
    }
    throw badManifest('a number is cut short or too long')
  }

  /** Steps over `tag` if it comes next. */
  take(tag: number): boolean {
    if (this.done || this.bytes[this.at] !== tag) return false
    this.at++
    return true
  }

  /** Steps over a length and that many bytes, and returns a reader of those. */
  delimited(): Reader {
    const length = this.varint()
    this.advance(length)
    return new Reader(this.bytes, this.at - length, this.at)
  }

  advance(length: number): void {
    if (length > this.end - this.at) throw badManifest('an entry is cut short')
    this.at += length
  }

  rest(): Uint8Array {
    return this.bytes.subarray(this.at, this.end)
  }

  skipField(tag: number): void {
    const wireType = tag % 8
    if (wireType === VARINT) this.varint()
    else if (wireType === LENGTH_DELIMITED) this.delimited()
    else if (wireType === FIXED_64) this.advance(8)
    else if (wireType === FIXED_32) this.advance(4)
    else throw badManifest('a node is not protobuf')
  }
}
