import { readSync } from 'node:fs'
import { badArgument, checkInteger } from '../arguments.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { addon } from '../kernels/addon.js'
import type { SharedMemory } from './memory.js'

export interface Span {
  offset: number
  length: number
}

/** Gives a client's shared memory as arrays. With the addon they are views of that memory, and without it copies. */
export class SharedArrays {
  readonly #memory: SharedMemory
  readonly #mapping: Uint8Array | undefined
  /** The client's handle and each running call count as users, since the group's thread may still read the mapping. */
  #users = 1

  constructor(memory: SharedMemory) {
    this.#memory = memory
    try {
      this.#mapping = addon?.mapDescriptor(memory.fd, memory.byteLength)
    } catch (cause) {
      throw new TensorSwapError('IO_ERROR', `cannot use the client's shared memory: ${messageOf(cause)}`, { cause })
    }
  }

  spansOf(given: unknown): Span[] {
    if (!Array.isArray(given)) throw badArgument('spans', 'an array', given)
    return given.map((span) => {
      const length = checkInteger("a span's length", span?.length, 0, this.#memory.byteLength)
      return { length, offset: checkInteger("a span's offset", span.offset, 0, this.#memory.byteLength - length) }
    })
  }

  /** Keeps the arrays valid until `action` has settled. */
  async use<Value>(action: () => Promise<Value>): Promise<Value> {
    this.#users++
    try {
      return await action()
    } finally {
      this.close()
    }
  }

  /** It is synchronous, so that calls reach the group in the order in which they came. */
  read(span: Span): Uint8Array {
    const bytes = this.outputArray(span)
    for (let done = 0; this.#mapping === undefined && done < bytes.length; ) {
      const count = readSync(this.#memory.fd, bytes, done, Math.min(bytes.length - done, 2 ** 30), span.offset + done)
      if (count === 0) throw new TensorSwapError('IO_ERROR', 'the client has shrunk its shared memory')
      done += count
    }
    return bytes
  }

  /** An array to fill and then pass to `write`, which may spare that a copy. */
  outputArray({ offset, length }: Span): Uint8Array {
    return this.#mapping?.subarray(offset, offset + length) ?? new Uint8Array(length)
  }

  async write(bytes: Uint8Array, { offset, length }: Span): Promise<void> {
    if (bytes.length !== length) throw badArgument("a span's length", String(bytes.length), length)
    if (this.#mapping === undefined) await this.#memory.write(bytes, offset)
    else if (bytes.buffer !== this.#mapping.buffer) this.#mapping.set(bytes, offset)
  }

  close(): void {
    if (--this.#users === 0 && this.#mapping !== undefined) addon?.unmap(this.#mapping)
  }
}
