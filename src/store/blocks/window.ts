// Lets workers copy verified blocks into memory that a client shares, so that the main thread sees only their numbers.
import { addon } from '../../kernels/addon.js'
import { RESERVATION_WORDS as WORDS } from './holding.js'
import { writeAt } from './open-files.js'

/** A ring in a client's shared memory. It is plain data. The descriptor stays open until every thread has dropped it. */
export interface Window {
  id: number
  descriptor: number
  byteLength: number
  /** A file on disk is not mapped, because a full disk would then kill the process with SIGBUS. */
  isMappable: boolean
}

/** One thread's means of writing to a window. */
export class WindowWriter {
  readonly #window: Window
  #mapping: Uint8Array | undefined

  constructor(window: Window) {
    this.#window = window
    try {
      // Threads that write through a descriptor queue for its inode's lock. Through a mapping they do not.
      if (window.isMappable) this.#mapping = addon?.mapDescriptor(window.descriptor, window.byteLength)
    } catch {
      // A limit on address space leaves the descriptor, which is only slower.
    }
  }

  /** What does not fit before the window's end goes on at its start. */
  write(bytes: Uint8Array, offset: number): void {
    const { descriptor, byteLength } = this.#window
    const head = bytes.subarray(0, byteLength - offset)
    if (this.#mapping === undefined) writeAt(descriptor, head, offset)
    else this.#mapping.set(head, offset)
    if (head.length < bytes.length) this.write(bytes.subarray(head.length), 0)
  }

  close(): void {
    if (this.#mapping !== undefined) addon?.unmap(this.#mapping)
    this.#mapping = undefined
  }
}

/**
 * Where in a window each block is awaited. It is shared between threads, and has three words for each block: a state,
 * the window's id and the offset. The state is 0, or a reservation's number plus one of the stages below.
 *
 * A block can arrive on two lanes at once. Only the thread that moves it from AWAITED to COPYING writes it, so nothing
 * is written to a place after the main thread has been told that it is filled. No number is used again soon, so a thread
 * that is late cannot take a newer reservation for the one that it saw.
 */
type Reservations = Int32Array

const [AWAITED, COPYING, FILLED] = [0, 1, 2]
const STAGES = 4
const MAX_NUMBER = 2 ** 30

let lastNumber = 0

/** Only the main thread reserves. Returns the reservation's number, or undefined if the block has one already. */
export function reserve(table: Reservations, block: number, window: Window, offset: number): number | undefined {
  const at = WORDS * block
  if (Atomics.load(table, at) !== 0) return undefined
  lastNumber = (lastNumber % MAX_NUMBER) + STAGES
  table[at + 1] = window.id
  table[at + 2] = offset
  Atomics.store(table, at, lastNumber + AWAITED)
  return lastNumber
}

/** Ends a reservation if a worker has filled it, and returns whether one has. */
export function takeFilled(table: Reservations, block: number, number: number): boolean {
  return Atomics.compareExchange(table, WORDS * block, number + FILLED, 0) === number + FILLED
}

/** Ends a reservation if no worker has begun on it, and returns whether the caller may then write the place. */
export function takeAwaited(table: Reservations, block: number, number: number): boolean {
  return Atomics.compareExchange(table, WORDS * block, number + AWAITED, 0) === number + AWAITED
}

/** Ends a reservation at any stage. A worker may still be copying, so the window must not be used again. */
export function abandon(table: Reservations, block: number): void {
  Atomics.store(table, WORDS * block, 0)
}

/** The windows that one worker writes to. */
export class Windows {
  readonly #writers = new Map<number, WindowWriter>()

  add(window: Window): void {
    this.#writers.set(window.id, new WindowWriter(window))
  }

  drop(id: number): void {
    this.#writers.get(id)?.close()
    this.#writers.delete(id)
  }

  /** Copies a verified block to where it is awaited, if anywhere. Returns false if the main thread must do that. */
  fill(table: Reservations, block: number, bytes: Uint8Array): boolean {
    const at = WORDS * block
    const state = Atomics.load(table, at)
    if (state === 0 || state % STAGES !== AWAITED) return true
    const [writer, offset] = [this.#writers.get(table[at + 1]), table[at + 2]]
    if (writer === undefined) return false
    if (Atomics.compareExchange(table, at, state, state + COPYING) !== state) return true
    try {
      writer.write(bytes, offset)
    } catch {
      // The main thread meets the same error, and can tell the client.
      Atomics.compareExchange(table, at, state + COPYING, state)
      return false
    }
    Atomics.compareExchange(table, at, state + COPYING, state + FILLED)
    return true
  }
}
