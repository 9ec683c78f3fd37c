import { closeSync, constants, fstatSync, openSync } from 'node:fs'
import { BLOCK_BYTES, DIGEST_BYTES } from '../../dag/cut.js'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { addon } from '../../kernels/addon.js'
import { hashBlocks } from '../../kernels/sha256.js'
import { diskError } from '../disk-error.js'
import { stampOf } from '../stamp.js'
import type { BlockIo } from './block-io.js'
import type { HeldFile } from './holding.js'
import { readAt, writeAt } from './open-files.js'

/** A block that differs by more is left to the swarm, so a step that changes every element costs little here. */
const MAX_DELTA_SHARE = 0.25
/** What `encodeDelta` writes for a block that equals its base. */
export const EMPTY_DELTA_BYTES = 1

/** Where the previous version has the block in the same place of the same tensor. */
export interface BasePlace {
  file: HeldFile
  offset: number
  elementBytes: number
}

/** Blocks that lie back to back in a file of a new version. */
export interface PassJob {
  /** As messages name the file. */
  name: string
  path: string
  offset: number
  lengths: Uint32Array
  /** A file that is to get the same bytes at the same offset. */
  copyTo: string | undefined
  bases: (BasePlace | undefined)[]
}

export interface PassResult {
  /** That of an unchanged block is left as zeros, since it is the base's. */
  digests: Uint8Array
  /** 0 for a block that has no delta. */
  deltaLengths: Uint32Array
  /** End to end. */
  deltas: Uint8Array
}

/** One worker thread's part in a publish. It reads a block once, and compares, hashes and stores it from that buffer. */
export class BlockPass {
  readonly #io: BlockIo
  #base: Uint8Array | undefined
  #delta: Uint8Array | undefined

  constructor(io: BlockIo) {
    this.#io = io
  }

  run({ name, path, offset, lengths, copyTo, bases }: PassJob): PassResult {
    const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
    const deltaLengths = new Uint32Array(lengths.length)
    const deltas: Uint8Array[] = []
    let [done, at] = [0, offset]
    this.#io.scan(path, offset, lengths, readAt, (data, first, end) => {
      let bytes = 0
      const blocks = Array.from(lengths.subarray(first, end), (length) => {
        bytes += length
        return data.subarray(bytes - length, bytes)
      })
      if (copyTo !== undefined) store(copyTo, data.subarray(0, bytes), at)
      const changed: number[] = []
      for (const [index, delta] of this.#compare(blocks, bases.slice(first, end)).entries()) {
        if (delta !== undefined) deltas.push(delta)
        deltaLengths[first + index] = delta?.length ?? 0
        if (delta?.length !== EMPTY_DELTA_BYTES) changed.push(index)
      }
      for (const [index, digest] of hashSome(blocks, changed)) digests.set(digest, (first + index) * DIGEST_BYTES)
      ;[done, at] = [end, at + bytes]
    })
    if (done < lengths.length) {
      throw new TensorSwapError(
        'SOURCE_CHANGED',
        `${name} changed while it was being copied; publish it once it is written`,
      )
    }
    return { digests, deltaLengths, deltas: Buffer.concat(deltas) }
  }

  /** Each block's delta. A base that cannot be read, or has been written, gives none. */
  #compare(blocks: Uint8Array[], bases: PassJob['bases']): (Uint8Array | undefined)[] {
    const deltas: (Uint8Array | undefined)[] = blocks.map(() => undefined)
    for (const file of new Set(bases.flatMap((base) => base?.file ?? []))) {
      let fd: number | undefined
      try {
        fd = openSync(file.path, constants.O_RDONLY | constants.O_NONBLOCK)
        const found: [number, Uint8Array | undefined][] = []
        for (const [index, base] of bases.entries())
          if (base?.file === file) found.push([index, this.#deltaOf(blocks[index], fd, base)])
        // The stamp is taken after the reads, because a writer moves the file's time before its bytes.
        if (stampOf(fstatSync(fd, { bigint: true })) !== file.stamp) continue
        for (const [index, delta] of found) deltas[index] = delta
      } catch (error) {
        // The new version needs nothing of the old one, and whoever asks for the old one has the fault reported.
        if (errnoOf(error) === undefined) throw error
      } finally {
        if (fd !== undefined) closeSync(fd)
      }
    }
    return deltas
  }

  #deltaOf(block: Uint8Array, fd: number, { offset, elementBytes }: BasePlace): Uint8Array | undefined {
    this.#base ??= new Uint8Array(BLOCK_BYTES)
    this.#delta ??= new Uint8Array(BLOCK_BYTES * MAX_DELTA_SHARE)
    const base = this.#base.subarray(0, block.length)
    if (readAt(fd, base, offset) < base.length) return undefined
    const room = this.#delta.subarray(0, Math.ceil(block.length * MAX_DELTA_SHARE))
    const length = addon?.encodeDelta(block, base, elementBytes, room)
    return length ? room.slice(0, length) : undefined
  }
}

/** Hashes the chosen blocks side by side, and gives each one's index and digest. */
function hashSome(blocks: Uint8Array[], chosen: number[]): [number, Uint8Array][] {
  const digests = new Uint8Array(chosen.length * DIGEST_BYTES)
  const some = chosen.map((index) => blocks[index])
  const lengths = Uint32Array.from(some, ({ length }) => length)
  if (some.length > 0) hashBlocks(lengths, digests, ...some)
  return chosen.map((index, at) => [index, digests.subarray(at * DIGEST_BYTES, (at + 1) * DIGEST_BYTES)])
}

function store(path: string, bytes: Uint8Array, offset: number): void {
  try {
    const fd = openSync(path, constants.O_WRONLY)
    try {
      writeAt(fd, bytes, offset)
    } finally {
      closeSync(fd)
    }
  } catch (error) {
    throw diskError(error, `write ${path}`)
  }
}
