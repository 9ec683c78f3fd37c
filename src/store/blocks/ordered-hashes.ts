import { closeSync, constants, openSync } from 'node:fs'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { createFileHasher, type FileHash, type FileHasher } from '../../kernels/file-hash.js'
import { diskError } from '../disk-error.js'
import { readAt } from './open-files.js'

/** Small enough to stay in the processor's cache between the read and the hash. */
const READ_BYTES = BLOCK_BYTES / 4

/** The next stretch of a file that is hashed from its start to its end. */
export interface HashStep {
  /** The same for all the steps of one pass. */
  id: number
  path: string
  size: number
  hash: FileHash
  start: number
  end: number
}

/** One worker thread's passes over files that are still filling. */
export class OrderedHashes {
  readonly #passes = new Map<number, FileHasher>()
  #scratch: Uint8Array | undefined

  /** At the file's end, it returns whether the file has the hash. */
  step({ id, path, size, hash, start, end }: HashStep): boolean | undefined {
    const hasher = this.#passes.get(id) ?? createFileHasher(hash, size)
    this.#passes.delete(id)
    this.#scratch ??= new Uint8Array(READ_BYTES)
    let fd: number | undefined
    try {
      fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
      for (let at = start; at < end; at += READ_BYTES) {
        const bytes = this.#scratch.subarray(0, Math.min(READ_BYTES, end - at))
        hasher.update(bytes.subarray(0, readAt(fd, bytes, at)))
      }
    } catch (error) {
      throw diskError(error, `read ${path}`)
    } finally {
      if (fd !== undefined) closeSync(fd)
    }
    if (end === size) return hasher.matches()
    this.#passes.set(id, hasher)
    return undefined
  }

  drop(id: number): void {
    this.#passes.delete(id)
  }
}
