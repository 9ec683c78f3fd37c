import { BLOCK_BYTES } from '../../dag/cut.js'
import type { FileHash } from '../../kernels/file-hash.js'
import type { HashStep } from '../blocks/ordered-hashes.js'

/** Small enough that a thread's lanes do not wait long behind it. */
const STEP_BYTES = 8 * BLOCK_BYTES

/** One thread, which keeps the state of a pass from one step to the next. */
export interface HashingThread {
  step(step: HashStep): Promise<boolean | undefined>
  drop(id: number): void
}

let lastId = 0

/** Hashes a file in order as it fills, while its bytes are still in the page cache. */
export class HashPass {
  readonly #file: Omit<HashStep, 'start' | 'end'>
  readonly #pickThread: () => HashingThread
  readonly #outcome = Promise.withResolvers<boolean>()
  #thread: HashingThread | undefined
  #hashedBytes = 0
  #filledBytes = 0
  #isRunning = false
  #isDropped = false

  constructor(file: { path: string; size: number; hash: FileHash }, pickThread: () => HashingThread) {
    this.#file = { ...file, id: ++lastId }
    this.#pickThread = pickThread
    // A failure is reported to whoever calls `finish`, which may be much later.
    this.#outcome.promise.catch(() => {})
  }

  /** The file now has no gap before this offset. */
  filledTo(bytes: number): void {
    this.#filledBytes = bytes
    if (!this.#isRunning) this.#run().catch(this.#outcome.reject)
  }

  /** The file is full. Resolves to whether it has the hash, or to false if the pass is dropped first. */
  finish(): Promise<boolean> {
    this.filledTo(this.#file.size)
    return this.#outcome.promise
  }

  drop(): void {
    this.#isDropped = true
    this.#thread?.drop(this.#file.id)
    this.#outcome.resolve(false)
  }

  async #run(): Promise<void> {
    this.#isRunning = true
    while (!this.#isDropped) {
      const [start, end] = [this.#hashedBytes, Math.min(this.#hashedBytes + STEP_BYTES, this.#file.size)]
      if (end > this.#filledBytes) break
      this.#thread ??= this.#pickThread()
      const isRight = await this.#thread.step({ ...this.#file, start, end })
      if (isRight !== undefined) return this.#outcome.resolve(isRight)
      this.#hashedBytes = end
    }
    this.#isRunning = false
  }
}
