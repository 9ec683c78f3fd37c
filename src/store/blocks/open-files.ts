import { close, closeSync, constants, openSync, readSync, writeSync } from 'node:fs'
import { errnoOf } from '../../errors.js'
import { addon } from '../../kernels/addon.js'
import type { HeldFile, Holding } from './holding.js'

const MAX_OPEN_FILES = 64
/** A smaller write is over before a sleeping thread would have woken. */
const MIN_TURN_BYTES = 256 * 1024

/** Reads until `into` is full or the file ends, and returns how many bytes came. */
export function readAt(fd: number, into: Uint8Array, offset: number): number {
  let done = 0
  while (done < into.length) {
    const count = readSync(fd, into, done, into.length - done, offset + done)
    if (count === 0) break
    done += count
  }
  return done
}

/** As `readAt`, but where the system allows, it leaves the page cache as it was. */
export function readUncachedAt(fd: number, into: Uint8Array, offset: number): number {
  const count = addon?.readUncached?.(fd, into, offset) ?? 0
  return count + readAt(fd, into.subarray(count), offset + count)
}

export function writeAt(fd: number, bytes: Uint8Array, offset: number): void {
  let done = bytes.length < MIN_TURN_BYTES ? 0 : (addon?.writeInTurn(fd, bytes, offset) ?? 0)
  while (done < bytes.length) done += writeSync(fd, bytes, done, bytes.length - done, offset + done)
}

function openHeld(holding: Holding, file: HeldFile): number {
  // O_NONBLOCK keeps a pipe that has taken a file's name from blocking the thread.
  const reading = constants.O_RDONLY | constants.O_NONBLOCK
  if (holding.kind !== 'unfinished') return openSync(file.path, reading)
  try {
    return openSync(file.path, constants.O_RDWR | constants.O_NOFOLLOW)
  } catch (error) {
    if (errnoOf(error) !== 'ENOENT' || file.finalPath === undefined) throw error
    return openSync(file.finalPath, reading)
  }
}

/** One thread's descriptors of the files that it used last. `lru-cache` would add 3 ms to the start of each thread. */
export class OpenFiles {
  readonly #descriptors = new Map<HeldFile, number>()

  descriptor(holding: Holding, index: number): number {
    const file = holding.files[index]
    if (file.descriptor !== undefined) return file.descriptor
    const fd = this.#descriptors.get(file) ?? this.#open(holding, file)
    this.#descriptors.delete(file)
    this.#descriptors.set(file, fd)
    if (this.#descriptors.size > MAX_OPEN_FILES) this.close([this.#descriptors.keys().next().value as HeldFile])
    return fd
  }

  close(files: HeldFile[]): void {
    for (const file of files) {
      const fd = this.#descriptors.get(file)
      this.#descriptors.delete(file)
      if (fd !== undefined) closeSync(fd)
    }
  }

  /** Closes a file whose failure is already being reported, so that a second error would add nothing. */
  abandon(file: HeldFile): void {
    const fd = this.#descriptors.get(file)
    this.#descriptors.delete(file)
    if (fd !== undefined) close(fd, () => {})
  }

  /** When the process has run out of descriptors, those that are kept here only for speed make room. */
  #open(holding: Holding, file: HeldFile): number {
    try {
      return openHeld(holding, file)
    } catch (error) {
      const [oldest] = this.#descriptors.keys()
      if (oldest === undefined || (errnoOf(error) !== 'EMFILE' && errnoOf(error) !== 'ENFILE')) throw error
      this.close([oldest])
      return this.#open(holding, file)
    }
  }
}
