import { checkInteger } from '../arguments.js'
import { BLOCK_BYTES } from '../dag/cut.js'
import { TensorSwapError } from '../errors.js'
import { type Window, WindowWriter } from '../store/blocks/window.js'
import { diskError } from '../store/disk-error.js'
import type { WorkerPool } from '../worker/pool.js'

/** An answer of a flow must have room for a whole block, and a reservation holds its offset in 31 bits. */
const WINDOW_BYTES = { min: 4 * BLOCK_BYTES, max: 2 ** 30 }

let lastId = 0

/** The main thread's handle on a window that every worker can write to. */
export class OpenWindow {
  readonly shared: Window
  /** It must have resolved before a block is reserved in the window. */
  readonly ready: Promise<void>
  readonly #pool: WorkerPool
  #writer: WindowWriter | undefined
  #isClosed = false

  constructor(pool: WorkerPool, memory: Omit<Window, 'id'>) {
    checkInteger('the size of a window', memory.byteLength, WINDOW_BYTES.min, WINDOW_BYTES.max)
    this.shared = { ...memory, id: ++lastId }
    this.#pool = pool
    this.ready = pool.addWindow(this.shared)
  }

  get byteLength(): number {
    return this.shared.byteLength
  }

  /** `position` counts from the start of the flow. */
  write(bytes: Uint8Array, position: number): void {
    if (this.#isClosed) throw new TensorSwapError('CLOSED', 'the shared memory has been closed')
    try {
      this.#writer ??= new WindowWriter(this.shared)
      this.#writer.write(bytes, position % this.byteLength)
    } catch (error) {
      throw diskError(error, 'write to shared memory')
    }
  }

  /** Resolves once no thread writes to it, after which its descriptor may be closed. */
  close(): Promise<void> {
    this.#isClosed = true
    this.#writer?.close()
    return this.#pool.dropWindow(this.shared.id)
  }
}
