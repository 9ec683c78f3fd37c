import { DIGEST_BYTES } from '../../dag/cut.js'

/** How a block's hash is known here, from the least sure to the most. */
const UNKNOWN = 0
/** A neighbour, or the journal of an earlier run, has said so. */
const VOUCHED = 1
/** A neighbour has said so, and that the block's file has matched the origin's hash. */
const VOUCHED_CHECKED = 2
/** This member has read the block from the origin. */
const READ = 3
/** The block's file has matched the origin's hash here. */
const CHECKED = 4
/** As a floor: the block is in a finished file, so its hash no longer changes. */
const FINAL = 255

/** What a voucher rests on. Only a member that has read or checked a block itself is blamed for it. */
export const BASIS = { hearsay: 0, read: 1, checked: 2 } as const

/** What has come of some blocks' hashes. */
export interface Verdict {
  /** The blocks whose hash is now the one that was given. */
  accepted: number[]
  /** The blocks whose earlier hash is no longer believed. Whatever was fetched under it must be fetched again. */
  doubted: number[]
}

/**
 * Decides which hash each block of a provisional swarm has. The first that a neighbour vouches for is believed until
 * another contradicts it, or the block's file fails the origin's hash. From then on only a surer word counts, so a block
 * is doubted at most twice before it is read from the origin. It does no I/O.
 */
export class Vouchers {
  readonly #digests: Uint8Array
  readonly #levels: Uint8Array
  /** The least level at which each block's hash is accepted. */
  readonly #floors: Uint8Array
  readonly #doubted: Uint8Array
  /** The neighbours that stand behind each block's present hash. Most blocks share one such list. */
  readonly #backers: (readonly string[] | undefined)[]
  readonly #alone = new Map<string, readonly string[]>()
  /** The hashes that neighbours have stood behind and that were doubted, by block and then by neighbour. */
  readonly #disputed = new Map<number, Map<string, Uint8Array>>()

  /** It writes `digests`, in which those of the `known` blocks are there already. */
  constructor(digests: Uint8Array, known: number[]) {
    const count = digests.length / DIGEST_BYTES
    this.#digests = digests
    this.#levels = new Uint8Array(count)
    this.#floors = new Uint8Array(count)
    this.#doubted = new Uint8Array(count)
    this.#backers = new Array(count).fill(undefined)
    for (const block of known) [this.#levels[block], this.#floors[block]] = [READ, FINAL]
  }

  isKnown(block: number): boolean {
    return this.#levels[block] !== UNKNOWN
  }

  wasDoubted(block: number): boolean {
    return this.#doubted[block] === 1
  }

  /** What this member's own voucher for the block rests on. */
  basisOf(block: number): number {
    const level = this.#levels[block]
    return level === CHECKED ? BASIS.checked : level === READ ? BASIS.read : BASIS.hearsay
  }

  /** The hashes of these blocks, end to end. */
  digestsOf(blocks: ArrayLike<number>): Uint8Array<ArrayBuffer> {
    const digests = new Uint8Array(blocks.length * DIGEST_BYTES)
    for (let index = 0; index < blocks.length; index++)
      digests.set(digestAt(this.#digests, blocks[index]), index * DIGEST_BYTES)
    return digests
  }

  /** A neighbour has these blocks, under these hashes. */
  vouched(peerId: string, basis: number, blocks: number[], digests: Uint8Array): Verdict {
    const level = basis === BASIS.checked ? VOUCHED_CHECKED : VOUCHED
    return this.#take(level, blocks, digests, basis === BASIS.hearsay ? undefined : peerId)
  }

  /** An earlier run has left these blocks in a partial file. */
  resumed(blocks: number[], digests: Uint8Array): Verdict {
    return this.#take(VOUCHED, blocks, digests)
  }

  /** These blocks have been read from the origin. One that is not accepted differs from what the origin gave before. */
  read(blocks: number[], digests: Uint8Array): Verdict {
    return this.#take(READ, blocks, digests)
  }

  /** These blocks lie in a file on this machine that is known to be right. */
  found(blocks: number[], digests: Uint8Array): Verdict {
    return this.#take(CHECKED, blocks, digests)
  }

  /** Their file has failed the origin's hash. Returns the least sure blocks, and none if all were read from the origin. */
  mismatched(blocks: number[]): number[] {
    const open = blocks.filter((block) => this.#floors[block] !== FINAL)
    const least = open.reduce((level, block) => Math.min(level, this.#levels[block] || READ), READ)
    const doubted = least === READ ? [] : open.filter((block) => this.#levels[block] === least)
    for (const block of doubted) this.#doubt(block, least + 1)
    return doubted
  }

  /** The origin's own bytes have failed its hash, so a later fetch starts afresh. Returns the blocks that were known. */
  forget(blocks: number[]): number[] {
    const known = blocks.filter((block) => this.#floors[block] !== FINAL && this.isKnown(block))
    for (const block of known) this.#doubt(block, UNKNOWN)
    for (const block of blocks) this.#disputed.delete(block)
    return known
  }

  /**
   * Their file is whole, and `isChecked` if it has matched the origin's hash. Returns the neighbours that have stood
   * behind a hash that is now known to be wrong.
   */
  finished(blocks: number[], isChecked: boolean): Set<string> {
    const wrong = new Set<string>()
    for (const block of blocks) {
      if (isChecked) this.#levels[block] = CHECKED
      for (const [peerId, digest] of (this.#levels[block] >= READ && this.#disputed.get(block)) || [])
        if (!isSame(digest, digestAt(this.#digests, block))) wrong.add(peerId)
      this.#floors[block] = FINAL
      this.#backers[block] = undefined
      this.#disputed.delete(block)
    }
    return wrong
  }

  /** Whether one of the blocks has only another member's word for it. */
  restsOnOthers(blocks: number[]): boolean {
    return blocks.some((block) => this.#levels[block] < READ)
  }

  #take(level: number, blocks: number[], digests: Uint8Array, backer?: string): Verdict {
    const verdict: Verdict = { accepted: [], doubted: [] }
    for (const [index, block] of blocks.entries()) {
      const [digest, present] = [digestAt(digests, index), this.#levels[block]]
      const isAgreed = present !== UNKNOWN && isSame(digest, digestAt(this.#digests, block))
      const isSettled = this.#floors[block] === FINAL || (present >= READ && level <= present)
      if (present !== UNKNOWN && !isAgreed && !isSettled && level >= present) {
        this.#doubt(block, present + 1)
        verdict.doubted.push(block)
      }
      if (isAgreed || (this.#levels[block] === UNKNOWN && level >= this.#floors[block])) {
        this.#digests.set(digest, block * DIGEST_BYTES)
        this.#levels[block] = Math.max(level, this.#levels[block])
        if (backer !== undefined) this.#back(block, backer)
        verdict.accepted.push(block)
      } else if (backer !== undefined) this.#dispute(block, backer, digest)
    }
    return verdict
  }

  #back(block: number, peerId: string): void {
    const backers = this.#backers[block]
    if (this.#levels[block] >= READ || backers?.includes(peerId)) return
    if (!this.#alone.has(peerId)) this.#alone.set(peerId, [peerId])
    this.#backers[block] = backers === undefined ? this.#alone.get(peerId) : [...backers, peerId]
  }

  #dispute(block: number, peerId: string, digest: Uint8Array): void {
    if (this.#floors[block] === FINAL) return
    const byPeer = this.#disputed.get(block) ?? new Map<string, Uint8Array>()
    if (!byPeer.has(peerId)) byPeer.set(peerId, new Uint8Array(digest))
    this.#disputed.set(block, byPeer)
  }

  /** The hash is cleared, so that a block that is still on its way under it fails. */
  #doubt(block: number, floor: number): void {
    const digest = digestAt(this.#digests, block)
    for (const peerId of this.#backers[block] ?? []) this.#dispute(block, peerId, digest)
    digest.fill(0)
    this.#doubted[block] = 1
    this.#backers[block] = undefined
    this.#levels[block] = UNKNOWN
    this.#floors[block] = floor
  }
}

function digestAt(digests: Uint8Array, index: number): Uint8Array {
  return digests.subarray(index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES)
}

function isSame(a: Uint8Array, b: Uint8Array): boolean {
  return Buffer.compare(a, b) === 0
}
