import type { CoordinatorEvents } from '../collective/coordinator.js'
import { type ServedSeat, serveCoordinator } from '../collective/coordinator-link.js'
import { EmbeddedCoordinator } from '../collective/embedded.js'
import type { FramePool } from '../collective/frame.js'
import type { FrameLink, LinkHandler } from './frame-link.js'
import type { OwnerCommand, OwnerEvent } from './thread-messages.js'

/** `moved` are arrays whose buffers go with the event. */
export type Emit = (event: OwnerEvent, moved?: Uint8Array[]) => void

/** What the group thread runs: a worker's seat in a group, or a group's coordinator. */
export interface Owner {
  /** How long its links may be silent. Undefined to leave that to the other end. */
  readonly timeoutMs: number | undefined
  /** For a link to this seat, or with none to the coordinator. */
  handlerFor(seat: string | undefined, link: () => FrameLink): LinkHandler
  command(command: OwnerCommand): void
  tick(elapsedMs: number): void
}

/** A group's embedded coordinator. A worker is present for as long as its link lasts. */
export class Hosting implements Owner {
  readonly timeoutMs = undefined
  readonly coordinator = new EmbeddedCoordinator()
  /** The seats of this same peer, which have no link to lose. */
  readonly locals = new Set<CoordinatorEvents>()
  readonly #frames: FramePool
  readonly #emit: Emit

  constructor(frames: FramePool, emit: Emit) {
    this.#frames = frames
    this.#emit = emit
  }

  handlerFor(seat: string | undefined, link: () => FrameLink): LinkHandler {
    let served: ServedSeat | undefined
    return {
      open: () => {
        served = serveCoordinator(this.coordinator, seat ?? '', this.#frames, (frame) => link().send(frame))
      },
      frame: (frame) => served?.frame(frame),
      silent: () => served?.dismiss(),
      closed: () => served?.closed(),
    }
  }

  /** The only command for a coordinator is to end. */
  command(): void {
    this.#emit({ type: 'ended' })
    queueMicrotask(() => {
      for (const local of this.locals) local.lost('the group has been closed')
    })
  }

  tick(): void {}
}
