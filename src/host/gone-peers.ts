import type { Libp2p, PeerId } from '@libp2p/interface'
import { peerIdFromString } from '@libp2p/peer-id'

/** This is more than a full DHT routing table, which has 1,280 peers. */
const MAX_GONE_PEERS = 2048

/**
 * libp2p's peer store drops an old entry only when that entry is read, and every `get` has a new identity, so a
 * daemon's store would grow for ever. This removes the peers that have had no connection for the longest.
 */
export class GonePeers {
  /** Runs before a peer leaves the store, for a service whose own records would then point at nothing. */
  beforeForgetting: (peer: PeerId) => Promise<void> = async () => {}
  limit = MAX_GONE_PEERS
  readonly #node: Libp2p
  /** The ids are kept as text, because a `PeerId` is a view that keeps alive the whole buffer that it came in. */
  readonly #gone = new Set<string>()
  #isTrimming = false

  constructor(node: Libp2p) {
    this.#node = node
    node.addEventListener('peer:connect', ({ detail }) => this.#gone.delete(detail.toString()))
    node.addEventListener('peer:disconnect', ({ detail }) => this.#heardOf(detail))
    node.addEventListener('peer:update', ({ detail }) => {
      // Forgetting a router changes its tags, and that update must not make it recent again.
      if (!this.#gone.has(detail.peer.id.toString())) this.#heardOf(detail.peer.id)
    })
  }

  #isHere(peer: PeerId): boolean {
    return this.#node.peerId.equals(peer) || this.#node.getConnections(peer).length > 0
  }

  #heardOf(peer: PeerId): void {
    if (this.#isHere(peer)) return
    this.#gone.delete(peer.toString())
    this.#gone.add(peer.toString())
    void this.#trim()
  }

  async #trim(): Promise<void> {
    if (this.#isTrimming) return
    this.#isTrimming = true
    for (const id of this.#gone) {
      if (this.#gone.size <= this.limit) break
      const peer = peerIdFromString(id)
      // These fail only once the node has stopped.
      await this.beforeForgetting(peer).catch(() => {})
      if (!this.#isHere(peer)) await this.#node.peerStore.delete(peer).catch(() => {})
      this.#gone.delete(id)
    }
    this.#isTrimming = false
  }
}
