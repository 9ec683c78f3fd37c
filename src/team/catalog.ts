import { EventEmitter } from 'node:events'
import type { PrivateKey } from '@libp2p/interface'
import { LRUCache } from 'lru-cache'
import { CID } from 'multiformats/cid'
import { throwIfAborted } from '../errors.js'
import { sample } from '../exchange/sample.js'
import { type Contact, nameOf } from '../host/address.js'
import type { Admitter, Session } from '../session/admission.js'
import type { MeshPeer } from '../session/mesh.js'
import { MAX_MESSAGE_BYTES } from '../session/message-stream.js'
import { deriveKey } from '../session/secrets.js'
import { contactToWire, encodeTicket, parseTicket } from '../session/ticket.js'
import {
  CatalogClient,
  type FoundEntries,
  type HeldEntry,
  isAbout,
  MAX_ENTRIES_IN_ANSWER,
  MAX_HOLDERS,
} from './catalog-client.js'
import {
  answersTo,
  type CatalogEntry,
  copyOf,
  isHex,
  isPrefix,
  type LookUp,
  offerKey,
  ofRevision,
  openEntry,
  type RepoTree,
  signEntry,
} from './catalog-entry.js'
import { rootTag, sendNews } from './catalog-news.js'
import type { Answer, Question } from './catalog-rpc.js'
import { FetchBoard } from './fetch-board.js'
import { FetchLinks } from './fetch-links.js'
import { type Notice, repoTag } from './fetch-notice.js'
import { Pins } from './pins.js'
import { ProvisionalEntries } from './provisional-entries.js'
import { TeamRecords } from './records.js'
import { RepoWatch } from './repo-watch.js'
import { newestFirst } from './resolution.js'
import type { Team } from './team.js'
import type { SignedEntry } from './wire.js'

const ABOUT = Buffer.from('catalog')
const MAX_ANSWER_BYTES = 0.75 * MAX_MESSAGE_BYTES
const MAX_REMEMBERED = 256
const MAX_NEARBY_ASKED = 8
/** How many of the members that have a root's entries are asked for them. */
const MAX_ASKED_OF_ROOT = 3

/** What the catalog needs of the local peer. */
type CatalogPeer = Pick<MeshPeer, 'host' | 'finder' | 'named' | 'warnOnce'> & {
  /** The secret under which this peer has a model. */
  secretOf(root: CID): Uint8Array<ArrayBuffer> | undefined
}

function keyOf(entry: CatalogEntry): string {
  const { repo, commit, resolvedAt, order, refs } = entry
  return [repo, commit, resolvedAt, order, ...refs, offerKey(entry)].join(' ')
}

/** Lists each entry once, with some of all the holders that the parts name for it. */
function merge(parts: FoundEntries[]): HeldEntry[] {
  const merged = new Map<string, HeldEntry>()
  for (const held of parts.flatMap(({ found }) => found)) {
    const holders = [...(merged.get(keyOf(held.entry))?.holders ?? []), ...held.holders]
    merged.set(keyOf(held.entry), { ...held, holders: sample(holders, MAX_HOLDERS) })
  }
  return [...merged.values()]
}

/**
 * This peer's catalog entries, and look-ups of the whole team's. Daemons ask each other over their `Team` sessions.
 * Any other member of the team is admitted here, to a session for one question or for the notices of who fetches what.
 */
export class TeamCatalog implements Admitter {
  readonly keys: Uint8Array[]
  /** `news` gives the tags of roots for which a member, or this peer, has listed entries. */
  readonly events = new EventEmitter<{ news: [rootTags: string[]] }>()
  /** Rises whenever this peer lists or withdraws a final entry, a member announces one, or a pin changes. */
  version = 0
  /** Set while a daemon has yet to read what it holds. */
  isLoading = false
  readonly records: TeamRecords
  readonly pins: Pins
  readonly #peer: CatalogPeer
  readonly #teamKey: Uint8Array | undefined
  readonly #teamTag: Uint8Array
  readonly #own = new Set<HeldEntry>()
  /** The entries that recent look-ups found, by `keyOf`. */
  readonly #heard = new LRUCache<string, HeldEntry>({ max: MAX_REMEMBERED })
  readonly #client: CatalogClient
  readonly #board: FetchBoard
  readonly #links: FetchLinks
  readonly #provisional: ProvisionalEntries
  #team: Team | undefined

  constructor(peer: CatalogPeer, teamKey: Uint8Array | undefined) {
    this.#peer = peer
    this.#teamKey = teamKey
    this.#teamTag = teamKey ? deriveKey(teamKey, 'team', ABOUT) : new Uint8Array()
    this.keys = teamKey ? [deriveKey(this.#teamTag, 'proof', ABOUT)] : []
    const answer = (question: Question): Promise<Answer> => this.answer({ ...question, onBehalf: false })
    this.records = new TeamRecords(peer, this.#teamTag)
    this.pins = new Pins(this.records, peer.host.id)
    this.pins.onChange(() => this.#onNews([]))
    const takeRecords = (records: SignedEntry[]): Promise<unknown> => this.records.take(records)
    this.#client = new CatalogClient({ peer, admitter: this, teamTag: this.#teamTag, answer, takeRecords })
    const board = new FetchBoard(peer.host)
    const links = new FetchLinks({
      host: peer.host,
      board,
      client: this.#client,
      others: (isPreferred) => this.#others(isPreferred),
      answer: (question) => this.answer(question),
    })
    this.#board = board
    this.#links = links
    this.#provisional = new ProvisionalEntries({
      board,
      links,
      teamTag: this.#teamTag,
      sign: (entry) => this.sign(entry),
    })
  }

  /** The entries of which this peer is a holder. */
  get listed(): CatalogEntry[] {
    return [...this.#own].map(({ entry }) => entry)
  }

  get team(): Team | undefined {
    return this.#team
  }

  set team(team: Team) {
    this.#team = team
    this.records.exchangeWith(team)
    const ownTags = (): string[] => [...this.#own].map(({ entry }) => rootTag(entry.root))
    team.events.on('joined', (session, rpc) => {
      sendNews(session.stream, ownTags())
      this.#links.addDaemon(session, rpc)
    })
    team.events.on('news', (tags) => this.#onNews(tags))
  }

  async join(session: Session): Promise<undefined> {
    this.#links.accept(session)
    await session.stream.gone
  }

  sign(entry: CatalogEntry): Promise<SignedEntry> {
    return signEntry(entry, this.#peer.host.components.privateKey as PrivateKey, this.#teamTag)
  }

  /**
   * Lists this peer as a holder of the entry, and returns a call that withdraws it. Undefined if it is another team's.
   */
  async list(signed: SignedEntry): Promise<(() => void) | undefined> {
    const entry = await openEntry(signed, this.#teamTag)
    if (entry === undefined || entry.isProvisional) return undefined
    const held = { entry, signed, holders: [this.#peer.host.contact] }
    this.#own.add(held)
    const tags = [rootTag(entry.root)]
    for (const { session } of this.team?.members ?? []) sendNews(session.stream, tags)
    this.#onNews(tags)
    return () => {
      this.#own.delete(held)
      this.#heard.delete(keyOf(entry))
      this.version++
    }
  }

  /** Tells the team that this peer fetches `tree` under a provisional root, and reports each member that does so too. */
  async listFetch(tree: RepoTree, root: string, onFetcher: (contact: Contact) => void): Promise<{ withdraw(): void }> {
    if (this.#teamKey === undefined) return { withdraw: () => {} }
    const { commit, refs, resolvedAt, order } = tree
    const { contact: holder } = this.#peer.host
    const own = { repoTag: repoTag(tree.repo), rootTag: rootTag(root), commit, refs, resolvedAt, order, holder }
    const report = (notice: Notice): void => {
      const { id, addresses } = notice.holder
      if (notice.rootTag === own.rootTag && id !== holder.id && addresses.length > 0) onFetcher(notice.holder)
    }
    const undo = [this.#provisional.offer(tree, root), this.#board.post(own)]
    const known = this.#board.notices(own.repoTag)
    this.#board.events.on('posted', report)
    const watch = this.#links.watch(own.repoTag)
    known.forEach(report)
    await watch.ready
    const withdraw = (): void => {
      this.#board.events.off('posted', report)
      for (const step of [...undo, watch.close]) step()
    }
    return { withdraw }
  }

  /** Follows a repo's entries of either kind, until the watch is closed. */
  watch(repo: string): RepoWatch {
    const lookUp = this.lookUp.bind(this)
    return new RepoWatch(repo, { board: this.#board, links: this.#links, provisional: this.#provisional, lookUp })
  }

  /** The first entry that any member has, or comes to have, for the commit. A final one is preferred. */
  waitForEntry(repo: string, commit: string, signal: AbortSignal): Promise<CatalogEntry> {
    const watch = this.watch(repo)
    return watch.first(commit, signal).finally(() => watch.close())
  }

  /** The entry as its maker signed it, if it is held here or was lately looked up. */
  signedOf(entry: CatalogEntry): SignedEntry | undefined {
    const key = keyOf(entry)
    return (this.#heard.peek(key) ?? [...this.#own].find((own) => keyOf(own.entry) === key))?.signed
  }

  /** A ticket for a root of the catalog, with the team's secret for it and the holders that are known. */
  ticketFor(text: string): string {
    const root = CID.parse(text)
    if (this.#teamKey === undefined) {
      // With no team, an entry can only be this peer's own.
      const secret = this.listed.some((entry) => entry.root === text) ? this.#peer.secretOf(root) : undefined
      return secret === undefined ? text : encodeTicket({ root, secret, peers: [] })
    }
    const holders = [...this.#heard.values()]
      .reverse()
      .flatMap(({ entry, holders }) => (entry.root === text ? holders : []))
    const tag = rootTag(text)
    const fetchers = this.#board.notices().flatMap((notice) => (notice.rootTag === tag ? [notice.holder] : []))
    const peers = [...sample(fetchers, MAX_HOLDERS + 1), ...holders]
      .filter(({ id }) => id !== this.#peer.host.id)
      .slice(-MAX_HOLDERS)
    return encodeTicket({ root, secret: deriveKey(this.#teamKey, 'team', root.bytes), peers })
  }

  async lookUp(repo: string, revision: string, signal?: AbortSignal): Promise<LookUp> {
    const question = { repo, revision, onBehalf: true }
    const { found, isIncomplete } = await this.#gather(question, signal)
    throwIfAborted(signal)
    const all = found.map(({ entry }) => entry)
    const meaning = this.pins.meaningOf(repo, revision)
    const entries = ofRevision(all, meaning.pinned ?? revision)
    const isRepoKnown = found.length > 0
    if (isIncomplete && entries.length > 0 && meaning.pinned === undefined) {
      // A branch does not go back to an older commit merely because the holder of the newer one is away.
      const [newest] = ofRevision([...entries, ...this.#heardFromAbsent(question)], revision)
      if (newest.commit !== entries[0].commit) return { entries: [], isRepoKnown, isTeamAway: true, ofAbsent: newest }
    }
    this.#remember(found.filter(({ entry }) => entries.includes(entry)))
    const own = new Set(this.#ownOf(question).found.map(({ entry }) => offerKey(entry)))
    entries.sort((a, b) => Number(own.has(offerKey(b))) - Number(own.has(offerKey(a))))
    return { entries, isRepoKnown, isTeamAway: isIncomplete, ...meaning }
  }

  /** The commits of a repo that members hold, or held when they went away. It brings the records of the branch too. */
  async commitsOf(repo: string, branch: string): Promise<string[]> {
    const question = { repo, revision: branch, onBehalf: true }
    const { found } = await this.#gather(question)
    return [...found.map(({ entry }) => entry), ...this.#heardFromAbsent(question)].map(({ commit }) => commit)
  }

  /** The entries that name a root, newest first. If no member has any, the peers in `ticket` are asked. */
  async entriesOf(root: string, ticket?: string): Promise<CatalogEntry[]> {
    const tag = rootTag(root)
    const question = { repo: '', revision: '', rootTag: tag, onBehalf: false }
    const knowing = sample(this.team?.members.filter(({ state }) => state.announced.has(tag)) ?? [], MAX_ASKED_OF_ROOT)
    const asking = knowing.map(({ session, state }) => this.#client.ask(session, state.rpc, question))
    let found = merge([this.#ownOf(question), ...(await Promise.all(asking))])
    if (found.length === 0 && ticket !== undefined) {
      const peers = this.#teamPeersOf(ticket).slice(0, MAX_ASKED_OF_ROOT)
      found = merge(await Promise.all(peers.map((contact) => this.#client.dialAndAsk(contact, question))))
    }
    this.#remember(found)
    return found.map(({ entry }) => entry).sort(newestFirst)
  }

  /** As many of the repo's entries as fit, with the revision's first. A question is forwarded at most once. */
  async answer(question: Question): Promise<Answer> {
    const { found, isIncomplete } = await this.#findFor(question)
    const { pinned: wanted = question.revision } = this.pins.meaningOf(question.repo, question.revision)
    const rank = ({ entry }: HeldEntry): number => Number(answersTo(entry, wanted))
    found.sort((a, b) => rank(b) - rank(a) || newestFirst(a.entry, b.entry))
    let bytes = 0
    const fitting = found.slice(0, MAX_ENTRIES_IN_ANSWER).filter(({ signed }) => {
      bytes += signed.body.length
      if (signed.body.length > MAX_ANSWER_BYTES)
        this.#peer.host.tellOfLimit(MAX_ANSWER_BYTES, 'bytes in a catalog entry', 'the team is not told of it')
      return bytes <= MAX_ANSWER_BYTES
    })
    const listings = fitting.map(({ signed, holders }) => ({ entry: signed, holders: holders.map(contactToWire) }))
    return { listings, records: this.pins.recordsOf(question.repo, question.revision), incomplete: isIncomplete }
  }

  async #findFor(question: Question): Promise<FoundEntries> {
    const { repo, revision: commit, rootTag = '', onBehalf, provisional } = question
    if (question.watch !== undefined) return { found: [], isIncomplete: false }
    if (!provisional) return onBehalf ? this.#gather({ ...question, onBehalf: false }) : this.#ownOf(question)
    const opened = await this.#provisional.get(repo, { commit, rootTag })
    return { found: opened === undefined ? [] : [{ ...opened, holders: [] }], isIncomplete: false }
  }

  #onNews(tags: string[]): void {
    this.version++
    this.#board.tellOfChange()
    this.events.emit('news', tags)
  }

  #remember(found: HeldEntry[]): void {
    for (const held of found) this.#heard.set(keyOf(held.entry), { ...held, signed: copyOf(held.signed) })
  }

  /** Remembered entries with a holder that is not connected now. A connected holder that omits one has removed it. */
  #heardFromAbsent(question: Question): CatalogEntry[] {
    const present = new Set([this.#peer.host.id, ...(this.team?.members ?? []).map(({ session }) => session.remoteId)])
    const isOfAbsent = ({ holders }: HeldEntry): boolean =>
      holders.some(({ id }) => id === undefined || !present.has(id))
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

  #ownOf(question: Question): FoundEntries {
    return { found: [...this.#own].filter(({ entry }) => isAbout(entry, question)), isIncomplete: this.isLoading }
  }

  /** The named peers and some nearby ones, without those that this peer has a `Team` session with. */
  #others(isPreferred: (contact: Contact) => boolean = () => false): Contact[] {
    if (this.keys.length === 0) return []
    const { named, finder } = this.#peer
    const members = this.team?.members ?? []
    const isMember = ({ id, addresses }: Contact): boolean =>
      members.some(({ session }) => session.remoteId === id || addresses.some((at) => nameOf(at) === session.name))
    const nearby = this.team ? [] : sample(finder.nearby.values(), finder.nearby.size)
    nearby.sort((a, b) => Number(isPreferred(b)) - Number(isPreferred(a)))
    return [...named, ...nearby.slice(0, MAX_NEARBY_ASKED)].filter((contact) => !isMember(contact))
  }

  async #gather(question: Question, signal?: AbortSignal): Promise<FoundEntries> {
    // The branch may have been pinned while this daemon was down.
    if (!isHex(question.revision, 40) && !isPrefix(question.repo)) await this.records.caughtUp()
    const members = this.team?.members ?? []
    const parts = await Promise.all([
      this.#ownOf(question),
      ...members.map(({ session, state }) => this.#client.ask(session, state.rpc, { ...question, onBehalf: false })),
      ...this.#others().map((contact) => this.#client.dialAndAsk(contact, question, signal)),
    ])
    const isIncomplete = parts.some((part) => part.isIncomplete) || this.team?.hasAbsentees === true
    return { found: merge(parts), isIncomplete }
  }
}
