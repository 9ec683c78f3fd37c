// Where the files of an hf:// name are to come from: the cache, the team or the Hub.
import { asTensorSwapError, isBadInput, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { CallOptions, FileFilter } from '../model/api.js'
import type { OpenModel } from '../model/model.js'
import { progressCounter } from '../model/progress.js'
import type { LocalPeer } from '../peer/peer.js'
import { literalOf, pathFilter } from '../store/glob.js'
import { type CatalogEntry, isHex, pathsInRoot, pathsOffered } from '../team/catalog-entry.js'
import { RepoCache } from './hub/cache.js'
import { hubEnvironment } from './hub/environment.js'
import { parseHubName } from './hub/name.js'
import { exactly, pickFiles, spelledPaths } from './hub/pick.js'
import { filesAt, type RepoFile, type Tree } from './hub/repo.js'
import { type HubCall, notInCache } from './hub/request.js'
import { type Resolved, resolveName } from './resolve.js'

export interface LocateOptions extends FileFilter, CallOptions {
  signal: AbortSignal
  /** A glob that narrows the pick, and leaves duplicates out all the same. */
  within?: string
  /** In place of the peer's own. */
  onWarning?: HubCall['onWarning']
}

export interface InCache {
  dir: string
  /** Takes the pick out of the snapshot, whatever else that holds. */
  include: string[]
  /** Undefined if nothing says what the repo holds, and the files were named one by one. */
  tree?: Tree
}

export interface InTeam {
  /** The team's entry, with what has just been learned of where the revision leads. */
  entry: CatalogEntry
  /** Leaves out what the entry's root has beyond the pick. */
  exclude: string[]
  /** Open, which shows that it has a source. It is the caller's to close. */
  model: OpenModel
}

/** The entry with the fewest files that offers all of the pick. */
function entryCovering(entries: CatalogEntry[], picked: Set<string>): CatalogEntry | undefined {
  const covers = (entry: CatalogEntry): boolean =>
    [...pathsOffered(entry)].filter((path) => picked.has(path)).length === picked.size
  return entries.filter(covers).sort((a, b) => pathsInRoot(a).length - pathsInRoot(b).length)[0]
}

class Locator {
  readonly #peer: LocalPeer
  readonly #options: LocateOptions
  readonly #call: HubCall
  readonly #cache: RepoCache

  constructor(peer: LocalPeer, text: string, options: LocateOptions) {
    const { home, timeoutMs } = peer.settings
    const { onWarning = peer.settings.onWarning } = options
    this.#peer = peer
    this.#options = options
    this.#call = { ...parseHubName(text), environment: hubEnvironment(), signal: options.signal, timeoutMs, onWarning }
    this.#cache = new RepoCache(this.#call, home)
  }

  /** With no `openFromTeam`, what the team has is fetched into the cache. */
  async locate<Found>(
    openFromTeam?: (entry: CatalogEntry, exclude: string[]) => Promise<Found>,
  ): Promise<InCache | Found> {
    const { repo, revision, onWarning } = this.#call
    const resolved = await resolveName(this.#peer, this.#call, this.#cache)
    const { resolution, entries } = resolved
    const { commit } = resolution
    const all = await this.#listing(resolved)
    if (all === undefined) return this.#unlisted(commit)

    const named = isHex(revision, 40) ? undefined : { ...resolution, order: resolution.order, refs: [revision] }
    const tree = { repo, ...resolution, refs: [], ...named, files: all }
    const paths = all.map(({ path }) => path)
    const { picked, warnings } = pickFiles(paths, { ...this.#options, repo })
    for (const warning of warnings) onWarning(warning)
    const files = all.filter(({ path }) => picked.has(path))
    const covering = entryCovering(entries, picked)
    const needsTeam = entries.length > 0 && !(await this.#cache.hasAll(commit, files))
    if (needsTeam && covering === undefined)
      onWarning(`no one add of ${repo} in the team has all the picked files, so the Hub is asked`)
    if (needsTeam && covering && openFromTeam) {
      const exclude = exactly(pathsInRoot(covering).filter((path) => !picked.has(path)))
      const found = await openFromTeam({ ...covering, ...named }, exclude).catch((error) => this.#turnToHub(error))
      if (found !== undefined) return found
    }
    const stage = (dir: string, files: RepoFile[]): Promise<void> =>
      this.#stage(covering as CatalogEntry, dir, files).catch((error) => this.#turnToHub(error))
    await this.#cache.fill(tree, files, {
      onSurveyed: (totalBytes) => progressCounter(totalBytes, this.#options.onProgress),
      stage: covering && !openFromTeam ? stage : undefined,
    })
    await this.#cache.ref.write(resolution, resolved.source === 'hub')
    return { dir: this.#cache.snapshot(commit), include: exactly(picked), tree }
  }

  /** Python's record comes last, because it keeps whatever an endpoint once told it, and some list only what they hold. */
  async #listing({ resolution: { commit }, source, entries }: Resolved): Promise<RepoFile[] | undefined> {
    const known = entries[0]?.files.map(({ held, ...file }) => file) ?? (await this.#cache.listing('own', commit))
    if (known !== undefined) return known
    return source === 'hub' || source === 'mirror' ? filesAt(this.#call, commit) : this.#cache.listing('python', commit)
  }

  /** With no listing, a pick is known to be whole only if it names each of its files. */
  async #unlisted(commit: string): Promise<InCache> {
    const { repo, environment } = this.#call
    const { include = [], exclude, within = '*' } = this.#options
    const dir = this.#cache.snapshot(commit)
    const present = await this.#cache.paths(commit)
    const names = include.flatMap((glob) => literalOf(glob) ?? [])
    const code = environment.isOffline ? 'NOT_FOUND' : 'UNREACHABLE'
    if (names.length === 0 || names.length < include.length) {
      const why = environment.isOffline ? 'HF_HUB_OFFLINE is set' : 'the Hub cannot be reached'
      const problem = `it is unknown which files ${repo} has, since the cache has no listing of it and ${why}`
      const advice = 'run this once with the Hub in reach, or name each file with --include'
      throw new TensorSwapError(code, `${problem}; ${dir} has ${spelledPaths(present)}; ${advice}`)
    }
    const missing = names.filter(pathFilter({ include: [within], exclude })).filter((path) => !present.includes(path))
    if (missing.length > 0) throw notInCache(this.#call, spelledPaths(missing), missing.length)
    const { picked } = pickFiles(present, this.#options)
    await this.#cache.checkUnlisted(commit, [...picked])
    return { dir, include: exactly(picked) }
  }

  #turnToHub(error: unknown): undefined {
    throwIfAborted(this.#call.signal)
    if (isBadInput(asTensorSwapError(error))) throw error
    this.#call.onWarning(`the team cannot supply ${this.#call.repo}, so the Hub is asked: ${messageOf(error)}`)
  }

  /** The folder is ours alone, so whatever an interrupted run has left in it may be replaced. */
  async #stage({ root }: CatalogEntry, dir: string, files: RepoFile[]): Promise<void> {
    const { signal, onProgress } = this.#options
    const include = exactly(files.map(({ path }) => path))
    const model = await this.#peer.openFiles(this.#peer.catalog.ticketFor(root), { include, signal })
    await model.save(dir, { signal, onProgress, overwrite: true }).finally(() => model.close())
  }
}

/** The entry of a snapshot that this peer shares under `root`. */
export function entryOf(peer: LocalPeer, tree: Tree, root: string): CatalogEntry {
  const shared = new Set(peer.pathsOf(root))
  return { ...tree, root, files: tree.files.map((file) => ({ ...file, held: shared.has(file.path) })) }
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
