import { Kind, type Letter, protocolError } from './envelope.js'

export const MAX_ACTIVE_STEPS = 4
export const MAX_WINDOW_CHUNKS = 32

/** Twice what a sender can have sent before this seat begins: a begin and a window for each active step. */
const MAX_EARLY_FRAMES = 2 * MAX_ACTIVE_STEPS * (MAX_WINDOW_CHUNKS + 1)

interface Tray {
  /** All are of this epoch. Once a sender has moved on, this seat will too, and older frames are of no use. */
  epoch: number
  letters: Letter[]
  /** The latest step that it has begun, in any epoch. */
  begun: number
}

/** Keeps the frames of attempts that this seat has not begun. */
export class Inbox {
  readonly #trays = new Map<string, Tray>()

  /** Throws if the sender is past its window, and the frame is then still the caller's. */
  note(seat: string, { kind, epoch, step }: Letter): void {
    const tray = this.#trays.get(seat) ?? { epoch, letters: [], begun: -1 }
    this.#trays.set(seat, tray)
    if (kind === Kind.begin) tray.begun = step
    if (epoch > tray.epoch) {
      discard(tray, () => true)
      tray.epoch = epoch
    }
    if (tray.letters.length >= MAX_EARLY_FRAMES) throw protocolError('more frames than its window allows')
  }

  keep(seat: string, letter: Letter): void {
    const tray = this.#trays.get(seat)
    if (tray?.epoch === letter.epoch) tray.letters.push(letter)
    else letter.frame.release()
  }

  hasBegun(seat: string, step: number): boolean {
    return (this.#trays.get(seat)?.begun ?? -1) >= step
  }

  take(seat: string, epoch: number, step: number): Letter[] {
    const tray = this.#trays.get(seat)
    if (tray?.epoch !== epoch) return []
    const taken = tray.letters.filter((letter) => letter.step === step)
    tray.letters = tray.letters.filter((letter) => letter.step !== step)
    return taken
  }

  discardBefore(epoch: number, step: number): void {
    for (const tray of this.#trays.values()) {
      discard(tray, (letter) => letter.epoch < epoch || (letter.epoch === epoch && letter.step < step))
    }
  }

  forget(seats: Iterable<string> = this.#trays.keys()): void {
    for (const seat of seats) {
      for (const { frame } of this.#trays.get(seat)?.letters ?? []) frame.release()
      this.#trays.delete(seat)
    }
  }
}

function discard(tray: Tray, isStale: (letter: Letter) => boolean): void {
  if (tray.letters.length === 0) return
  for (const letter of tray.letters) if (isStale(letter)) letter.frame.release()
  tray.letters = tray.letters.filter((letter) => !isStale(letter))
}
