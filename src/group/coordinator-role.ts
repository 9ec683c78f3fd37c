import type { CoordinatorEvents } from '../collective/coordinator.js'
import { type ServedWorker, serveCoordinator } from '../collective/coordinator-link.js'
import { EmbeddedCoordinator } from '../collective/embedded.js'
import type { FramePool } from '../collective/frame.js'
import type { Link, LinkHandler } from './link.js'
import type { Emit, Role } from './role.js'
import type { LinkTarget } from './thread-messages.js'

/** A group's embedded coordinator. A worker is present for as long as its link lasts. */
export class CoordinatorRole implements Role {
  readonly timeoutMs = undefined
  readonly coordinator = new EmbeddedCoordinator()
  /** Workers in this same peer. They have no link whose end would tell them that the group has closed. */
  readonly locals = new Set<CoordinatorEvents>()
  readonly #frames: FramePool
  readonly #emit: Emit

  constructor(frames: FramePool, emit: Emit) {
    this.#frames = frames
    this.#emit = emit
  }

  attach(seat: LinkTarget, link: Link): LinkHandler {
    let served: ServedWorker | undefined
    return {
      open: () => {
        served = serveCoordinator(this.coordinator, seat ?? '', this.#frames, (frame) => link.send(frame))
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
