// Where the files of an hf:// name are to come from: the cache, the team or the Hub.
import { asTensorSwapError, isBadInput, messageOf, throwIfAborted } from '../../errors.js'
import { RepoCache } from '../../hub/cache.js'
import { answersTo, type CatalogEntry, isHex } from '../../hub/catalog.js'
import { hubEnvironment } from '../../hub/environment.js'
import { parseHubName } from '../../hub/name.js'
import { exactly, pickPaths } from '../../hub/pick.js'
import { commitOf, filesAt, type RepoFile, type Tree } from '../../hub/repo.js'
import { type HubCall, Setback } from '../../hub/request.js'
import type { CallOptions, FileFilter } from '../api.js'
import type { OpenModel } from '../model.js'
import type { LocalPeer } from '../peer.js'
import { progressCounter } from '../progress.js'

/** For this long after a member asked the Hub, the team takes its word for where a branch or tag leads. */
const BELIEVED_MS = 3_600_000
/** How long the Hub is given to answer when the team or the cache has an older answer. */
const SECOND_OPINION_MS = 5000

export interface LocateOptions extends FileFilter, CallOptions {
  signal: AbortSignal
  /** A glob that narrows the pick, and leaves other formats out all the same. */
  within?: string
}

export interface InCache {
  dir: string
  /** Takes the pick out of the snapshot, whatever else that holds. */
  include: string[]
  /** The repo's entry but for its root. Undefined if only the snapshot was there to say what the repo holds. */
  entry?: Omit<CatalogEntry, 'root'>
}

export interface InTeam {
  entry: CatalogEntry
  /** Leaves out what the entry's root has beyond the pick. */
  exclude: string[]
  /** Open, which shows that it has a source. It is the caller's to close. */
  model: OpenModel
}

class Locator {
  readonly #peer: LocalPeer
  readonly #options: LocateOptions
  readonly #call: HubCall
  readonly #cache: RepoCache

  constructor(peer: LocalPeer, text: string, options: LocateOptions) {
    const { home, timeoutMs, onWarning } = peer.settings
    this.#peer = peer
    this.#options = options
    this.#call = { ...parseHubName(text), environment: hubEnvironment(), signal: options.signal, timeoutMs, onWarning }
    this.#cache = new RepoCache(this.#call, home)
  }

  /** With no `openFromTeam`, what the team has is fetched into the cache. */
  async locate<Found>(
    openFromTeam?: (entry: CatalogEntry, exclude: string[]) => Promise<Found>,
  ): Promise<InCache | Found> {
    const { commit, tree, entries } = await this.#resolve()
    const dir = this.#cache.snapshot(commit)
    if (tree === undefined) return { dir, include: exactly(pickPaths(await this.#cache.paths(commit), this.#options)) }

    const picked = pickPaths(
      tree.files.map(({ path }) => path),
      this.#options,
    )
    const files = tree.files.filter(({ path }) => picked.has(path))
    const heldBy = (entry: CatalogEntry): string[] => entry.files.flatMap(({ path, held }) => (held ? [path] : []))
    const [covering] = entries
      .filter((entry) => heldBy(entry).filter((path) => picked.has(path)).length === picked.size)
      .sort((a, b) => heldBy(a).length - heldBy(b).length)
    if (covering === undefined && entries.length > 0 && (await this.#cache.lacking(files)).length > 0)
      this.#call.onWarning(`no one add of ${tree.repo} in the team has all the picked files, so the Hub is asked`)
    if (covering && openFromTeam && (await this.#cache.lacking(files)).length > 0) {
      const exclude = exactly(heldBy(covering).filter((path) => !picked.has(path)))
      const found = await openFromTeam(covering, exclude).catch((error) => this.#turnToHub(error))
      if (found !== undefined) return found
    }
    const stage = (dir: string, files: RepoFile[]): Promise<void> =>
      this.#stage(covering, dir, files).catch((error) => this.#turnToHub(error))
    await this.#cache.fill(tree, files, {
      onSurveyed: (totalBytes) => progressCounter(totalBytes, this.#options.onProgress),
      stage: covering && !openFromTeam ? stage : undefined,
    })
    await this.#keep(tree)
    const entry = { ...tree, files: tree.files.map((file) => ({ ...file, held: picked.has(file.path) })) }
    return { dir, include: exactly(picked), entry }
  }

  #turnToHub(error: unknown): undefined {
    throwIfAborted(this.#call.signal)
    if (isBadInput(asTensorSwapError(error))) throw error
    this.#call.onWarning(`the team cannot supply ${this.#call.repo}, so the Hub is asked: ${messageOf(error)}`)
  }

  async #stage({ root }: CatalogEntry, dir: string, files: RepoFile[]): Promise<void> {
    const { signal, onProgress } = this.#options
    const include = exactly(files.map(({ path }) => path))
    const model = await this.#peer.open(this.#peer.catalog.ticketFor(root), { include, signal })
    await model.save(dir, { signal, onProgress }).finally(() => model.close())
  }

  async #resolve(): Promise<{ commit: string; tree?: Tree; entries: CatalogEntry[] }> {
    const { repo, revision, signal, environment } = this.#call
    const { catalog } = this.#peer
    const hasTeam = this.#peer.settings.secretFile !== undefined
    const found = hasTeam ? await catalog.lookUp(repo, revision, signal) : { entries: [], isRepoKnown: false }
    if (!found.isRepoKnown && this.#peer.settings.peers.length > 0 && !this.#peer.catalog.team) {
      const why = hasTeam
        ? 'no named peer lists it under this --secret-file'
        : 'there is no --secret-file to ask the named peers with'
      this.#call.onWarning(`${repo} does not come from a team: ${why}`)
    }
    const listed = found.entries.find((entry) => answersTo(entry, revision))
    const isPinned = isHex(revision, 40)
    const isFresh = listed !== undefined && (isPinned || Math.abs(Date.now() - listed.resolvedAt) < BELIEVED_MS)
    const cached = await this.#cache.commit()
    const isCached = cached !== undefined && (await this.#cache.paths(cached)).length > 0
    const fallback = listed?.commit ?? (isCached ? cached : undefined)
    const isSettled = isFresh || (environment.isOffline && fallback !== undefined)
    const said = isSettled ? undefined : await this.#askHub(fallback, listed !== undefined)
    const commit = said ?? (fallback as string)
    let { entries } = found
    if (commit !== listed?.commit)
      entries = found.isRepoKnown ? (await catalog.lookUp(repo, commit, signal)).entries : []

    const files =
      entries[0]?.files.map(({ held, ...file }) => file) ??
      (await this.#kept(commit)) ??
      (said === undefined ? undefined : await filesAt(this.#call, commit))
    const named = { refs: isPinned ? [] : [revision], resolvedAt: said ? Date.now() : await this.#cache.resolvedAt() }
    const { refs, resolvedAt } = said === undefined && listed !== undefined ? listed : named
    return { commit, entries, tree: files && { repo, commit, refs, resolvedAt, files } }
  }

  /** Undefined if the Hub cannot say and `fallback` will do. A team's member may have no access of its own. */
  async #askHub(fallback: string | undefined, isTeams: boolean): Promise<string | undefined> {
    const call = this.#call
    if (fallback === undefined) return commitOf(call)
    const patience = isTeams ? { tries: 1, timeoutMs: Math.min(call.timeoutMs, SECOND_OPINION_MS) } : { tries: 2 }
    return commitOf({ ...call, ...patience }).catch((error) => {
      throwIfAborted(call.signal)
      if (!isTeams && !(error instanceof Setback)) throw error
      call.onWarning(`${messageOf(error)}; taking commit ${fallback}, which the ${isTeams ? 'team' : 'cache'} has`)
      return undefined
    })
  }

  /** A snapshot does not say what it lacks, so the home keeps each commit's files. They can be asked for again. */
  #keep({ commit, files }: Tree): Promise<void> {
    const bytes = Buffer.from(JSON.stringify(files))
    return this.#peer.settings.home.cacheDigests(`tree:${this.#cache.snapshot(commit)}`, commit, bytes).catch(() => {})
  }

  async #kept(commit: string): Promise<RepoFile[] | undefined> {
    const bytes = await this.#peer.settings.home.cachedDigests(`tree:${this.#cache.snapshot(commit)}`, commit)
    return bytes && JSON.parse(Buffer.from(bytes).toString())
  }
}

/** Gets the picked files into the Hub cache, from the team if it has them. */
export function intoCache(peer: LocalPeer, text: string, options: LocateOptions): Promise<InCache> {
  return new Locator(peer, text, options).locate<never>()
}

/** The same, except that what the team has and the cache lacks is only opened, with `open` as its options. */
export function locate(
  peer: LocalPeer,
  text: string,
  options: LocateOptions,
  open: FileFilter = {},
): Promise<InCache | InTeam> {
  return new Locator(peer, text, options).locate(async (entry, exclude): Promise<InTeam> => {
    const picking = { ...open, exclude: [...(open.exclude ?? []), ...exclude], signal: options.signal }
    return { entry, exclude, model: await peer.open(peer.catalog.ticketFor(entry.root), picking) }
  })
}
