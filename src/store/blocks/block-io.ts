import { closeSync, constants, fstatSync, openSync } from 'node:fs'
import { availableParallelism } from 'node:os'
import { BLOCK_BYTES, DIGEST_BYTES } from '../../dag/cut.js'
import { isDigestOf } from '../../dag/digest-index.js'
import { findWrapping } from '../../dag/wrapped-leaf.js'
import { type ErrorCode, errnoOf, messageOf } from '../../errors.js'
import { addon } from '../../kernels/addon.js'
import { hashBlocks, hashWaysFor } from '../../kernels/sha256.js'
import { changedMeanwhile, diskError } from '../disk-error.js'
import { stampOf } from '../stamp.js'
import { type BlockChecks, fileWith, type Holding, lacks, type ModelTable } from './holding.js'
import { OpenFiles, readAt, readUncachedAt, writeAt } from './open-files.js'
import { createWriteClock, timeWrite, type WriteClock } from './write-clock.js'

/** Two whole blocks, which is the most that one frame carries. */
export const BATCH_BYTES = 2 * BLOCK_BYTES
export const BATCH_BLOCKS = 4096
export const HASH_WAYS = hashWaysFor(availableParallelism())
const SCAN_BYTES = Math.max(BATCH_BYTES, HASH_WAYS * BLOCK_BYTES)
/** Smaller writes are left for the final sync, because each write-back call costs a disk request. */
const MIN_WRITEBACK_BYTES = 256 * 1024

/** A held file that did not give the bytes it should. */
export interface Fault {
  holdingId: number
  file: number
  /** A block that it was asked for. */
  block: number
  /** It tells a file whose content is wrong from one that cannot be read just now. */
  code: ErrorCode
  reason: string
}

export interface WriteFailure {
  holdingId: number
  code: ErrorCode
  message: string
}

/** Blocks that lie back to back both in a file and in a batch, and so take one read or write. */
interface FileRun {
  file: number
  /** The first of its blocks. */
  block: number
  offset: number
  /** Where it lies in the batch. */
  start: number
  end: number
}

/** Cuts a list of lengths into batches, and gives each one's first index, end index and bytes. */
export function* batches(
  lengths: ArrayLike<number>,
  maxBytes = BATCH_BYTES,
  maxBlocks = BATCH_BLOCKS,
): Generator<[number, number, number]> {
  for (let first = 0, end = 0; first < lengths.length; first = end) {
    let bytes = 0
    do bytes += lengths[end++]
    while (end < lengths.length && end - first < maxBlocks && bytes + lengths[end] <= maxBytes)
    yield [first, end, bytes]
  }
}

function addToRuns(
  runs: FileRun[],
  holding: Holding,
  block: number,
  place: number,
  start: number,
  length: number,
): void {
  const [file, offset] = [holding.placeFile[place], holding.placeOffset[place]]
  const last = runs.at(-1)
  if (last?.file === file && last.end === start && last.offset + last.end - last.start === offset) last.end += length
  else runs.push({ file, block, offset, start, end: start + length })
}

/**
 * One worker thread's reading, verifying and writing of blocks. A batch is some blocks back to back in one buffer.
 * The calls block, which is what the thread is for.
 */
export class BlockIo {
  readonly models = new Map<number, ModelTable>()
  readonly holdings = new Map<number, Holding>()
  readonly #files = new OpenFiles()
  readonly #digests = new Uint8Array(HASH_WAYS * BATCH_BLOCKS * DIGEST_BYTES)
  readonly #writeClock: WriteClock
  #scratch: Uint8Array | undefined

  constructor(writeClock = createWriteClock()) {
    this.#writeClock = writeClock
  }

  /** Room for as many blocks as are hashed side by side. It is the caller's until the caller returns. */
  get scratch(): Uint8Array {
    this.#scratch ??= new Uint8Array(SCAN_BYTES)
    return this.#scratch
  }

  release(holdingId: number): void {
    try {
      this.closeFiles(holdingId)
    } finally {
      this.holdings.delete(holdingId)
    }
  }

  closeFiles(holdingId: number): void {
    try {
      this.#files.close(this.holdings.get(holdingId)?.files ?? [])
    } catch (error) {
      // On NFS a failed write may show only now.
      throw diskError(error, 'finish writing')
    }
  }

  /** The digests of blocks that lie back to back from `offset`. Those past the file's end are left as zeros. */
  hashFile(path: string, offset: number, lengths: Uint32Array): Uint8Array {
    const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
    this.scan(path, offset, lengths, readAt, (data, first, end) =>
      hashBlocks(lengths.subarray(first, end), digests.subarray(first * DIGEST_BYTES), data),
    )
    return digests
  }

  /** A flag for each of these blocks, set if the file has it. They should lie back to back from `offset`. */
  checkFile(path: string, offset: number, checks: BlockChecks, isUncached: boolean): Uint8Array {
    const good = new Uint8Array(checks.lengths.length)
    this.scan(path, offset, checks.lengths, isUncached ? readUncachedAt : readAt, (data, first, end) => {
      const blocks = Array.from({ length: end - first }, (_, index) => first + index)
      good.fill(1, first, end)
      for (const index of this.mismatches(checks, blocks, data)) good[first + index] = 0
    })
    return good
  }

  /** The indexes, in `blocks`, of those whose bytes do not match their hashes. They lie as for `hashBlocks`. */
  mismatches({ digests, lengths, wrapped }: BlockChecks, blocks: number[], ...data: Uint8Array[]): number[] {
    const sizes = Uint32Array.from(blocks, (block) => lengths[block])
    if (!blocks.every((block) => wrapped?.[block])) hashBlocks(sizes, this.#digests, ...data)
    const wrong: number[] = []
    let [batch, start] = [0, 0]
    for (const [index, block] of blocks.entries()) {
      while (start === data[batch].length && batch + 1 < data.length) [batch, start] = [batch + 1, 0]
      const isRight = wrapped?.[block]
        ? findWrapping(data[batch].subarray(start, start + sizes[index]), digests, block) !== undefined
        : isDigestOf(digests, block, this.#digests, index * DIGEST_BYTES)
      if (!isRight) wrong.push(index)
      start += sizes[index]
    }
    return wrong
  }

  /** Reads a batch without hashing it, and says whether every file it touched still has its stamp. */
  read(model: ModelTable, holding: Holding, blocks: number[], into: Uint8Array): Fault | { unchanged: boolean } {
    const runs: FileRun[] = []
    let start = 0
    for (const block of blocks) {
      addToRuns(runs, holding, block, holding.firstPlace[block], start, model.lengths[block])
      start += model.lengths[block]
    }
    let unchanged = true
    for (const [index, { file, block, offset, start, end }] of runs.entries()) {
      const fault = (code: ErrorCode, reason: string): Fault => ({ holdingId: holding.id, file, block, code, reason })
      try {
        const fd = this.#files.descriptor(holding, file)
        if (readAt(fd, into.subarray(start, end), offset) < end - start) return fault('SOURCE_CHANGED', 'has shrunk')
        // The stamp is taken after the read, because a writer moves the file's time before its bytes.
        if (holding.kind === 'unfinished' || runs[index + 1]?.file === file) continue
        unchanged &&= stampOf(fstatSync(fd, { bigint: true })) === holding.files[file].stamp
      } catch (error) {
        // A descriptor of a network file system can go stale for good, where a new one works.
        this.#files.abandon(holding.files[file])
        return fault(diskError(error, 'read').code, `cannot be read (${messageOf(error)})`)
      }
    }
    return { unchanged }
  }

  /** Reads a batch for another peer. A file that was touched but not changed goes on being served, under its hashes. */
  readToSend(model: ModelTable, holding: Holding, blocks: number[], into: Uint8Array): Fault | undefined {
    const result = this.read(model, holding, blocks, into)
    if ('reason' in result) return result
    const [wrong] = result.unchanged ? [] : this.mismatches(model, blocks, into)
    return wrong === undefined ? undefined : changedFile(holding, blocks[wrong])
  }

  /** Writes a verified batch to every place that lacks it. */
  write(model: ModelTable, blocks: number[], data: Uint8Array): WriteFailure[] {
    const failures: WriteFailure[] = []
    for (const holding of this.holdings.values()) {
      if (holding.modelId !== model.id || holding.kind !== 'unfinished') continue
      const failure = timeWrite(this.#writeClock, () => this.#writeTo(holding, model, blocks, data))
      if (failure !== undefined) failures.push(failure)
    }
    return failures
  }

  /** Reads blocks from `offset` on, a batch at a time, for as long as the file has them whole. */
  scan(
    path: string,
    offset: number,
    lengths: Uint32Array,
    read: typeof readAt,
    use: (data: Uint8Array, first: number, end: number) => void,
  ): void {
    const { scratch } = this
    let fd: number | undefined
    try {
      fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
      let at = offset
      for (const [first, end, bytes] of batches(lengths, SCAN_BYTES)) {
        const count = read(fd, scratch.subarray(0, bytes), at)
        let whole = end
        for (let needed = bytes; needed > count; ) needed -= lengths[--whole]
        use(scratch, first, whole)
        if (count < bytes) break
        at += bytes
      }
    } catch (error) {
      throw diskError(error, `read ${path}`)
    } finally {
      if (fd !== undefined) closeSync(fd)
    }
  }

  #writeTo(holding: Holding, model: ModelTable, blocks: number[], data: Uint8Array): WriteFailure | undefined {
    const runs: FileRun[] = []
    const lacking: number[] = []
    let start = 0
    for (const block of blocks) {
      if (lacks(holding, block)) {
        lacking.push(block)
        for (let place = holding.firstPlace[block]; place < holding.firstPlace[block + 1]; place++) {
          addToRuns(runs, holding, block, place, start, model.lengths[block])
        }
      }
      start += model.lengths[block]
    }
    for (const { file, offset, start, end } of runs) {
      try {
        const fd = this.#files.descriptor(holding, file)
        writeAt(fd, data.subarray(start, end), offset)
        if (end - start >= MIN_WRITEBACK_BYTES) addon?.startWriteback?.(fd, offset, end - start)
      } catch (error) {
        const { name, finalPath } = holding.files[file]
        // A part that is gone is looked for under its final name, which is opened only for reading.
        const isGone = errnoOf(error) === 'ENOENT' || errnoOf(error) === 'EBADF'
        const { code, message } = isGone ? changedMeanwhile(name) : diskError(error, `write ${finalPath}`)
        return { holdingId: holding.id, code, message }
      }
    }
    for (const block of lacking) Atomics.store(holding.has, block, 1)
    return undefined
  }
}

export function changedFile(holding: Holding, block: number): Fault {
  return { holdingId: holding.id, file: fileWith(holding, block), block, code: 'SOURCE_CHANGED', reason: 'has changed' }
}
