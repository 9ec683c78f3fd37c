import { DIGEST_BYTES, type Difference, difference, digestOf } from '../description.js'
import { BEGIN_BYTES, bodyOf, Kind, type ParsedFrame } from '../envelope.js'
import { ENVELOPE_BYTES, type Frame } from '../frame.js'
import { labelOf, type SeatEntry, type SiteEntry, siblingsOf } from '../record/record.js'

export interface VotesOptions {
  members: SiteEntry[]
  rank: number
  shard: number
  /** Describes what the ranks of one site must agree on: the call without its tensors. */
  terms(): string
  compose(kind: number, bodyBytes?: number): Frame
  /** Takes the frame's reference. */
  send(seat: string, frame: Frame): void
}

/**
 * Carries one attempt's votes from each seat to the head of its site, and from each head to the leader. A head counts
 * only seats that have begun the same kind of call as it has.
 */
export class Votes {
  /** Whether this seat's vote has gone out, so that the step may commit. A head votes for its whole site. */
  hasVoted = false
  /** On a head: how the call of another seat of its site differs from its own. */
  difference: Difference | undefined
  readonly siblings: SeatEntry[]
  readonly #options: VotesOptions
  readonly #terms: { description: string; digest: Buffer } | undefined
  readonly #agreeing = new Set<string>()
  readonly #seatVotes = new Set<string>()
  readonly #siteVotes = new Set<number>()
  #isDone = false

  constructor(options: VotesOptions) {
    this.#options = options
    this.siblings = siblingsOf(options.members[options.rank], options.shard)
    if (this.siblings.length === 0) return
    const description = options.terms()
    this.#terms = { description, digest: digestOf(description) }
  }

  /** Whether every seat of every site has voted. Only the leader learns it. */
  get areAllIn(): boolean {
    return this.hasVoted && this.#options.shard === 0 && this.#siteVotes.size === this.#options.members.length
  }

  /** The head sends a `begin` too, so that the others can tell if it is the one that has not called. */
  start(): void {
    if (!this.#terms) return
    for (const { seat } of this.siblings) {
      const begin = this.#options.compose(Kind.begin, BEGIN_BYTES)
      begin.bytes.fill(0, ENVELOPE_BYTES).set(this.#terms.digest, ENVELOPE_BYTES)
      this.#options.send(seat, begin)
    }
  }

  /** This seat's own part of the step is done. */
  cast(): void {
    this.#isDone = true
    this.#passOn()
  }

  /** Takes in the vote of another site. */
  count(rank: number): void {
    this.#siteVotes.add(rank)
  }

  /** Takes in a frame from a seat of this site. */
  receive(seat: string, { kind, frame }: ParsedFrame): void {
    const { members, rank, shard, compose, send } = this.#options
    const index = this.siblings.findIndex((sibling) => sibling.seat === seat)
    if (index < 0 || !this.#terms) return
    const { description, digest } = this.#terms
    if (kind === Kind.vote && this.#agreeing.has(seat)) {
      this.#seatVotes.add(seat)
      this.#passOn()
    } else if (kind === Kind.description && shard === 0) {
      const ours = { peerId: labelOf(members[rank], 0), description }
      const theirs = { peerId: labelOf(members[rank], index + 1), description: bodyOf(frame).toString() }
      this.difference ??= difference(ours, theirs)
    } else if (kind !== Kind.begin) return
    else if (digest.equals(bodyOf(frame).subarray(0, DIGEST_BYTES))) this.#agreeing.add(seat)
    else if (shard > 0) {
      const reply = compose(Kind.description, Buffer.byteLength(description))
      reply.bytes.write(description, ENVELOPE_BYTES)
      send(seat, reply)
    }
  }

  #passOn(): void {
    const { members, rank, shard, compose, send } = this.#options
    if (this.hasVoted || !this.#isDone || (shard === 0 && this.#seatVotes.size < this.siblings.length)) return
    this.hasVoted = true
    if (shard === 0 && rank === 0) this.count(0)
    else send(members[shard === 0 ? 0 : rank].seat, compose(Kind.vote))
  }
}
