import { EventEmitter } from 'node:events'
import type { PrivateKey } from '@libp2p/interface'
import { CID } from 'multiformats/cid'
import { messageOf, throwIfAborted } from '../errors.js'
import { type Contact, nameOf } from '../host/address.js'
import type { Context } from '../peer/context.js'
import type { Admitter, Session } from '../session/admission.js'
import { MAX_MESSAGE_BYTES } from '../session/message-stream.js'
import { PeerErrors } from '../session/peer-errors.js'
import { usable } from '../session/peer-lists.js'
import { DeadEnd, isSelfDial, reach } from '../session/reach.js'
import { sample } from '../session/sample.js'
import { deriveKey } from '../session/secrets.js'
import { contactToWire, encodeTicket, parseTicket } from '../session/ticket.js'
import type { SignedEntry } from '../session/wire.js'
import {
  answersTo,
  type CatalogEntry,
  type LookUp,
  offerKey,
  ofRevision,
  openEntry,
  signEntry,
} from './catalog-entry.js'
import { ANSWER_MS, type Answer, CatalogLine, type Question } from './catalog-line.js'
import { rootTag, sendNews } from './catalog-news.js'
import { newestFirst } from './resolution.js'
import type { Team } from './team.js'

const ABOUT = Buffer.from('catalog')
const MAX_LISTINGS = 64
const MAX_ANSWER_BYTES = 0.75 * MAX_MESSAGE_BYTES
const MAX_HOLDERS = 8
const MAX_REMEMBERED = 256
const MAX_NEARBY_ASKED = 8
/** How many of the members that have a root's entries are asked for them. */
const MAX_ASKED_OF_ROOT = 3
const VISIT_MS = 2 * ANSWER_MS.onBehalf

export interface Listed {
  entry: CatalogEntry
  signed: SignedEntry
  holders: Contact[]
}

interface Gathered {
  found: Listed[]
  isAway: boolean
}

const AWAY: Gathered = { found: [], isAway: true }

/** Its fields are views, which would keep the whole of an answer, or of a buffer of Node's pool. */
function copyOf({ body, signer, signature }: SignedEntry): SignedEntry {
  return { body: new Uint8Array(body), signer: new Uint8Array(signer), signature: new Uint8Array(signature) }
}

function keyOf(entry: CatalogEntry): string {
  const { repo, commit, resolvedAt, order, refs } = entry
  return [repo, commit, resolvedAt, order, ...refs, offerKey(entry)].join(' ')
}

function isAbout(entry: CatalogEntry, question: Question): boolean {
  if (question.rootTag !== undefined) return rootTag(entry.root) === question.rootTag
  return entry.repo.toLowerCase() === question.repo.toLowerCase()
}

/** Lists each entry once, with some of all the holders that the parts name for it. */
function merge(parts: Gathered[]): Listed[] {
  const merged = new Map<string, Listed>()
  for (const listed of parts.flatMap(({ found }) => found)) {
    const holders = [...(merged.get(keyOf(listed.entry))?.holders ?? []), ...listed.holders]
    merged.set(keyOf(listed.entry), { ...listed, holders: sample(holders, MAX_HOLDERS) })
  }
  return [...merged.values()]
}

/** This peer's entries, and its way to the team's. Daemons ask over their sessions; any other member calls at this door. */
export class TeamCatalog implements Admitter {
  readonly keys: Uint8Array[]
  /** `news` gives the tags of roots for which a member, or this peer, has listed entries. */
  readonly events = new EventEmitter<{ news: [rootTags: string[]] }>()
  /** Rises whenever this peer lists or withdraws an entry, or a member announces one. */
  version = 0
  /** Set while a daemon has yet to read what it holds. */
  isLoading = false
  readonly #context: Context
  readonly #teamKey: Uint8Array | undefined
  readonly #teamTag: Uint8Array
  readonly #own = new Set<Listed>()
  /** What was lately heard from others, oldest first. */
  readonly #heard = new Map<string, Listed>()
  #team: Team | undefined

  constructor(context: Context, teamKey: Uint8Array | undefined) {
    this.#context = context
    this.#teamKey = teamKey
    this.#teamTag = teamKey ? deriveKey(teamKey, 'team', ABOUT) : new Uint8Array()
    this.keys = teamKey ? [deriveKey(this.#teamTag, 'proof', ABOUT)] : []
  }

  get team(): Team | undefined {
    return this.#team
  }

  set team(team: Team) {
    this.#team = team
    team.events.on('joined', ({ stream }) =>
      sendNews(
        stream,
        [...this.#own].map(({ entry }) => rootTag(entry.root)),
      ),
    )
    team.events.on('news', (tags) => this.#onNews(tags))
  }

  featuresFor(): string[] {
    return []
  }

  async join({ stream }: Session): Promise<undefined> {
    const line = new CatalogLine(stream, (question) => this.answer(question))
    const timer = setTimeout(() => stream.close('its question has had its time'), VISIT_MS).unref()
    stream.listen({ message: (message) => line.receive(message), closed: () => clearTimeout(timer) })
    await stream.gone
  }

  sign(entry: CatalogEntry): Promise<SignedEntry> {
    return signEntry(entry, this.#context.host.components.privateKey as PrivateKey, this.#teamTag)
  }

  /** Names this peer as a holder, until the result is called. Undefined if the entry is not this team's. */
  async list(signed: SignedEntry): Promise<(() => void) | undefined> {
    const entry = await openEntry(signed, this.#teamTag)
    if (entry === undefined) return undefined
    const listed = { entry, signed, holders: [this.#context.host.contact] }
    this.#own.add(listed)
    const tags = [rootTag(entry.root)]
    for (const { session } of this.team?.members ?? []) sendNews(session.stream, tags)
    this.#onNews(tags)
    return () => {
      this.#own.delete(listed)
      this.#heard.delete(keyOf(entry))
      this.version++
    }
  }

  /** The entry as its maker signed it, if it is held here or was lately looked up. */
  signedOf(entry: CatalogEntry): SignedEntry | undefined {
    const key = keyOf(entry)
    return (this.#heard.get(key) ?? [...this.#own].find((own) => keyOf(own.entry) === key))?.signed
  }

  /** What opens a root of the catalog: the team's ticket, with the holders that are known. */
  ticketFor(text: string): string {
    if (this.#teamKey === undefined) return text
    const root = CID.parse(text)
    const holders = [...this.#heard.values()].flatMap(({ entry, holders }) => (entry.root === text ? holders : []))
    const peers = holders.filter(({ id }) => id !== this.#context.host.id).slice(-MAX_HOLDERS)
    return encodeTicket({ root, secret: deriveKey(this.#teamKey, 'team', root.bytes), peers })
  }

  async lookUp(repo: string, revision: string, signal?: AbortSignal): Promise<LookUp> {
    const question = { repo, revision, onBehalf: true }
    const { found, isAway } = await this.#gather(question, signal)
    throwIfAborted(signal)
    const all = found.map(({ entry }) => entry)
    const entries = ofRevision(all, revision)
    const isRepoKnown = found.length > 0
    if (isAway && entries.length > 0) {
      // A branch does not go back to an older commit merely because the holder of the newer one is away.
      const [newest] = ofRevision([...entries, ...this.#heardFromAbsent(question)], revision)
      if (newest.commit !== entries[0].commit) return { entries: [], isRepoKnown, isTeamAway: true, ofAbsent: newest }
    }
    this.#remember(found.filter(({ entry }) => entries.includes(entry)))
    const own = new Set(this.#ownOf(question).found.map(({ entry }) => offerKey(entry)))
    entries.sort((a, b) => Number(own.has(offerKey(b))) - Number(own.has(offerKey(a))))
    return { entries, isRepoKnown, isTeamAway: isAway }
  }

  /** The entries that name a root, newest first. Where there are none, the peers of the team's `ticket` are asked. */
  async entriesOf(root: string, ticket?: string): Promise<CatalogEntry[]> {
    const tag = rootTag(root)
    const question = { repo: '', revision: '', rootTag: tag, onBehalf: false }
    const knowing = sample(this.team?.members.filter(({ announced }) => announced.has(tag)) ?? [], MAX_ASKED_OF_ROOT)
    const asking = knowing.map(({ line, session }) => this.#ask(line, session, question))
    let found = merge([this.#ownOf(question), ...(await Promise.all(asking))])
    if (found.length === 0 && ticket !== undefined) {
      const peers = this.#teamPeersOf(ticket).slice(0, MAX_ASKED_OF_ROOT)
      found = merge(await Promise.all(peers.map((contact) => this.#visit(contact, question, undefined))))
    }
    this.#remember(found)
    return found.map(({ entry }) => entry).sort(newestFirst)
  }

  /** The repo's entries, as many as fit, with the revision's first. A question is passed on once at most. */
  async answer(question: Question): Promise<Answer> {
    const { found, isAway } = question.onBehalf
      ? await this.#gather({ ...question, onBehalf: false })
      : this.#ownOf(question)
    const rank = ({ entry }: Listed): number => Number(answersTo(entry, question.revision))
    found.sort((a, b) => rank(b) - rank(a) || newestFirst(a.entry, b.entry))
    let bytes = 0
    const fitting = found.slice(0, MAX_LISTINGS).filter(({ signed }) => {
      bytes += signed.body.length
      if (signed.body.length > MAX_ANSWER_BYTES)
        this.#context.host.tellOfLimit(MAX_ANSWER_BYTES, 'bytes in a catalog entry', 'the team is not told of it')
      return bytes <= MAX_ANSWER_BYTES
    })
    const listings = fitting.map(({ signed, holders }) => ({ entry: signed, holders: holders.map(contactToWire) }))
    return { listings, incomplete: isAway }
  }

  #onNews(tags: string[]): void {
    this.version++
    this.events.emit('news', tags)
  }

  #remember(found: Listed[]): void {
    for (const listed of found) {
      this.#heard.delete(keyOf(listed.entry))
      this.#heard.set(keyOf(listed.entry), { ...listed, signed: copyOf(listed.signed) })
      if (this.#heard.size > MAX_REMEMBERED) this.#heard.delete(this.#heard.keys().next().value as string)
    }
  }

  /** What was heard from holders that are not connected now. One that is, and no longer lists an entry, has removed it. */
  #heardFromAbsent(question: Question): CatalogEntry[] {
    const present = new Set([
      this.#context.host.id,
      ...(this.team?.members ?? []).map(({ session }) => session.remoteId),
    ])
    const isOfAbsent = ({ holders }: Listed): boolean => holders.some(({ id }) => id === undefined || !present.has(id))
    return [...this.#heard.values()]
      .filter((each) => isAbout(each.entry, question) && isOfAbsent(each))
      .map(({ entry }) => entry)
  }

  /** The peers of a ticket, if it was made with the team's key. */
  #teamPeersOf(ticket: string): Contact[] {
    const { root, secret, peers } = parseTicket(ticket)
    if (this.#teamKey === undefined || secret === undefined) return []
    return Buffer.compare(secret, deriveKey(this.#teamKey, 'team', root.bytes)) === 0 ? peers : []
  }

  #ownOf(question: Question): Gathered {
    return { found: [...this.#own].filter(({ entry }) => isAbout(entry, question)), isAway: this.isLoading }
  }

  async #gather(question: Question, signal?: AbortSignal): Promise<Gathered> {
    const { named, finder } = this.#context
    const members = this.team?.members ?? []
    const isMember = ({ id, addresses }: Contact): boolean =>
      members.some(({ session }) => session.remoteId === id || addresses.some((at) => nameOf(at) === session.name))
    const nearby = this.team ? [] : sample(finder.nearby.values(), MAX_NEARBY_ASKED)
    const others = this.keys.length === 0 ? [] : [...named, ...nearby].filter((contact) => !isMember(contact))
    const parts = await Promise.all([
      this.#ownOf(question),
      ...members.map(({ line, session }) => this.#ask(line, session, { ...question, onBehalf: false })),
      ...others.map((contact) => this.#visit(contact, question, signal)),
    ])
    const isAway = parts.some((part) => part.isAway) || this.team?.hasAbsentees === true
    return { found: merge(parts), isAway }
  }

  async #ask(line: CatalogLine, session: Session, question: Question): Promise<Gathered> {
    const answer = await line.ask(question)
    if (answer === undefined) return AWAY
    const found: Listed[] = []
    for (const { entry: signed, holders } of answer.listings.slice(0, MAX_LISTINGS)) {
      try {
        const entry = signed && (await openEntry(signed, this.#teamTag))
        if (!signed || !entry || !isAbout(entry, question)) throw new Error('it does not verify')
        found.push({ entry, signed, holders: holders.slice(0, MAX_HOLDERS).map((peer) => usable(peer, session)) })
      } catch (error) {
        const warning = `a catalog entry from ${session.name} is ignored: ${messageOf(error)}`
        this.#context.warnOnce(`catalog ${session.remoteId}`, warning)
      }
    }
    return { found, isAway: answer.incomplete }
  }

  async #visit(contact: Contact, question: Question, given: AbortSignal | undefined): Promise<Gathered> {
    const context = this.#context
    if (contact.id === context.host.id) return { found: [], isAway: false }
    const late = new AbortController()
    const timer = setTimeout(() => late.abort(), ANSWER_MS.own)
    const signal = AbortSignal.any([late.signal, ...(given ? [given] : [])])
    const attempt = { context, contact, signal, admitter: this, takesStrangers: false, onAddresses: () => {} }
    const reached = await reach({ ...attempt, peerErrors: new PeerErrors(() => {}) })
    clearTimeout(timer)
    if (!('stream' in reached)) {
      // One that refuses is of another team.
      const isNoMember = (error: unknown): boolean => error instanceof DeadEnd || isSelfDial(error)
      return { found: [], isAway: !(Array.isArray(reached) && reached.some(isNoMember)) }
    }
    const line = new CatalogLine(reached.stream, (asked) => this.answer({ ...asked, onBehalf: false }))
    reached.stream.listen({ message: (message) => line.receive(message), closed: () => {} })
    return this.#ask(line, reached, question).finally(() => reached.stream.close('it has been answered'))
  }
}
