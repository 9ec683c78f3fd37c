import { TensorSwapError } from '../errors.js'
import type { Coordinator, CoordinatorEvents } from './coordinator.js'

/** The coordinator in the peer that made the group. A seat is present from `attach` until its handle is closed. */
export class EmbeddedCoordinator {
  readonly #seats = new Map<string, CoordinatorEvents>()
  readonly #defer: (work: () => void) => void
  #pending: (() => void)[] = []
  #version = 0
  #record = ''

  /** Events are delivered through `defer`, so never from within a call. */
  constructor(defer: (work: () => void) => void = queueMicrotask) {
    this.#defer = defer
  }

  attach(seat: string, events: CoordinatorEvents): Coordinator {
    if (this.#seats.has(seat)) throw new TensorSwapError('PROTOCOL_ERROR', `the seat ${seat} is already taken`)
    this.#seats.set(seat, events)
    this.#tellPresence()
    this.#tellRecord([[seat, events]])
    let isOpen = true
    return {
      propose: (version, record) => {
        if (!isOpen || version !== this.#version) return
        this.#version++
        this.#record = record
        this.#tellRecord(this.#seats)
      },
      close: () => {
        if (!isOpen) return
        isOpen = false
        this.#seats.delete(seat)
        this.#tellPresence()
      },
    }
  }

  #tellPresence(): void {
    const seats = [...this.#seats.keys()]
    this.#tell(this.#seats, (events) => events.present(seats))
  }

  #tellRecord(audience: Iterable<[string, CoordinatorEvents]>): void {
    const [version, record] = [this.#version, this.#record]
    this.#tell(audience, (events) => events.record(version, record))
  }

  #tell(audience: Iterable<[string, CoordinatorEvents]>, tell: (events: CoordinatorEvents) => void): void {
    for (const [seat, events] of audience) {
      const waiting = this.#pending.push(() => this.#seats.get(seat) === events && tell(events))
      if (waiting === 1) this.#defer(() => this.#deliver())
    }
  }

  #deliver(): void {
    const pending = this.#pending
    this.#pending = []
    for (const tell of pending) tell()
  }
}
