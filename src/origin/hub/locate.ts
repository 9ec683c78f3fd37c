// Decides where the files of an hf:// name come from, and gets them: first the cache, then the team, then the Hub.
import { asTensorSwapError, isBadInput, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { CallOptions, FileFilter, OpenOptions } from '../../model/api.js'
import type { OpenModel } from '../../model/model.js'
import { progressCounter } from '../../model/progress.js'
import { literalOf, pathFilter } from '../../store/glob.js'
import type { Home } from '../../store/home/home.js'
import { type CatalogEntry, isHex, pathsInRoot, pathsOffered } from '../../team/catalog-entry.js'
import { RepoCache } from './cache/repo-cache.js'
import { hubEnvironment } from './environment.js'
import { parseHubName } from './name.js'
import { exactly, pickFiles, spelledPaths } from './pick.js'
import { filesAt, type RepoFile, type RepoTree } from './repo.js'
import { notInCache, type RepoAccess } from './request.js'
import { type Resolved, resolveRevision, type TeamAccess } from './resolve.js'

/** What a locator needs of the peer. */
export interface LocatorOptions extends TeamAccess {
  settings: TeamAccess['settings'] & { home: Home; timeoutMs: number; onWarning(message: string): void }
  models: {
    openFiles(ticket: string, options: OpenOptions): Promise<OpenModel>
  }
}

export interface LocateOptions extends FileFilter, CallOptions {
  signal: AbortSignal
  /** A glob that narrows the pick. Unlike `include`, it still leaves out other forms of the same weights. */
  within?: string
  refresh?: boolean
  /** The folder that the caller will save all the picked files to. They are then written there as they arrive. */
  saveTo?: { dir: string; overwrite?: boolean }
  /** It is told of warnings in place of the peer's handler. */
  onWarning?: RepoAccess['onWarning']
}

/** The picked files are in a snapshot of the Hub cache. */
export interface InCache {
  dir: string
  /** Globs that match the picked files, and no other file of the snapshot. */
  include: string[]
  /** It is undefined if no listing of the repo could be had, and the caller named each file. */
  tree?: RepoTree
}

/** The picked files are in a model that the team holds. */
export interface InTeam {
  /** The team's entry, updated with what has just been learned about the revision. */
  entry: CatalogEntry
  /** Globs of the model's files that were not picked. */
  exclude: string[]
  /** The model is already open, which shows that it has a source. The caller must close it. */
  model: OpenModel
}

/** The entry with the fewest files that offers all of the pick. */
function entryCovering(entries: CatalogEntry[], picked: Set<string>): CatalogEntry | undefined {
  const covers = (entry: CatalogEntry): boolean =>
    [...pathsOffered(entry)].filter((path) => picked.has(path)).length === picked.size
  return entries.filter(covers).sort((a, b) => pathsInRoot(a).length - pathsInRoot(b).length)[0]
}

/** One look-up of a name. */
export class Locator {
  readonly #peer: LocatorOptions
  readonly #options: LocateOptions
  readonly #access: RepoAccess
  readonly #cache: RepoCache

  constructor(peer: LocatorOptions, text: string, options: LocateOptions) {
    const { home, timeoutMs } = peer.settings
    const { onWarning = peer.settings.onWarning } = options
    this.#peer = peer
    this.#options = options
    this.#access = {
      ...parseHubName(text),
      environment: hubEnvironment(),
      signal: options.signal,
      timeoutMs,
      onWarning,
    }
    this.#cache = new RepoCache(this.#access, home)
  }

  /** Gets the picked files into the cache, from the team if it has them. */
  intoCache(): Promise<InCache> {
    return this.#locate<never>()
  }

  /** The same, except that if the team has files that the cache lacks, its model is opened with `options` instead. */
  inCacheOrTeam(options: FileFilter): Promise<InCache | InTeam> {
    const { models, catalog } = this.#peer
    return this.#locate(async (entry, exclude): Promise<InTeam> => {
      const picking = { ...options, exclude: [...(options.exclude ?? []), ...exclude], signal: this.#options.signal }
      return { entry, exclude, model: await models.openFiles(catalog.ticketFor(entry.root), picking) }
    })
  }

  async #locate<Found>(
    openFromTeam?: (entry: CatalogEntry, exclude: string[]) => Promise<Found>,
  ): Promise<InCache | Found> {
    const { repo, revision, onWarning } = this.#access
    const resolved = await resolveRevision(this.#peer, this.#access, this.#cache)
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
      const found = await openFromTeam({ ...covering, ...named }, exclude).catch((error) => this.#fallBackToHub(error))
      if (found !== undefined) return found
    }
    const stage = (dir: string, files: RepoFile[]): Promise<void> =>
      this.#stage(covering as CatalogEntry, dir, files).catch((error) => this.#fallBackToHub(error))
    await this.#cache.fill(tree, files, {
      onTotalBytes: (totalBytes) => progressCounter(totalBytes, this.#options.onProgress),
      stage: covering && !openFromTeam ? stage : undefined,
    })
    await this.#cache.ref.write(resolution, resolved.source === 'hub')
    return { dir: this.#cache.snapshot(commit), include: exactly(picked), tree }
  }

  /**
   * huggingface_hub's cached listing is the last choice, because it may come from a mirror that lists only what it
   * holds.
   */
  async #listing({ resolution: { commit }, source, entries }: Resolved): Promise<RepoFile[] | undefined> {
    const known = entries[0]?.files.map(({ held, ...file }) => file) ?? (await this.#cache.listing('own', commit))
    if (known !== undefined) return known
    return source === 'hub' || source === 'mirror'
      ? filesAt(this.#access, commit)
      : this.#cache.listing('python', commit)
  }

  /** With no listing, a pick is known to be whole only if it names each of its files. */
  async #unlisted(commit: string): Promise<InCache> {
    const { repo, environment } = this.#access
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
    if (missing.length > 0) throw notInCache(this.#access, spelledPaths(missing), missing.length)
    const { picked } = pickFiles(present, this.#options)
    await this.#cache.checkUnlisted(commit, [...picked])
    return { dir, include: exactly(picked) }
  }

  #fallBackToHub(error: unknown): undefined {
    throwIfAborted(this.#access.signal)
    if (isBadInput(asTensorSwapError(error))) throw error
    this.#access.onWarning(`the team cannot supply ${this.#access.repo}, so the Hub is asked: ${messageOf(error)}`)
  }

  /**
   * Fetches files from the team into a staging folder. Only we write there, so an earlier run's leftovers are replaced.
   */
  async #stage({ root }: CatalogEntry, dir: string, files: RepoFile[]): Promise<void> {
    const { signal, onProgress } = this.#options
    const include = exactly(files.map(({ path }) => path))
    const model = await this.#peer.models.openFiles(this.#peer.catalog.ticketFor(root), { include, signal })
    await model.save(dir, { signal, onProgress, overwrite: true }).finally(() => model.close())
  }
}
