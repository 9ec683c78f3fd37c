import { DIGEST_BYTES } from '../../dag/cut.js'
import { TensorSwapError } from '../../errors.js'
import type { Inventory } from '../../exchange/inventory.js'
import type { Neighbour } from '../../exchange/neighbour.js'
import type { ClaimsBody } from '../../exchange/origin/claim.js'
import { BASIS, type Vouchers } from '../../exchange/origin/vouchers.js'
import { decodeRuns, encodeRuns, flagged } from '../../exchange/runs.js'
import type { MessageStream } from '../../session/message-stream.js'
import { ExchangeMessage, OriginMessage, type Vouch } from '../wire.js'

/** With their hashes, this many blocks are far below the limit on a message. */
const BLOCKS_PER_VOUCH = 8192

/** What a neighbour has vouched for. Throws if it is malformed. */
export function readVouch({ runs, digests, basis }: Vouch, blockCount: number): number[] {
  const blocks = decodeRuns(runs, blockCount, BLOCKS_PER_VOUCH)
  if (digests.length === blocks.length * DIGEST_BYTES && basis <= BASIS.checked) return blocks
  throw new TensorSwapError('PROTOCOL_ERROR', 'a voucher is malformed')
}

/**
 * What a provisional swarm sends to its neighbours. Each `have` becomes a voucher, which has the blocks' hashes too. Only
 * one empty `have` is sent, and nothing else until the neighbour's has come, since block numbers mean nothing to a
 * neighbour that lacks the manifest.
 */
export class VoucherLinks {
  readonly #vouchers: Vouchers
  readonly #inventory: Inventory
  readonly #links = new Map<Neighbour, { stream: MessageStream; name: string; isReady: boolean }>()

  constructor(vouchers: Vouchers, inventory: Inventory) {
    this.#vouchers = vouchers
    this.#inventory = inventory
  }

  get neighbours(): Neighbour[] {
    return [...this.#links.keys()]
  }

  /** How many neighbours have yet to show that they have the manifest. */
  get pendingCount(): number {
    return [...this.#links.values()].filter(({ isReady }) => !isReady).length
  }

  nameOf(peerId: string): string | undefined {
    return [...this.#links].find(([neighbour]) => neighbour.peerId === peerId)?.[1].name
  }

  add(neighbour: Neighbour, stream: MessageStream, name: string): void {
    this.#links.set(neighbour, { stream, name, isReady: false })
    stream.send(ExchangeMessage, { have: { runs: new Uint8Array() } })
  }

  remove(neighbour: Neighbour): void {
    this.#links.delete(neighbour)
  }

  /** Vouches for all that is here, and returns true, the first time that both ends have the manifest. */
  open(neighbour: Neighbour): boolean {
    const link = this.#links.get(neighbour)
    if (link === undefined || link.isReady || !neighbour.hasManifest) return false
    link.isReady = true
    this.vouch(neighbour, flagged(this.#inventory.has))
    return true
  }

  vouch(neighbour: Neighbour, all: number[]): void {
    const link = this.#links.get(neighbour)
    if (!link?.isReady) return
    const offered = all.filter((block) => this.#inventory.has[block] && this.#vouchers.isKnown(block))
    for (const basis of Object.values(BASIS)) {
      const ofBasis = offered.filter((block) => this.#vouchers.basisOf(block) === basis)
      for (let at = 0; at < ofBasis.length; at += BLOCKS_PER_VOUCH) {
        const blocks = ofBasis.slice(at, at + BLOCKS_PER_VOUCH)
        const vouch = { runs: encodeRuns(blocks), digests: this.#vouchers.digestsOf(blocks), basis }
        link.stream.send(OriginMessage, { vouch })
      }
    }
  }

  sendClaims(neighbour: Neighbour, claims: ClaimsBody): void {
    this.#links.get(neighbour)?.stream.send(OriginMessage, { claims })
  }
}
