// The listings behind fetch notices. One is sent only to a member that asks for it, along the way that its notice came.
import { setTimeout as sleep } from 'node:timers/promises'
import { LRUCache } from 'lru-cache'
import { type CatalogEntry, copyOf, openEntry, type RepoTree } from './catalog-entry.js'
import { rootTag } from './catalog-news.js'
import type { FetchBoard, Link } from './fetch-board.js'
import type { FetchLinks } from './fetch-links.js'
import { listingKey, type Notice, repoTag } from './fetch-notice.js'
import type { SignedEntry } from './wire.js'

const MAX_KEPT_BYTES = 16 * 2 ** 20
const MAX_ASKED = 3
/** The next member is asked as well if the last has been silent for this long. */
const NEXT_ASKED_MS = 500

interface OpenedEntry {
  entry: CatalogEntry
  signed: SignedEntry
}

export interface ProvisionalEntriesOptions {
  board: FetchBoard
  links: FetchLinks
  teamTag: Uint8Array
  sign(entry: CatalogEntry): Promise<SignedEntry>
}

function keyOfEntry({ repo, commit, root }: Pick<CatalogEntry, 'repo' | 'commit' | 'root'>): string {
  return listingKey({ repoTag: repoTag(repo), commit, rootTag: rootTag(root) })
}

export class ProvisionalEntries {
  readonly #options: ProvisionalEntriesOptions
  /** An own entry is made and signed only once it is asked for, since most never are. */
  readonly #own = new Set<{ key: string; tree: RepoTree; root: string; opened?: Promise<OpenedEntry> }>()
  readonly #kept = new LRUCache<string, OpenedEntry>({
    maxSize: MAX_KEPT_BYTES,
    sizeCalculation: ({ signed }) => signed.body.length,
  })
  readonly #asking = new Map<string, Promise<OpenedEntry | undefined>>()

  constructor(options: ProvisionalEntriesOptions) {
    this.#options = options
  }

  /** Offers the listing of a fetch of this peer's, and returns a call that withdraws it. */
  offer(tree: RepoTree, root: string): () => void {
    const own = { key: keyOfEntry({ ...tree, root }), tree, root }
    this.#own.add(own)
    return () => void this.#own.delete(own)
  }

  /** Undefined if no member that has told of that fetch gives its entry. */
  async get(repo: string, fetch: Pick<Notice, 'commit' | 'rootTag'>): Promise<OpenedEntry | undefined> {
    const key = listingKey({ ...fetch, repoTag: repoTag(repo) })
    const own = [...this.#own].find((each) => each.key === key)
    if (own !== undefined) {
      own.opened ??= this.#make(own.tree, own.root)
      return own.opened
    }
    const known = this.#kept.get(key) ?? this.#asking.get(key)
    if (known !== undefined) return known
    const asking = this.#ask(repo, fetch, key).finally(() => this.#asking.delete(key))
    this.#asking.set(key, asking)
    return asking
  }

  async #make(tree: RepoTree, root: string): Promise<OpenedEntry> {
    const { repo, commit, refs, resolvedAt, order, card, files: listed } = tree
    const files = listed.map((file) => ({ ...file, held: false }))
    const entry: CatalogEntry = { repo, commit, refs, resolvedAt, order, card, root, files, isProvisional: true }
    return { entry, signed: await this.#options.sign(entry) }
  }

  async #ask(repo: string, fetch: Pick<Notice, 'commit' | 'rootTag'>, key: string): Promise<OpenedEntry | undefined> {
    const { board, links, teamTag } = this.#options
    const question = { repo, revision: fetch.commit, rootTag: fetch.rootTag, onBehalf: true, provisional: true }
    const found = Promise.withResolvers<OpenedEntry>()
    const askOne = async (link: Link): Promise<undefined> => {
      const signed = (await links.ask(link, question))?.listings[0]?.entry
      const entry = signed && (await openEntry(signed, teamTag))
      if (!signed || !entry?.isProvisional || keyOfEntry(entry) !== key) return
      const opened = { entry, signed: copyOf(signed) }
      this.#kept.set(key, opened)
      found.resolve(opened)
    }
    const asked: Promise<undefined>[] = []
    for (const link of board.sourcesOf(repoTag(repo), (notice) => listingKey(notice) === key).slice(0, MAX_ASKED)) {
      asked.push(askOne(link))
      const opened = await Promise.race([found.promise, asked.at(-1), sleep(NEXT_ASKED_MS, undefined, { ref: false })])
      if (opened !== undefined) return opened
    }
    return Promise.race([found.promise, Promise.all(asked).then(() => undefined)])
  }
}
