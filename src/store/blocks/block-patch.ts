// A follower's pass over a patch, in a worker thread. Each block is read from the base, changed, hashed and written
// while it is in the processor's cache.
import { closeSync, constants, openSync } from 'node:fs'
import { changesIn, type ElementChanges } from '../../codec/delta-changes.js'
import { BLOCK_BYTES, DIGEST_BYTES } from '../../dag/cut.js'
import { TensorSwapError } from '../../errors.js'
import { addon } from '../../kernels/addon.js'
import { hashBlocks } from '../../kernels/sha256.js'
import { diskError } from '../disk-error.js'
import { batches } from './block-io.js'
import { readAt, writeAt } from './open-files.js'

/** One block of a patch. Its delta lies in the spool, and is empty if the block has not changed. */
export interface BlockDelta {
  length: number
  deltaAt: number
  deltaLength: number
}

export interface BlockPatch extends BlockDelta {
  basePath: string
  baseOffset: number
}

/** Blocks that lie back to back in a part, from `offset` on. */
export interface PatchJob {
  spool: number
  path: string
  /** Set if the part is watched, and must be written through this. */
  descriptor: number | undefined
  offset: number
  blocks: BlockPatch[]
}

function readDelta(spool: number, { deltaAt, deltaLength }: BlockDelta): Uint8Array {
  const delta = Buffer.allocUnsafe(deltaLength)
  if (readAt(spool, delta, deltaAt) < deltaLength) throw new TensorSwapError('DAMAGED', 'a patch lacks a delta')
  return delta
}

/**
 * Returns the digests of what it wrote. Nothing is checked here: a damaged base or a malformed delta gives a digest
 * that the version's manifest does not have, and that block is then fetched.
 */
export function patchBlocks({ spool, path, descriptor, offset, blocks }: PatchJob, scratch: Uint8Array): Uint8Array {
  const lengths = Uint32Array.from(blocks, ({ length }) => length)
  const digests = new Uint8Array(blocks.length * DIGEST_BYTES)
  const opened = new Map<string, number>()
  const open = (file: string, flags: number): number => {
    if (!opened.has(file)) opened.set(file, openSync(file, flags | constants.O_NONBLOCK))
    return opened.get(file) as number
  }
  try {
    const part = descriptor ?? open(path, constants.O_WRONLY | constants.O_NOFOLLOW)
    let written = 0
    for (const [first, end, bytes] of batches(lengths, scratch.length)) {
      let at = 0
      for (const block of blocks.slice(first, end)) {
        const plain = scratch.subarray(at, at + block.length)
        // The scratch may hold another model's bytes, which must not reach this file.
        plain.fill(0, readAt(open(block.basePath, constants.O_RDONLY), plain, block.baseOffset))
        if (block.deltaLength > 0) addon?.applyDelta(readDelta(spool, block), plain)
        at += block.length
      }
      const data = scratch.subarray(0, bytes)
      hashBlocks(lengths.subarray(first, end), digests.subarray(first * DIGEST_BYTES), data)
      writeAt(part, data, offset + written)
      written += bytes
    }
    if (written >= BLOCK_BYTES) addon?.startWriteback?.(part, offset, written)
    return digests
  } catch (error) {
    throw diskError(error, `patch ${path}`)
  } finally {
    for (const fd of opened.values()) closeSync(fd)
  }
}

export function listChanges(spool: number, blocks: BlockDelta[]): ElementChanges {
  return changesIn(blocks.map((block) => ({ length: block.length, delta: readDelta(spool, block) })))
}
