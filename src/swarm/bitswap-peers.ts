import { messageOf } from '../errors.js'
import type { ForeignPeer } from '../session/reach.js'
import type { BitswapPeer, PublicSwarm } from './bitswap-peer.js'
import type { Content } from './content.js'

/** A public model's dealings over Bitswap. */
export class BitswapPeers {
  readonly #swarm: PublicSwarm
  readonly #bitswapPeers = new Map<BitswapPeer, string>()
  #servers = 0
  #unserve: (() => void) | undefined
  #isClosed = false

  constructor(swarm: PublicSwarm) {
    this.#swarm = swarm
  }

  get size(): number {
    return this.#bitswapPeers.size
  }

  get manifestBytes(): number {
    return Math.max(0, ...[...this.#bitswapPeers.keys()].map(({ manifestBytes }) => manifestBytes))
  }

  /** Resolves when the partner has gone. */
  async join({ connection, remoteId, name }: ForeignPeer): Promise<undefined> {
    const { context, peerErrors } = this.#swarm
    const bitswap = await context
      .bitswap()
      .catch((error) => peerErrors.note(name, 'UNREACHABLE', `Bitswap did not start: ${messageOf(error)}`))
    if (bitswap === undefined || this.#isClosed) return void connection.abort(new Error('not wanted'))
    const partner = bitswap.fetch(this.#swarm, connection, name)
    context.roster.enrol(remoteId, name.split(' ')[0], partner.gone)
    this.#bitswapPeers.set(partner, remoteId)
    if (this.#swarm.content !== undefined) partner.start(this.#swarm.content)
    await partner.gone
    this.#bitswapPeers.delete(partner)
  }

  /** Answers anyone over Bitswap, until every function that it has returned has been called. */
  async serve(content: Content): Promise<() => void> {
    const bitswap = await this.#swarm.context.bitswap()
    if (this.#servers++ === 0) this.#unserve = bitswap.serve(content)
    return () => {
      if (--this.#servers === 0) this.#unserve?.()
    }
  }

  start(content: Content): void {
    for (const partner of this.#bitswapPeers.keys()) partner.start(content)
  }

  tick(now: number, elapsedMs: number): void {
    for (const partner of this.#bitswapPeers.keys()) partner.tick(now, elapsedMs)
  }

  dismiss(id: string): void {
    for (const [partner, itsId] of this.#bitswapPeers) if (itsId === id) partner.leave()
  }

  close(): void {
    this.#isClosed = true
    for (const partner of this.#bitswapPeers.keys()) partner.leave()
  }
}
