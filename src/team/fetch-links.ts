// The sessions that carry fetch notices. Daemons use their `Team` sessions. Any other member keeps a catalog session
// with each peer that it names or has found nearby, for as long as either of the two watches a repo.
import { setTimeout as sleep } from 'node:timers/promises'
import type { Contact } from '../host/address.js'
import type { Host } from '../host/host.js'
import type { Session } from '../session/admission.js'
import type { CatalogClient } from './catalog-client.js'
import { ANSWER_MS, type Answer, CatalogRpc, type Question } from './catalog-rpc.js'
import { type FetchBoard, Link, type LinkKind } from './fetch-board.js'

/** A catalog session is closed once it has gone this long without a watch. It also covers one whole question. */
const LEASE_MS = 2 * ANSWER_MS.onBehalf
const RENEW_MS = 4000
/** How long the first look-up of fetches waits for a member that is silent. */
export const FIRST_LOOK_MS = 1000
/** A watch lasts this much longer, because the next step of a fetch soon needs its sessions and notices again. */
const LINGER_MS = 10_000
const TICK_MS = 250
const LAST_REDIAL_MS = 4000
/** How long a peer of another team is left alone. */
const STRANGER_MS = 30_000
const MAX_LINKS = 2048
const NO_ENTRIES: Answer = { listings: [], records: [], incomplete: false }

export interface FetchLinksOptions {
  host: Host
  board: FetchBoard
  client: CatalogClient
  /** The peers to keep catalog sessions with. `isPreferred` says which of many nearby ones to pick first. */
  others(isPreferred: (contact: Contact) => boolean): Contact[]
  answer(question: Question): Promise<Answer>
}

interface LinkState {
  rpc: CatalogRpc
  lease?: NodeJS.Timeout
  /** False for a session that the other side has opened for one question. */
  isLasting: boolean
}

interface Dial {
  /** It is set while the peer is being dialled, and while the session lasts. */
  pending?: Promise<void>
  retryAt: number
  waitMs: number
}

function keyOf({ id, addresses }: Contact): string {
  return id ?? addresses.join(' ')
}

export class FetchLinks {
  readonly #options: FetchLinksOptions
  readonly #links = new Map<Link, LinkState>()
  readonly #dials = new Map<string, Dial>()
  /** How many watches each repo's tag has, with those that linger. */
  readonly #watches = new Map<string, number>()
  #activeCount = 0
  #timer: NodeJS.Timeout | undefined
  #renewedAt = 0

  constructor(options: FetchLinksOptions) {
    this.#options = options
  }

  /** Whether there is some member to hear from. */
  get hasMembers(): boolean {
    return [...this.#links.values()].some(({ isLasting }) => isLasting)
  }

  /** Lets a session with another daemon carry notices. */
  addDaemon(session: Session, rpc: CatalogRpc): void {
    this.#attach(new Link(session, 'team'), { rpc, isLasting: true })
  }

  /** Serves a catalog session that another member has opened. */
  accept(session: Session): void {
    this.#serve(session, 'accepted')
  }

  /** Undefined if no answer comes. */
  async ask(link: Link, question: Question): Promise<Answer | undefined> {
    return this.#links.get(link)?.rpc.ask(question)
  }

  /** Follows a repo's notices until `close`. Once `ready`, the board has those of every member that answers. */
  watch(repoTag: string): { ready: Promise<unknown>; close(): void } {
    this.#count(repoTag, 1)
    this.#activeCount++
    this.#timer ??= setInterval(() => this.#tick(), TICK_MS).unref()
    this.#renewedAt = performance.now()
    const looks = [...[...this.#links].map(([link, state]) => this.#sendWatch(link, state)), ...this.#dialOthers()]
    const done = new AbortController()
    const late = sleep(FIRST_LOOK_MS, undefined, { signal: done.signal })
    const ready = Promise.race([Promise.all(looks), late]).finally(() => done.abort())
    let isOpen = true
    const close = (): void => {
      if (!isOpen) return
      isOpen = false
      this.#activeCount--
      setTimeout(() => this.#count(repoTag, -1), LINGER_MS).unref()
    }
    return { ready, close }
  }

  /** Returns a call that takes the link off the board, which is also made once its stream has gone. */
  #attach(link: Link, state: LinkState): () => void {
    const { board } = this.#options
    const detach = (): void => {
      clearTimeout(state.lease)
      this.#links.delete(link)
      board.detach(link)
    }
    this.#links.set(link, state)
    board.attach(link)
    void link.session.stream.gone.then(detach)
    return detach
  }

  #serve(session: Session, kind: Exclude<LinkKind, 'team'>): [Link, LinkState] {
    const { stream } = session
    const link = new Link(session, kind)
    const answer = async (question: Question): Promise<Answer> =>
      question.watch ? this.#onWatch(link, state, question.watch.repoTags) : this.#options.answer(question)
    const lease = setTimeout(() => stream.close('its lease has run out'), LEASE_MS).unref()
    const state: LinkState = { rpc: new CatalogRpc(stream, answer), lease, isLasting: kind === 'dialled' }
    stream.listen(this.#attach(link, state))
    return [link, state]
  }

  #count(repoTag: string, change: number): void {
    const count = (this.#watches.get(repoTag) ?? 0) + change
    if (count > 0) this.#watches.set(repoTag, count)
    else this.#watches.delete(repoTag)
  }

  #tick(): void {
    const isOver = this.#watches.size === 0 || this.#options.host.stopped.aborted
    if (isOver || performance.now() - this.#renewedAt >= RENEW_MS) {
      this.#renewedAt = performance.now()
      for (const [link, state] of this.#links) if (link.kind !== 'team') void this.#sendWatch(link, state)
    }
    if (isOver) {
      clearInterval(this.#timer)
      this.#timer = undefined
      for (const [key, { pending }] of this.#dials) if (pending === undefined) this.#dials.delete(key)
    } else if (this.#activeCount > 0) this.#dialOthers()
  }

  /** The other side sends its notices before its answer, so they are on the board when this resolves. */
  async #sendWatch({ kind }: Link, { rpc, lease, isLasting }: LinkState): Promise<void> {
    if (!isLasting) return
    const repoTags = kind === 'team' ? [] : [...this.#watches.keys()]
    if (await rpc.ask({ repo: '', revision: '', onBehalf: false, watch: { repoTags } })) lease?.refresh()
  }

  #onWatch(link: Link, state: LinkState, repoTags: string[]): Answer {
    const { host, board } = this.#options
    if (!state.isLasting && this.#links.size > MAX_LINKS) {
      host.tellOfLimit(MAX_LINKS, 'sessions with members that fetch from an origin', 'further ones are closed')
      link.session.stream.close('full')
      return NO_ENTRIES
    }
    state.lease?.refresh()
    board.setWatched(link, repoTags)
    const isFirst = !state.isLasting
    state.isLasting = true
    if (isFirst && this.#watches.size > 0) void this.#sendWatch(link, state)
    return NO_ENTRIES
  }

  /** Each promise resolves when that peer has sent its notices, or cannot be reached. */
  #dialOthers(): Promise<void>[] {
    const isInUse = (contact: Contact): boolean => this.#dials.get(keyOf(contact))?.pending !== undefined
    return this.#options.others(isInUse).flatMap((contact) => {
      const dial = this.#dials.get(keyOf(contact)) ?? { retryAt: 0, waitMs: TICK_MS }
      this.#dials.set(keyOf(contact), dial)
      if (dial.pending === undefined && performance.now() >= dial.retryAt) dial.pending = this.#dial(contact, dial)
      return dial.pending ?? []
    })
  }

  async #dial(contact: Contact, dial: Dial): Promise<void> {
    const { host, client } = this.#options
    const retryAfter = (ms: number): void => {
      Object.assign(dial, { pending: undefined, retryAt: performance.now() + ms })
      dial.waitMs = Math.min(2 * dial.waitMs, LAST_REDIAL_MS)
    }
    const session = await client.dial(contact, host.stopped)
    if (typeof session === 'string') return retryAfter(session === 'stranger' ? STRANGER_MS : dial.waitMs)
    void session.stream.gone.then(() => retryAfter(dial.waitMs))
    await this.#sendWatch(...this.#serve(session, 'dialled'))
  }
}
