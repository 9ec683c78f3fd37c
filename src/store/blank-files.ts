// Most of the cost of filling a new file is the kernel finding its pages. That can be done before the bytes are known.
import { constants } from 'node:fs'
import { type FileHandle, open } from 'node:fs/promises'
import { addon } from '../kernels/addon.js'

/** A smaller file is made anew in no time. */
export const MIN_SPARE_BYTES = 16 << 20
/** A channel that rests for this long gains little from files that are kept ready, and its disk may be needed. */
export const SPARE_MS = 3_600_000
/** Each takes a descriptor. */
const MAX_BLANK_FILES = 64
/** The pages are easily reclaimed, but making them must not push the versions themselves out of the cache. */
const MAX_MEMORY_SHARE = 0.25
const READ_BYTES = 4 << 20
/** Linux's flag, which Node does not name. */
const O_TMPFILE = 0o20000000 | constants.O_DIRECTORY

export interface ExpectedFile {
  name: string
  size: number
}

/**
 * Files that have no name and are all holes, which have been read so that the page cache has their pages. They take no
 * disk space, and nothing is left of them after a crash. Any failure only makes the next version slower.
 */
export class BlankFiles {
  readonly #ready = new Map<string, { handle: FileHandle; size: number }>()
  #making = new AbortController()
  #turn: Promise<unknown> = Promise.resolve()
  #timer: NodeJS.Timeout | undefined

  /** Replaces the last ones in the background. `dir` is on the file system where they will be needed. */
  prepare(dir: string, files: readonly ExpectedFile[]): void {
    void this.clear()
    if (addon?.nameDescriptor === undefined) return
    const making = new AbortController()
    this.#making = making
    this.#turn = this.#turn.then(() => this.#make(dir, files, making.signal)).catch(() => {})
    this.#timer = setTimeout(() => void this.clear(), SPARE_MS).unref()
  }

  /** Gives the blank file of that name the `path`, unless something is there. It then has at most `size` bytes. */
  take({ name, size }: ExpectedFile, path: string): Promise<boolean> {
    return this.#afterMaking(async () => {
      const blank = this.#ready.get(name)
      if (blank === undefined) return false
      this.#ready.delete(name)
      try {
        if (blank.size > size) await blank.handle.truncate(size)
        return !!addon?.nameDescriptor?.(blank.handle.fd, path)
      } finally {
        await blank.handle.close()
      }
    })
  }

  /** It never rejects. */
  clear(): Promise<void> {
    clearTimeout(this.#timer)
    return this.#afterMaking(async () => {
      await Promise.allSettled([...this.#ready.values()].map(({ handle }) => handle.close()))
      this.#ready.clear()
    })
  }

  #afterMaking<Result>(action: () => Promise<Result>): Promise<Result> {
    this.#making.abort()
    const running = this.#turn.then(action)
    this.#turn = Promise.allSettled([running]).then(() => {})
    return running
  }

  async #make(dir: string, files: readonly ExpectedFile[], signal: AbortSignal): Promise<void> {
    let roomBytes = MAX_MEMORY_SHARE * process.availableMemory()
    let scratch: Buffer | undefined
    for (const { name, size } of files.filter((file) => file.size >= MIN_SPARE_BYTES).slice(0, MAX_BLANK_FILES)) {
      if (signal.aborted || roomBytes <= 0) return
      const handle = await open(dir, O_TMPFILE | constants.O_RDWR)
      this.#ready.set(name, { handle, size })
      await handle.truncate(size)
      scratch ??= Buffer.allocUnsafeSlow(READ_BYTES)
      for (let at = 0; at < Math.min(size, roomBytes) && !signal.aborted; at += READ_BYTES)
        await handle.read(scratch, 0, READ_BYTES, at)
      roomBytes -= size
    }
  }
}
