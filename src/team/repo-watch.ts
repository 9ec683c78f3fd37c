// Follows what the team has of one repo, in entries of either kind, for as long as a name is being resolved.
import { setTimeout as sleep } from 'node:timers/promises'
import { throwIfAborted } from '../errors.js'
import { answersTo, type CatalogEntry, type LookUp, newestAnswer } from './catalog-entry.js'
import { ANSWER_MS } from './catalog-rpc.js'
import type { FetchBoard } from './fetch-board.js'
import { type FetchLinks, FIRST_LOOK_MS } from './fetch-links.js'
import { type Notice, repoTag } from './fetch-notice.js'
import type { ProvisionalEntries } from './provisional-entries.js'
import { newestFirst } from './resolution.js'

/** Members fetch one commit under one provisional root, unless they cut it differently. */
const MAX_ROOTS_OF_COMMIT = 4
/** A burst of news leads to one look-up in this time. */
const MIN_PAUSE_MS = 100
/** No news tells of a final entry at a peer that has only just come in reach, so a waiter also looks now and then. */
const RECHECK_MS = { first: 1000, last: 30_000 }

export interface RepoWatchOptions {
  board: FetchBoard
  links: FetchLinks
  provisional: ProvisionalEntries
  lookUp(repo: string, revision: string, signal: AbortSignal): Promise<LookUp>
}

/** Resolves with `undefined` once `ms` have passed, unless the work ends first. The work goes on regardless. */
export async function upTo<Value>(ms: number, signal: AbortSignal, work: Promise<Value>): Promise<Value | undefined> {
  const done = new AbortController()
  const late = sleep(ms, undefined, { signal: AbortSignal.any([signal, done.signal]) })
  try {
    return await Promise.race([work, late])
  } finally {
    done.abort()
    throwIfAborted(signal)
  }
}

/** A flag that one loop waits for. It stays raised until that loop has seen it. */
class Flag {
  #raised = Promise.withResolvers<void>()

  raise(): void {
    this.#raised.resolve()
  }

  async wait(ms: number, signal: AbortSignal): Promise<void> {
    await upTo(ms, signal, this.#raised.promise)
    this.#raised = Promise.withResolvers()
  }
}

export class RepoWatch {
  readonly #options: RepoWatchOptions
  readonly #repo: string
  readonly #tag: string
  readonly #watch: ReturnType<FetchLinks['watch']>
  readonly #posted = new Flag()
  readonly #changed = new Flag()
  readonly #onPosted = (notice: Notice): void => (notice.repoTag === this.#tag ? this.#posted.raise() : undefined)
  readonly #onChanged = (): void => this.#changed.raise()

  constructor(repo: string, options: RepoWatchOptions) {
    this.#options = options
    this.#repo = repo
    this.#tag = repoTag(repo)
    options.board.events.on('posted', this.#onPosted).on('changed', this.#onChanged)
    this.#watch = options.links.watch(this.#tag)
  }

  /** Whether some member can be asked, so that an entry may yet come. */
  get hasMembers(): boolean {
    return this.#options.links.hasMembers
  }

  /** What those who fetch the repo have heard from its origin, newest first. */
  get notices(): Notice[] {
    return this.#options.board.notices(this.#tag).sort(newestFirst)
  }

  /** The provisional entries of the newest commit that the revision has led to, one for each root. */
  async fetching(revision: string, signal: AbortSignal): Promise<CatalogEntry[]> {
    await upTo(FIRST_LOOK_MS, signal, this.#watch.ready)
    const { notices } = this
    const answers = notices.filter((notice) => answersTo(notice, revision))
    const ofRoot = new Map<string, Notice>()
    for (const notice of [...answers, ...notices])
      if (notice.commit === answers[0]?.commit && !ofRoot.has(notice.rootTag)) ofRoot.set(notice.rootTag, notice)
    const entries = [...ofRoot.values()].slice(0, MAX_ROOTS_OF_COMMIT).map(async (notice) => {
      const { refs, resolvedAt, order } = notice
      const opened = await upTo(ANSWER_MS.own, signal, this.#options.provisional.get(this.#repo, notice))
      return opened === undefined ? [] : [{ ...opened.entry, refs, resolvedAt, order }]
    })
    return (await Promise.all(entries)).flat()
  }

  /** The entries, all of one kind, of the next answer that is wanted. It looks for final ones only once there is news. */
  async next(revision: string, signal: AbortSignal, isWanted = (_: CatalogEntry) => true): Promise<CatalogEntry[]> {
    const done = new AbortController()
    const either = AbortSignal.any([signal, done.signal])
    const follow = async (flag: Flag, look: () => Promise<CatalogEntry[]>): Promise<CatalogEntry[]> => {
      for (let waitMs = RECHECK_MS.first; ; waitMs = Math.min(2 * waitMs, RECHECK_MS.last)) {
        await flag.wait(waitMs, either)
        const entries = await look()
        const newest = newestAnswer(entries, revision)
        if (newest !== undefined && isWanted(newest)) return entries
        await sleep(MIN_PAUSE_MS, undefined, { signal: either })
      }
    }
    this.#posted.raise()
    try {
      return await Promise.race([
        follow(this.#changed, async () => (await this.#options.lookUp(this.#repo, revision, either)).entries),
        follow(this.#posted, () => this.fetching(revision, either)),
      ])
    } finally {
      done.abort()
      throwIfAborted(signal)
    }
  }

  /** Any entry of the commit. One that is final now is preferred, but a silent member is not waited for. */
  async first(commit: string, signal: AbortSignal): Promise<CatalogEntry> {
    const done = new AbortController()
    const either = AbortSignal.any([signal, done.signal])
    const final = this.#options.lookUp(this.#repo, commit, either).then(({ entries }) => entries.at(0))
    try {
      const found = await upTo(FIRST_LOOK_MS, either, final)
      if (found !== undefined) return found
      const next = this.next(commit, either).then(([entry]) => entry)
      return await Promise.race([next, final.then((entry) => entry ?? next)])
    } finally {
      done.abort()
    }
  }

  close(): void {
    this.#options.board.events.off('posted', this.#onPosted).off('changed', this.#onChanged)
    this.#watch.close()
  }
}
