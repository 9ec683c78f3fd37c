import { setImmediate as nextTurn } from 'node:timers/promises'
import type { SharedMemory } from './memory.js'

/** A tensor or a file. Its other fields are sent to the client as they are. */
export interface FlowItem {
  data: Uint8Array
}

export interface Filled {
  /** The items that begin in this fill, each with its `byteLength` in place of its data. */
  begun: object[]
  bytes: number
  done: boolean
}

/** Tensors or files on their way to a client, as one run of bytes that the client reads through shared memory in pieces. */
export class TensorFlow {
  readonly #stopped = new AbortController()
  readonly #items: AsyncIterator<FlowItem>
  #next: Promise<IteratorResult<FlowItem>> | undefined
  #rest: Uint8Array = new Uint8Array()
  #last: Promise<unknown> = Promise.resolve()

  constructor(open: (signal: AbortSignal) => AsyncIterator<FlowItem>) {
    this.#items = open(this.#stopped.signal)
  }

  /** Fills run in the order of the calls. Each waits for its first item, and adds only those that are ready. */
  fill(memory: SharedMemory, offset: number, room: number): Promise<Filled> {
    const filling = this.#last.then(() => this.#fill(memory, offset, room))
    this.#last = filling
    return filling
  }

  async close(): Promise<void> {
    this.#stopped.abort('the client has stopped reading')
    await Promise.allSettled([this.#last, this.#next])
    await this.#items.return?.()
  }

  async #fill(memory: SharedMemory, offset: number, room: number): Promise<Filled> {
    const filled: Filled = { begun: [], bytes: 0, done: false }
    const parts: Uint8Array[] = []
    let turn: Promise<undefined> | undefined
    while (filled.bytes < room) {
      if (this.#rest.length === 0) {
        this.#next ??= this.#items.next()
        if (parts.length > 0) turn ??= nextTurn(undefined)
        // A failure is left for the next fill, so that what came before it is delivered.
        const next = await (turn ? Promise.race([this.#next.catch(() => undefined), turn]) : this.#next)
        filled.done = next?.done === true
        if (next === undefined || next.done) break
        const { data, ...about } = next.value
        filled.begun.push({ ...about, byteLength: data.length })
        this.#next = undefined
        this.#rest = data
      }
      const part = this.#rest.subarray(0, room - filled.bytes)
      this.#rest = part.length === this.#rest.length ? new Uint8Array() : this.#rest.subarray(part.length)
      parts.push(part)
      filled.bytes += part.length
    }
    await memory.write(parts.length === 1 ? parts[0] : Buffer.concat(parts), offset)
    return filled
  }
}
