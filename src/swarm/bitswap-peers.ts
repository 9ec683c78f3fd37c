import { messageOf } from '../errors.js'
import type { ForeignPeer } from '../session/reach.js'
import type { Roster } from '../session/roster.js'
import type { BitswapPeer, BitswapService, PublicSwarm } from './bitswap-peer.js'
import type { Content } from './content.js'

/** What Bitswap needs of the local peer. */
export interface BitswapAccess {
  readonly roster: Roster
  /** Starts Bitswap at the first call. */
  bitswap(): Promise<BitswapService>
}

/** The Bitswap peers that a public model is fetched from, and its offer to all of them. */
export class BitswapPeers {
  readonly #swarm: PublicSwarm
  readonly #local: BitswapAccess
  /** Each with its id. */
  readonly #peers = new Map<BitswapPeer, string>()
  #servers = 0
  #unserve: (() => void) | undefined
  #isClosed = false

  constructor(swarm: PublicSwarm, local: BitswapAccess) {
    this.#local = local
    this.#swarm = swarm
  }

  get size(): number {
    return this.#peers.size
  }

  get manifestBytes(): number {
    return Math.max(0, ...[...this.#peers.keys()].map(({ manifestBytes }) => manifestBytes))
  }

  /** Resolves when the peer has gone. */
  async join({ connection, remoteId, name }: ForeignPeer): Promise<undefined> {
    const { peerErrors } = this.#swarm
    const bitswap = await this.#local
      .bitswap()
      .catch((error) => peerErrors.note(name, 'UNREACHABLE', `Bitswap did not start: ${messageOf(error)}`))
    if (bitswap === undefined || this.#isClosed) return void connection.abort(new Error('not wanted'))
    const peer = bitswap.fetch(this.#swarm, connection, name)
    this.#local.roster.enrol(remoteId, name.split(' ')[0], peer.gone)
    this.#peers.set(peer, remoteId)
    if (this.#swarm.content !== undefined) peer.start(this.#swarm.content)
    await peer.gone
    this.#peers.delete(peer)
  }

  /** Answers anyone over Bitswap, until every function that it has returned has been called. */
  async serve(content: Content): Promise<() => void> {
    const bitswap = await this.#local.bitswap()
    if (this.#servers++ === 0) this.#unserve = bitswap.serve(content)
    return () => {
      if (--this.#servers === 0) this.#unserve?.()
    }
  }

  start(content: Content): void {
    for (const peer of this.#peers.keys()) peer.start(content)
  }

  tick(now: number, elapsedMs: number): void {
    for (const peer of this.#peers.keys()) peer.tick(now, elapsedMs)
  }

  dismiss(id: string): void {
    for (const [peer, itsId] of this.#peers) if (itsId === id) peer.leave()
  }

  close(): void {
    this.#isClosed = true
    for (const peer of this.#peers.keys()) peer.leave()
  }
}
