// Which members are fetching what, as far as this peer has been told, and whom it tells in turn.
import { EventEmitter } from 'node:events'
import { sample } from '../exchange/sample.js'
import type { Host } from '../host/host.js'
import type { Session } from '../session/admission.js'
import { fetchKey, type Notice, noticeFromWire, noticeKey, noticeToWire } from './fetch-notice.js'
import { FetchMessage, type FetchNotice } from './wire.js'

const MAX_NOTICES = 16_384
const MAX_NOTICES_OF_LINK = 2048
const MAX_WATCHED = 1024
const NOTICES_PER_MESSAGE = 256
/** A fleet finishes together, so its news is gathered for this long into one hint. */
const CHANGE_DELAY_MS = 100
/**
 * How many other members' notices of one fetch are passed over a link. Without this, 500 members that name one daemon
 * would cost it 250,000 messages. Those of a swarm tell each other of the rest.
 */
const MAX_PASSED_OF_FETCH = 32

/**
 * A `team` link is a session between two daemons. The others are catalog sessions, which this peer has `dialled` or
 * `accepted`.
 */
export type LinkKind = 'team' | 'dialled' | 'accepted'

/** A session over which notices go both ways. */
export class Link {
  readonly session: Session
  readonly kind: LinkKind
  /** The tags of the repos that the other side watches. */
  watched = new Set<string>()
  readonly heard = new Set<Posting>()
  /** What the other side has been told, by `fetchKey`. */
  readonly told = new Map<string, Set<Posting>>()
  /** The fetches of which it has not been told every notice. */
  readonly capped = new Set<string>()

  constructor(session: Session, kind: LinkKind) {
    this.session = session
    this.kind = kind
  }

  wants(repoTag: string): boolean {
    return this.kind !== 'accepted' || this.watched.has(repoTag)
  }
}

interface Posting {
  readonly notice: Notice
  readonly key: string
  readonly fetchKey: string
  /** The links that have told of it. */
  readonly sources: Set<Link>
  /** How many of this peer's own fetches it stands for. */
  ownCount: number
}

function isFirstHand({ notice }: Posting, { session }: Link): boolean {
  return notice.holder.id === session.remoteId
}

/**
 * A notice travels at most from its holder to a peer that the holder names, to the other daemons, and to the members
 * that name those. It cannot go round in a circle, so it ends everywhere when its holder's session does.
 */
function mayPass(posting: Posting, to: Link): boolean {
  if (isFirstHand(posting, to) || !to.wants(posting.notice.repoTag)) return false
  if (posting.ownCount > 0) return true
  return [...posting.sources].some(
    (from) =>
      from.session.remoteId !== to.session.remoteId &&
      (from.kind === 'team' ? to.kind !== 'team' : isFirstHand(posting, from)),
  )
}

export class FetchBoard {
  /** `posted` gives each notice that is new here. `changed` is a hint that there are new final entries. */
  readonly events = new EventEmitter<{ posted: [Notice]; changed: [] }>().setMaxListeners(0)
  readonly #host: Pick<Host, 'id' | 'tellOfLimit'>
  readonly #links = new Set<Link>()
  /** By repo tag, and then by `noticeKey`. */
  readonly #postings = new Map<string, Map<string, Posting>>()
  #count = 0
  #changeTimer: NodeJS.Timeout | undefined

  constructor(host: Pick<Host, 'id' | 'tellOfLimit'>) {
    this.#host = host
  }

  /** The notices of one repo, or of all. This peer's own are among them. */
  notices(repoTag?: string): Notice[] {
    return this.#postingsOf(repoTag).map(({ notice }) => notice)
  }

  /** The links that have told of such a notice, with those to a holder itself first. */
  sourcesOf(repoTag: string, isWanted: (notice: Notice) => boolean): Link[] {
    const postings = this.#postingsOf(repoTag).filter(({ notice }) => isWanted(notice))
    const direct = postings.flatMap((posting) => [...posting.sources].filter((link) => isFirstHand(posting, link)))
    const all = postings.flatMap(({ sources }) => [...sources])
    return [...new Set([...sample(direct, direct.length), ...sample(all, all.length)])]
  }

  /** Posts a notice of this peer's own, and returns a call that withdraws it. */
  post(notice: Notice): () => void {
    const posting = this.#postingOf(notice)
    const isNew = posting.ownCount++ === 0
    this.#spread(posting)
    if (isNew) this.events.emit('posted', notice)
    let isPosted = true
    return () => {
      if (!isPosted) return
      isPosted = false
      posting.ownCount--
      this.#spread(posting)
    }
  }

  /** Call it before the session's stream is listened to. */
  attach(link: Link): void {
    link.session.stream.on(FetchMessage, {
      fetchNews: ({ notices }) => {
        for (const notice of notices.slice(0, MAX_NOTICES_OF_LINK)) this.#hear(link, notice)
      },
      catalogChanged: () => this.events.emit('changed'),
    })
    this.#links.add(link)
    if (link.kind !== 'accepted') this.#update(link, this.#postingsOf())
  }

  detach(link: Link): void {
    this.#links.delete(link)
    for (const posting of link.heard) this.#forget(link, posting)
  }

  /** Takes the list of repos that the other side watches now, and tells it of those that are new to it. */
  setWatched(link: Link, repoTags: string[]): void {
    const [before, now] = [link.watched, new Set(repoTags.slice(0, MAX_WATCHED))]
    link.watched = now
    const changed = [...before, ...now].filter((tag) => before.has(tag) !== now.has(tag))
    if (changed.length > 0 && this.#links.has(link))
      this.#update(
        link,
        changed.flatMap((tag) => this.#postingsOf(tag)),
      )
  }

  /** Members that are no daemons get no news of roots, so those that wait for something are told to ask again. */
  tellOfChange(): void {
    this.events.emit('changed')
    this.#changeTimer ??= setTimeout(() => {
      this.#changeTimer = undefined
      for (const { kind, watched, session } of this.#links)
        if (kind !== 'team' && watched.size > 0) session.stream.send(FetchMessage, { catalogChanged: true })
    }, CHANGE_DELAY_MS).unref()
  }

  #postingsOf(repoTag?: string): Posting[] {
    const repos = repoTag === undefined ? [...this.#postings.values()] : [this.#postings.get(repoTag)]
    return repos.flatMap((postings) => [...(postings?.values() ?? [])])
  }

  #postingOf(notice: Notice): Posting {
    const key = noticeKey(notice)
    const ofRepo = this.#postings.get(notice.repoTag) ?? new Map<string, Posting>()
    const known = ofRepo.get(key)
    if (known !== undefined) return known
    const posting = { notice, key, fetchKey: fetchKey(notice), sources: new Set<Link>(), ownCount: 0 }
    this.#postings.set(notice.repoTag, ofRepo.set(key, posting))
    this.#count++
    return posting
  }

  #hear(link: Link, sent: FetchNotice): void {
    const notice = noticeFromWire(sent, link.session)
    if (notice === undefined || notice.holder.id === this.#host.id || !this.#links.has(link)) return
    const known = this.#postings.get(notice.repoTag)?.get(noticeKey(notice))
    if (sent.ended) {
      if (known !== undefined) this.#forget(link, known)
    } else if (link.heard.size >= MAX_NOTICES_OF_LINK) {
      this.#host.tellOfLimit(MAX_NOTICES_OF_LINK, 'fetches that one member tells of', 'further ones are ignored')
    } else if (known === undefined && this.#count >= MAX_NOTICES) {
      this.#host.tellOfLimit(MAX_NOTICES, "fetches by the team's members", 'further ones are ignored')
    } else {
      const posting = known ?? this.#postingOf(notice)
      posting.sources.add(link)
      link.heard.add(posting)
      this.#spread(posting)
      if (known === undefined) this.events.emit('posted', notice)
    }
  }

  #forget(link: Link, posting: Posting): void {
    if (!posting.sources.delete(link)) return
    link.heard.delete(posting)
    this.#spread(posting)
  }

  /** Brings every link up to date with a posting whose sources have changed. */
  #spread(posting: Posting): void {
    const { repoTag } = posting.notice
    if (posting.ownCount === 0 && posting.sources.size === 0) {
      const ofRepo = this.#postings.get(repoTag)
      if (ofRepo?.delete(posting.key)) this.#count--
      if (ofRepo?.size === 0) this.#postings.delete(repoTag)
    }
    for (const link of this.#links) {
      this.#update(link, [posting])
      // Those that were left out take the place of the last that the link was told of.
      if (!link.told.has(posting.fetchKey) && link.capped.delete(posting.fetchKey))
        this.#update(link, this.#postingsOf(repoTag))
    }
  }

  /** Sends what the other side lacks of these postings, and ends those that it may no longer count on. */
  #update(link: Link, postings: Posting[]): void {
    const notices: FetchNotice[] = []
    for (const posting of sample(postings, postings.length)) {
      const told = link.told.get(posting.fetchKey) ?? new Set<Posting>()
      const isDue = mayPass(posting, link)
      if (isDue === told.has(posting)) continue
      if (isDue && told.size >= MAX_PASSED_OF_FETCH && posting.ownCount === 0) {
        link.capped.add(posting.fetchKey)
        continue
      }
      if (isDue) link.told.set(posting.fetchKey, told.add(posting))
      else if (told.delete(posting) && told.size === 0) link.told.delete(posting.fetchKey)
      notices.push(noticeToWire(posting.notice, !isDue))
    }
    while (notices.length > 0)
      link.session.stream.send(FetchMessage, { fetchNews: { notices: notices.splice(0, NOTICES_PER_MESSAGE) } })
  }
}
