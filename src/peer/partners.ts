import { messageOf } from '../errors.js'
import type { Content } from './content.js'
import type { Partner, Patron } from './partner.js'
import type { Stranger } from './reach.js'

/** A public model's dealings over Bitswap. */
export class Partners {
  readonly #swarm: Patron
  readonly #partners = new Map<Partner, string>()
  #servers = 0
  #unserve: (() => void) | undefined
  #isClosed = false

  constructor(swarm: Patron) {
    this.#swarm = swarm
  }

  get size(): number {
    return this.#partners.size
  }

  get manifestBytes(): number {
    return Math.max(0, ...[...this.#partners.keys()].map(({ manifestBytes }) => manifestBytes))
  }

  /** Resolves when the partner has gone. */
  async join({ connection, remoteId, name }: Stranger): Promise<undefined> {
    const { context, troubles } = this.#swarm
    const bitswap = await context
      .bitswap()
      .catch((error) => troubles.note(name, 'UNREACHABLE', `Bitswap did not start: ${messageOf(error)}`))
    if (bitswap === undefined || this.#isClosed) return void connection.abort(new Error('not wanted'))
    const partner = bitswap.fetch(this.#swarm, connection, name)
    context.roster.enrol(remoteId, name.split(' ')[0], partner.gone)
    this.#partners.set(partner, remoteId)
    if (this.#swarm.content !== undefined) partner.start(this.#swarm.content)
    await partner.gone
    this.#partners.delete(partner)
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
    for (const partner of this.#partners.keys()) partner.start(content)
  }

  tick(now: number, elapsedMs: number): void {
    for (const partner of this.#partners.keys()) partner.tick(now, elapsedMs)
  }

  dismiss(id: string): void {
    for (const [partner, itsId] of this.#partners) if (itsId === id) partner.leave()
  }

  close(): void {
    this.#isClosed = true
    for (const partner of this.#partners.keys()) partner.leave()
  }
}
