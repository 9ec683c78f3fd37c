// Plain `ipfs add` wraps each piece of a file in a dag-pb node. A block is still the piece alone, and the wrapping,
// which follows from its length, is put back only to hash it or to send it over Bitswap.
import { createHash } from 'node:crypto'
import { encodingLength } from 'uint8-varint'
import type { TensorSwapError } from '../errors.js'
import { isDigestOf } from './digest-index.js'
import { unsupported } from './limits.js'
import { fieldBytes, Writer } from './protobuf.js'
import { DATA, NODE, TYPE } from './unixfs.js'

/** What stands before and after the content. */
export type Wrapping = [head: Uint8Array, tail: Uint8Array]

/**
 * A link does not say which UnixFS type its leaf has: Kubo writes File, but Raw with `--trickle`. The type that matched
 * last is tried first.
 */
const types: number[] = [TYPE.file, TYPE.raw]

const tailBytes = (length: number): number => 1 + encodingLength(length)
const dataBytes = (length: number): number => 2 + fieldBytes(length) + tailBytes(length)
export const wrappedBytes = (length: number): number => fieldBytes(dataBytes(length))

/** Whether a link's `Tsize` is that of a leaf around `length` bytes. No inner node's is as small, since one link takes more. */
export function isWrappedLeaf(tsize: number, length: number): boolean {
  // The length is a peer's claim, and `encodingLength` throws at 2^53.
  return length > 0 && length < 2 ** 52 && tsize === wrappedBytes(length)
}

function wrappingOf(type: number, length: number): Wrapping {
  const writer = new Writer(wrappedBytes(length) - length)
  writer.field(NODE.data, dataBytes(length))
  writer.field(DATA.type, type)
  writer.field(DATA.data, length)
  const headBytes = writer.at
  writer.field(DATA.filesize, length)
  return [writer.bytes.subarray(0, headBytes), writer.bytes.subarray(headBytes)]
}

/** The wrapping under which `content` has the digest of `block`, if there is one. */
export function findWrapping(content: Uint8Array, digests: Uint8Array, block: number): Wrapping | undefined {
  for (const type of types) {
    const [head, tail] = wrappingOf(type, content.length)
    if (!isDigestOf(digests, block, createHash('sha256').update(head).update(content).update(tail).digest())) continue
    if (type !== types[0]) types.reverse()
    return [head, tail]
  }
  return undefined
}

/** The `length` bytes in a leaf. Undefined if it is wrapped in any way that `findWrapping` would not find again. */
export function unwrap(leaf: Uint8Array, length: number): Uint8Array | undefined {
  if (leaf.length !== wrappedBytes(length)) return undefined
  for (const type of types) {
    const [head, tail] = wrappingOf(type, length)
    const around = Buffer.concat([leaf.subarray(0, head.length), leaf.subarray(-tail.length)])
    if (around.equals(Buffer.concat([head, tail]))) return leaf.subarray(head.length, -tail.length)
  }
  return undefined
}

export function unusualLeaf(): TensorSwapError {
  return unsupported('the model has a dag-pb leaf in an unusual encoding', 'add it again with --raw-leaves')
}
