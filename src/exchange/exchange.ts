import { type ErrorCode, messageOf } from '../errors.js'
import { Departures } from './departures.js'
import { Gossip } from './gossip.js'
import type { InventoryChange } from './inventory.js'
import type { Message, MessageBodies, MessageKind, PeerAddresses, Runs } from './messages.js'
import { type BlockNews, type ModelBlocks, Neighbour } from './neighbour.js'
import { dialsWanted, makeRoom } from './neighbours.js'
import type { Source } from './source.js'

export interface ExchangeOptions<Contact> {
  timeoutMs: number
  random(): number
  /** Peers that have the model and are worth telling of, although there is no session with them now. */
  otherContacts(): Contact[]
}

/** What the driver must do about one neighbour. */
export type NeighbourAction<Contact> = { neighbour: Neighbour } & (
  | { type: 'send'; message: Message }
  /** Send it these peers' addresses. */
  | { type: 'introduce'; contacts: Contact[] }
  | { type: 'sendManifest' }
  /** It has wanted blocks. Call `takeUploads` whenever a lane has room. */
  | { type: 'upload' }
  /** It says that a file has changed, which may explain a later failure. */
  | { type: 'sourceChanged'; reason: string }
  /** End the session to make room for another, and send `contactsFor` it first. */
  | { type: 'evict' }
  /** End the session because of something that the neighbour did. */
  | { type: 'drop'; code: ErrorCode; problem: string }
)

export type ExchangeAction<Contact> =
  | NeighbourAction<Contact>
  /** A neighbour has shown that it has the manifest. */
  | { type: 'met' }
  /** The scheduler has heard news, so poll it. */
  | { type: 'schedule' }
  /** After `askToLeave`: no neighbour needs this peer any more. */
  | { type: 'released' }

type Handlers = { [Kind in MessageKind]: (from: Neighbour, body: MessageBodies[Kind], now: number) => void }

/**
 * One peer's exchange of one model with all its neighbours. Messages, events and the time go in, and actions come out
 * of `nextAction`. It does no I/O and reads no clock: src/swarm drives it with sockets, and the simulator with a model
 * of a network. The driver also polls the scheduler, and passes its wants to `Neighbour.request`.
 */
export class Exchange<Contact extends PeerAddresses> {
  readonly #options: ExchangeOptions<Contact>
  readonly #neighbours = new Set<Neighbour>()
  readonly #gossip: Gossip<Contact>
  readonly #departures = new Departures(this.#neighbours, () => this.#actions.push({ type: 'released' }))
  readonly #actions: ExchangeAction<Contact>[] = []
  #blocks: ModelBlocks | undefined
  #manifestRequest: { from: Neighbour; silentMs: number } | undefined

  readonly #handlers: Handlers = {
    have: (from, body) => {
      this.#readNews(from, 'have', body)
      if (!from.hasManifest) this.#actions.push({ type: 'met' })
      from.hasManifest = true
    },
    lost: (from, body) => this.#readNews(from, 'lost', body),
    spread: (from, body) => this.#readNews(from, 'spread', body),
    want: (from, body, now) => {
      const blocks = from.readWant(body, now)
      if (this.#blocks?.inventory.isComplete) this.#gossip.asked(from, blocks, this.#blocks.lengths.length)
      this.#actions.push({ type: 'upload', neighbour: from })
    },
    cancel: (from, body) => from.readCancel(body),
    manifestRequest: (from) => {
      if (from.source === undefined || from.wasSentManifest) return
      from.wasSentManifest = true
      this.#actions.push({ type: 'sendManifest', neighbour: from })
    },
    morePeers: (from) => this.#introduce(from, this.contactsFor(from.peerId)),
    leaving: (from) => {
      this.#departures.askedBy(from)
      if (this.#blocks !== undefined) this.#departures.review(this.#blocks)
    },
    release: (from) => this.#departures.releasedBy(from),
  }

  constructor(options: ExchangeOptions<Contact>, now: number) {
    this.#options = options
    const introduce = (to: Neighbour, contacts: Contact[]): void => this.#introduce(to, contacts)
    this.#gossip = new Gossip(this.#neighbours, { ...options, introduce }, now)
  }

  /** Call it after every other call, on this object or on a neighbour, until it returns undefined. */
  nextAction(): ExchangeAction<Contact> | undefined {
    return this.#actions.shift()
  }

  /** Takes in a new session, or returns undefined if there is no room. `isNeedy`: either end lacks a source. */
  add(peerId: string, isNeedy: boolean, now: number): Neighbour | undefined {
    const { admit, evict } = makeRoom([...this.#neighbours], (other) => other.standing(now), isNeedy)
    if (!admit) return undefined
    if (evict !== undefined) {
      this.#actions.push({ type: 'evict', neighbour: evict })
      this.remove(evict)
    }
    const neighbour: Neighbour = new Neighbour(peerId, now, (message) =>
      this.#actions.push({ type: 'send', neighbour, message }),
    )
    this.#neighbours.add(neighbour)
    return neighbour
  }

  /** The session has ended. The driver removes its source from the scheduler. */
  remove(neighbour: Neighbour): void {
    this.#neighbours.delete(neighbour)
    this.#gossip.remove(neighbour)
    this.#departures.remove(neighbour)
    if (this.#manifestRequest?.from === neighbour) this.#manifestRequest = undefined
  }

  /** The manifest is known. Call `startNeighbour` for each neighbour, now and when one is added. */
  start(blocks: ModelBlocks): void {
    this.#blocks = blocks
    this.#manifestRequest = undefined
  }

  /** `source` is the neighbour's place in the scheduler. */
  startNeighbour(neighbour: Neighbour, source: Source<unknown>): void {
    try {
      for (const [kind, body] of neighbour.start(this.#blocks as ModelBlocks, source))
        this.#readNews(neighbour, kind, body)
    } catch (error) {
      this.#actions.push({ type: 'drop', neighbour, code: 'PROTOCOL_ERROR', problem: messageOf(error) })
    }
  }

  /** Throws if the message breaks the protocol or a limit. */
  receive<Kind extends MessageKind>(from: Neighbour, kind: Kind, body: MessageBodies[Kind], now: number): void {
    this.#handlers[kind](from, body, now)
  }

  /** The neighbour has said where it can be dialled. */
  located(neighbour: Neighbour, contact: Contact): void {
    this.#gossip.located(neighbour, contact)
  }

  /** A random few of the peers that the given one could dial. */
  contactsFor(peerId: string): Contact[] {
    return this.#gossip.contactsFor(peerId)
  }

  inventoryChanged({ gained, lost, whyLost }: InventoryChange, now: number): void {
    for (const neighbour of this.#neighbours) {
      if (lost.length > 0) neighbour.retract(lost, whyLost)
      neighbour.announcer?.gained(gained, now)
    }
  }

  /** Asks a neighbour for the manifest, and returns it, unless one has been asked already or none has it. */
  seekManifest(): Neighbour | undefined {
    const from = [...this.#neighbours].find(({ hasManifest }) => hasManifest)
    if (from === undefined || this.#manifestRequest !== undefined) return undefined
    this.#manifestRequest = { from, silentMs: 0 }
    from.send({ manifestRequest: true })
    return from
  }

  /** More of the manifest has come. */
  manifestProgressed(isWhole: boolean): void {
    if (isWhole) this.#manifestRequest = undefined
    else if (this.#manifestRequest !== undefined) this.#manifestRequest.silentMs = 0
  }

  /** Call it at each tick while this peer wants blocks. It returns how many more peers to dial, and asks for names. */
  seekPeers(dialingCount: number, isNeedy: boolean, now: number): number {
    const count = dialsWanted(this.#neighbours.size + dialingCount, isNeedy)
    if (count > 0) this.#gossip.seek(now)
    return count
  }

  askToLeave(): void {
    this.#departures.askToLeave()
  }

  /**
   * For when no further source can be found: fails the demands for blocks that every neighbour has withdrawn. A changed
   * file does not change back, and one that is long missing seldom returns in time, so the timeout is not waited for.
   */
  giveUpOnWithdrawn(): void {
    const neighbours = [...this.#neighbours]
    if (neighbours.length === 0 || neighbours.some(({ withdrawn }) => withdrawn.size === 0)) return
    this.#blocks?.scheduler.giveUpOnLost((block) => neighbours.every(({ withdrawn }) => withdrawn.has(block)))
  }

  /** Call it about ten times a second while blocks move. `elapsedMs` leaves out time in which this process stood still. */
  tick(now: number, elapsedMs: number): void {
    for (const neighbour of this.#neighbours) neighbour.announcer?.tick(now)
    if (this.#blocks !== undefined) this.#departures.review(this.#blocks)
    const request = this.#manifestRequest
    if (request === undefined) return
    request.silentMs += elapsedMs
    if (request.silentMs <= this.#options.timeoutMs / 2) return
    this.#actions.push({
      type: 'drop',
      neighbour: request.from,
      code: 'TIMEOUT',
      problem: 'it did not send the manifest',
    })
  }

  #readNews(from: Neighbour, kind: BlockNews, body: Runs & { reason?: string }): void {
    from.readNews(kind, body)
    if (from.source === undefined) return
    if (body.reason) this.#actions.push({ type: 'sourceChanged', neighbour: from, reason: body.reason })
    if (kind === 'lost' || (kind === 'have' && from.source.wantedCount > 0)) this.#actions.push({ type: 'schedule' })
  }

  #introduce(neighbour: Neighbour, contacts: Contact[]): void {
    if (contacts.length > 0) this.#actions.push({ type: 'introduce', neighbour, contacts })
  }
}
