import type { Link, LinkHandler } from './link.js'
import type { LinkTarget, RoleCommand, RoleEvent } from './thread-messages.js'

/** Sends an event to the main thread. `moved` are arrays whose buffers go with it. */
export type Emit = (event: RoleEvent, moved?: Uint8Array[]) => void

/** What a peer does in one group, as the group thread runs it: it is a worker, or the coordinator. */
export interface Role {
  /** How long its links may be silent. Undefined to leave that to the other end. */
  readonly timeoutMs: number | undefined
  /** Gives the handler for a new link. */
  attach(target: LinkTarget, link: Link): LinkHandler
  command(command: RoleCommand): void
  tick(elapsedMs: number): void
}
