// Decides where the files of an hf:// or s3:// name come from, and gets them: this machine, the team, or the origin.
import { asTensorSwapError, isBadInput, messageOf, throwIfAborted } from '../errors.js'
import type { CallOptions, FileFilter, OpenOptions } from '../model/api.js'
import type { OpenModel } from '../model/model.js'
import { parseTicket } from '../session/ticket.js'
import { NOTHING_ARRIVED } from '../swarm/arrived.js'
import {
  type CatalogEntry,
  offerKey,
  pathsInRoot,
  pathsOffered,
  type RepoFile,
  type RepoTree,
} from '../team/catalog-entry.js'
import { type Downloaded, type DownloadOptions, download, type FetchingPeer } from './fetch/download.js'
import { isNoRoute } from './fetch/membership.js'
import type { SavingPeer } from './fetch/save-parts.js'
import type { SaveTo, Stage, Stored, Version } from './fetch/version.js'
import type { TeamAccess } from './hub/resolve.js'
import { type HubVersionOptions, hubVersion } from './hub/version.js'
import { exactly } from './pick.js'
import { nameAt, namedAs, type ResolvedName, resolvedNameOf } from './resolved-name.js'
import { isS3Name } from './s3/name.js'

/** What a locator needs of the peer. */
export type LocatingPeer = TeamAccess &
  FetchingPeer &
  SavingPeer & {
    /** Where a model from S3 is kept if the caller names no folder. */
    originsFolder: string
  }

export interface LocateOptions
  extends FileFilter,
    CallOptions,
    Pick<DownloadOptions, 'reserve'>,
    Pick<HubVersionOptions, 'joinPull' | 'onReused'> {
  signal: AbortSignal
  /** A glob that narrows the pick. Unlike `include`, it still leaves out other forms of the same weights. */
  within?: string
  /** Earlier picks, whose files are taken too. */
  also?: FileFilter[]
  /** Leaves out weights in every format, and a trainer's state. */
  withoutWeights?: boolean
  refresh?: boolean
  /** Uses no token and no AWS credential, and takes from the Hub cache only what the Hub gives to anyone. */
  isAnonymous?: boolean
  /** What the name meant to another member. That version is taken, whatever the name means now. */
  resolved?: ResolvedName
  /** Is told what the name means, before any file is fetched. */
  onResolved?(resolved: ResolvedName): void
  /** The folder that the caller will save all the picked files to. They are then written there as they arrive. */
  saveTo?: SaveTo
  /** It is told of warnings in place of the peer's handler. */
  onWarning?(message: string): void
}

/** The picked files are on this machine. */
export interface OnDisk extends Downloaded {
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

/** Opens a version that is neither here nor in the team, without downloading it. */
export type OpenEarly<Opened> = (version: Version, isSupplied: (entry: CatalogEntry) => boolean) => Promise<Opened>

function offeredBy(entry: CatalogEntry, files: RepoFile[]): RepoFile[] {
  const offered = pathsOffered(entry)
  return files.filter(({ path }) => offered.has(path))
}

/** One look-up of a name. */
export class Locator {
  readonly #peer: LocatingPeer
  readonly #name: string
  readonly #options: LocateOptions & { onWarning(message: string): void }
  /** The team's entries that have failed to supply the files, by `offerKey`. */
  readonly #tried = new Set<string>()

  constructor(peer: LocatingPeer, name: string, options: LocateOptions) {
    this.#peer = peer
    this.#name = name
    this.#options = { ...options, onWarning: options.onWarning ?? peer.settings.onWarning }
  }

  /** Gets the picked files onto this machine, from the team if it has them. */
  onDisk(): Promise<OnDisk> {
    return this.#locate((version, covering) => this.#download(version, covering && this.#stageFrom(version, covering)))
  }

  /** The same, except that if the team has files that are not here, its model is opened with `options` instead. */
  onDiskOrInTeam<Early = never>(options: OpenOptions, openEarly?: OpenEarly<Early>): Promise<OnDisk | InTeam | Early> {
    return this.#locate(async (version, covering) => {
      const filled = covering && version.isBesidePull && (await this.#fillFrom(version, covering))
      if (filled) return filled
      const inTeam = covering && (await this.#openInTeam(version, covering, options))
      if (inTeam !== undefined) return inTeam
      if (openEarly === undefined || (await version.store.hasAll())) return this.#download(version)
      return openEarly(version, (entry) => this.#supplies(version, entry))
    })
  }

  async #locate<Found>(get: (version: Version, covering?: CatalogEntry) => Promise<Found>): Promise<OnDisk | Found> {
    const { signal, onWarning } = this.#options
    const found = await this.#resolve()
    if (!('tree' in found)) return { ...found, arrived: NOTHING_ARRIVED }
    const version = namedAs(found, this.#options.resolved)
    this.#options.onResolved?.(resolvedNameOf(version))
    const { tree, entries, store, reader } = version
    try {
      const needsTeam = entries.length > 0 && !(await store.hasAll())
      const covering = needsTeam ? this.#covering(version, entries) : undefined
      if (needsTeam && covering === undefined)
        onWarning(`no one add of ${tree.repo} in the team has all the picked files, so ${reader.name} is asked`)
      return await get(version, covering).catch(async (error) => {
        if (!isNoRoute(error) || this.#peer.settings.secretFile === undefined) throw error
        // The members that this one was fetching with may have finished, and list the model under its root by now.
        const later = this.#covering(version, (await this.#peer.catalog.lookUp(tree.repo, tree.commit, signal)).entries)
        if (later === undefined) throw error
        return get(version, later)
      })
    } finally {
      reader.close()
    }
  }

  async #resolve(): Promise<Version | Stored> {
    if (!isS3Name(this.#name)) return hubVersion(this.#peer, nameAt(this.#name, this.#options.resolved), this.#options)
    const { s3Version } = await import('./s3/version.js')
    return s3Version(this.#peer, this.#name, this.#options)
  }

  #supplies({ picked }: Version, entry: CatalogEntry): boolean {
    const offered = pathsOffered(entry)
    return !this.#tried.has(offerKey(entry)) && picked.every(({ path }) => offered.has(path))
  }

  /** The entry with the fewest files that offers all of the pick. */
  #covering(version: Version, entries: CatalogEntry[]): CatalogEntry | undefined {
    const covering = entries.filter((entry) => this.#supplies(version, entry))
    return covering.sort((a, b) => pathsInRoot(a).length - pathsInRoot(b).length)[0]
  }

  async #download(version: Version, stage?: Stage): Promise<OnDisk> {
    const isSupplied = (entry: CatalogEntry): boolean => this.#supplies(version, entry)
    const options = { ...this.#options, stage: stage ?? (await this.#stageFromPull(version)), isSupplied }
    return { ...(await download(this.#peer, version, options)), tree: version.tree }
  }

  /** Undefined if the store is closed to a fetch with no credentials, or the Hub is needed and is away. */
  #fillFrom(version: Version, entry: CatalogEntry): Promise<OnDisk | undefined> {
    return this.#download(version, this.#stageFrom(version, entry)).catch((error) => {
      throwIfAborted(this.#options.signal)
      if (asTensorSwapError(error).code === 'OVER_DISK_CAP') throw error
      return undefined
    })
  }

  /** A pull has only what its clients asked for, so it seldom covers a pick. It often has the weights, though. */
  async #stageFromPull(version: Version): Promise<Stage | undefined> {
    const { catalog, settings } = this.#peer
    const { tree, picked } = version
    const hasTeam = settings.secretFile !== undefined
    const { entries } = hasTeam ? version : await catalog.lookUp(tree.repo, tree.commit, this.#options.signal)
    const bytesIn = (entry: CatalogEntry): number => offeredBy(entry, picked).reduce((sum, { size }) => sum + size, 0)
    const pulls = entries.filter((entry) => entry.isPulled && !this.#tried.has(offerKey(entry)) && bytesIn(entry) > 0)
    const [fullest] = pulls.sort((a, b) => bytesIn(b) - bytesIn(a))
    return fullest && this.#stageFrom(version, fullest)
  }

  #open({ root }: CatalogEntry, options: OpenOptions): Promise<OpenModel> {
    const { models, catalog, swarms } = this.#peer
    const ticket = parseTicket(catalog.ticketFor(root))
    // With no team, the entry is that of a pull of this peer's.
    return models.open(
      { ...ticket, secret: ticket.secret ?? swarms.localSecret(ticket.root) },
      { ...options, signal: this.#options.signal },
    )
  }

  async #openInTeam(version: Version, entry: CatalogEntry, options: OpenOptions): Promise<InTeam | undefined> {
    const picked = new Set(version.picked.map(({ path }) => path))
    const exclude = exactly(pathsInRoot(entry).filter((path) => !picked.has(path)))
    const opening = this.#open(entry, { ...options, exclude: [...(options.exclude ?? []), ...exclude] })
    const model = await opening.catch((error) => this.#fallBack(version, entry, error))
    if (model !== undefined) await version.store.tidy?.()
    return model && { entry: { ...entry, ...version.naming }, exclude, model }
  }

  /** Only we write in the folder that is staged to, so an earlier run's leftovers are replaced. */
  #stageFrom(version: Version, entry: CatalogEntry): Stage {
    const { signal, onProgress } = this.#options
    return async (dir, wanted) => {
      const files = offeredBy(entry, wanted)
      if (files.length === 0) return false
      try {
        const model = await this.#open(entry, { include: exactly(files.map(({ path }) => path)) })
        await model.save(dir, { signal, onProgress, overwrite: true }).finally(() => model.close())
        return files.length === wanted.length
      } catch (error) {
        return this.#fallBack(version, entry, error) ?? false
      }
    }
  }

  #fallBack({ tree, reader, isTeamOnly }: Version, entry: CatalogEntry, error: unknown): undefined {
    throwIfAborted(this.#options.signal)
    if (isTeamOnly || isBadInput(asTensorSwapError(error))) throw error
    this.#tried.add(offerKey(entry))
    this.#options.onWarning(`the team cannot supply ${tree.repo}, so ${reader.name} is asked: ${messageOf(error)}`)
  }
}
