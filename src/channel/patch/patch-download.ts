import type { Session } from '../../session/admission.js'
import { type ChannelStanding, PatchMessage } from '../wire.js'
import type { Patch } from './patch.js'
import type { Heading } from './pieces.js'

/** How many pieces may be on their way, or waiting for the spool. */
export const WINDOW_PIECES = 16
/** How far a follower may fall behind the pieces on offer before it tries another source, and for how long it does. */
export const TURN_MS = 2000
/** A follower stays the source unless the publisher is this many times as fast. */
const PUBLISHER_HANDICAP = 2

/** What another peer has said that it has of a patch. */
export interface Offer {
  heading: Heading
  count: number
  /** The number of the version that it leads to, or 0 if that is not known yet. */
  result: number
}

/** A peer that patches are exchanged with. */
export interface PatchNeighbour {
  readonly session: Session
  readonly standing: () => ChannelStanding | undefined
  /** By the patch's id. */
  readonly offers: Map<number, Offer>
}

/**
 * Chooses whom to ask for one patch's pieces. Followers form a binary tree in the order of their ids, so only the
 * lowest asks the publisher, and no two wait for each other. One that falls a turn behind tries its other sources for a
 * turn each, and keeps the fastest.
 */
export class PatchDownload {
  readonly #patch: Patch
  readonly #neighbours: () => PatchNeighbour[]
  /** How many pieces each source brought in its last turn. */
  readonly #rates = new Map<PatchNeighbour, number>()
  #source: PatchNeighbour | undefined
  #asked = 0
  /** The turn ends well once `target` pieces are here. */
  #turn = { startedAt: 0, count: 0, target: 0 }

  constructor(patch: Patch, neighbours: () => PatchNeighbour[]) {
    this.#patch = patch
    this.#neighbours = neighbours
    this.#source = this.#parent()
  }

  /** Call it whenever an offer or the patch has changed, and on every tick. */
  step(now: number): void {
    const { count, pieces, heading, isOver } = this.#patch
    if (isOver) return
    const neighbours = this.#neighbours()
    const ahead = neighbours.filter((each) => this.#countAt(each) > count)
    const isLate = count < this.#turn.target && now - this.#turn.startedAt >= TURN_MS
    if (isLate && this.#source !== undefined) this.#rates.set(this.#source, count - this.#turn.count)
    if (isLate || this.#source === undefined || !neighbours.includes(this.#source)) this.#chooseAmong(ahead)
    if (isLate || count >= this.#turn.target)
      this.#turn = { startedAt: now, count, target: Math.max(0, ...ahead.map((each) => this.#countAt(each))) }
    if (this.#source === undefined) return
    const end = Math.min(this.#countAt(this.#source), pieces.length + WINDOW_PIECES)
    for (this.#asked = Math.max(this.#asked, count); this.#asked < end; this.#asked++)
      this.#source.session.stream.send(PatchMessage, { wantPiece: { id: heading.id, index: this.#asked } })
  }

  #countAt({ offers }: PatchNeighbour): number {
    return offers.get(this.#patch.heading.id)?.count ?? 0
  }

  #parent(): PatchNeighbour | undefined {
    const { id, base } = this.#patch.heading
    const willHave = ({ session, offers, standing }: PatchNeighbour): boolean => {
      const { publishing, pinned, holds = [], needs = [] } = standing() ?? {}
      const isTaking = offers.has(id) || (!pinned && Math.max(...holds, ...needs) === base.number)
      return isTaking && !publishing && session.remoteId < session.localId
    }
    const lower = this.#neighbours().filter(willHave)
    lower.sort((a, b) => (a.session.remoteId < b.session.remoteId ? -1 : 1))
    return lower[(lower.length - 1) >> 1]
  }

  /** A source that has not been tried comes first, and a follower before the publisher. */
  #chooseAmong(ahead: PatchNeighbour[]): void {
    const scoreOf = (each: PatchNeighbour): number =>
      (this.#rates.get(each) ?? Number.MAX_SAFE_INTEGER) / (each.standing()?.publishing ? PUBLISHER_HANDICAP : 1)
    const current = this.#neighbours().filter((each) => each === this.#source && this.#rates.get(each))
    const [best] = [...current, ...ahead].sort((a, b) => scoreOf(b) - scoreOf(a))
    if (best !== this.#source) this.#asked = 0
    this.#source = best
  }
}
