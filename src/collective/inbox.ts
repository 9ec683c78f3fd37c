import { Kind, type ParsedFrame, protocolError } from './envelope.js'

export const MAX_ACTIVE_STEPS = 4
export const MAX_WINDOW_CHUNKS = 96

/** Twice what a sender can have sent before this seat begins: a begin and a window for each active step. */
const MAX_EARLY_FRAMES = 2 * MAX_ACTIVE_STEPS * (MAX_WINDOW_CHUNKS + 1)

interface SenderQueue {
  /** The epoch of all the frames. Once a sender is in a later one, this seat soon will be, so older frames are dropped. */
  epoch: number
  frames: ParsedFrame[]
  /** The latest step that it has begun, in any epoch. */
  begun: number
}

/** Keeps the frames of attempts that this seat has not begun. */
export class Inbox {
  readonly #queues = new Map<string, SenderQueue>()

  /** Notes a frame's arrival. Throws if the sender is past its window, and the frame is then still the caller's. */
  note(seat: string, { kind, epoch, step }: ParsedFrame): void {
    const queue = this.#queues.get(seat) ?? { epoch, frames: [], begun: -1 }
    this.#queues.set(seat, queue)
    if (kind === Kind.begin) queue.begun = step
    if (epoch > queue.epoch) {
      discard(queue, () => true)
      queue.epoch = epoch
    }
    if (queue.frames.length >= MAX_EARLY_FRAMES) throw protocolError('more frames than its window allows')
  }

  keep(seat: string, parsed: ParsedFrame): void {
    const queue = this.#queues.get(seat)
    if (queue?.epoch === parsed.epoch) queue.frames.push(parsed)
    else parsed.frame.release()
  }

  hasBegun(seat: string, step: number): boolean {
    return (this.#queues.get(seat)?.begun ?? -1) >= step
  }

  take(seat: string, epoch: number, step: number): ParsedFrame[] {
    const queue = this.#queues.get(seat)
    if (queue?.epoch !== epoch) return []
    const taken = queue.frames.filter((parsed) => parsed.step === step)
    queue.frames = queue.frames.filter((parsed) => parsed.step !== step)
    return taken
  }

  discardBefore(epoch: number, step: number): void {
    for (const queue of this.#queues.values()) {
      discard(queue, (parsed) => parsed.epoch < epoch || (parsed.epoch === epoch && parsed.step < step))
    }
  }

  forget(seats: Iterable<string> = this.#queues.keys()): void {
    for (const seat of seats) {
      for (const { frame } of this.#queues.get(seat)?.frames ?? []) frame.release()
      this.#queues.delete(seat)
    }
  }
}

function discard(queue: SenderQueue, isStale: (parsed: ParsedFrame) => boolean): void {
  if (queue.frames.length === 0) return
  for (const parsed of queue.frames) if (isStale(parsed)) parsed.frame.release()
  queue.frames = queue.frames.filter((parsed) => !isStale(parsed))
}
