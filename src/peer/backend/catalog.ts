// The Hub repos that a team holds, and the way to the Hub for those that it lacks.
import type { LocateOptions, Origins } from '../../origin/origins.js'
import type { Puller, PullerOptions } from '../../origin/pull/puller.js'
import type { TeamCatalog } from '../../team/catalog.js'
import {
  type CatalogEntry,
  type CatalogFile,
  type LookUp,
  newestAnswer,
  pathsInRoot,
  pathsOffered,
} from '../../team/catalog-entry.js'
import { rootTag } from '../../team/catalog-news.js'
import { SignedEntry } from '../../team/wire.js'

export type { AddedFiles } from '../../origin/hub/version.js'
export type { RepoRefs } from '../../origin/pull/hub-refs.js'
export { NotServed } from '../../origin/pull/not-served.js'
export type { OpenFile, Pull } from '../../origin/pull/pull.js'
export type { PullRecord } from '../../origin/pull/pull-context.js'
export type { FoundRepo } from '../../origin/pull/repo-finder.js'
export { isHex, isWellFormed, type RepoFile } from '../../team/catalog-entry.js'
export { hasValidTimes } from '../../team/resolution.js'
export { type CatalogEntry, type CatalogFile, type LocateOptions, type LookUp, newestAnswer, type Puller, pathsOffered }

/** A catalog entry with its signature, in base64, which is how a daemon stores it. */
export type EntryText = string

/** Tells whether a holder has that file of a root. */
type HasFile = (path: string) => boolean

/** The picked files of a repo are in a model of the team's, which is open until `close`. */
export interface RepoInTeam {
  root: string
  /** It opens the model until `close`, with or without a team. */
  ticket: string
  /** What has just been read from the origin. */
  originBytes: number
  /** Leaves out what the root has beyond the pick. */
  exclude: string[]
  /** Set if the files have just been saved to this folder from S3, so that no other member may have them yet. */
  dir?: string
  /** The entry for a holder of some of the files. Undefined if it has none. */
  entryFor(hasFile: HasFile): Promise<EntryText | undefined>
  close(): Promise<void>
}

/** The picked files of a repo are in a snapshot in the Hub cache. */
export interface RepoInCache {
  dir: string
  /** Takes the pick out of the snapshot. */
  include: string[]
  /** What has just been read from the Hub. */
  originBytes: number
  /** The branches and tags that led to the snapshot. */
  refs: string[]
  /** The entry for the pick, once this peer shares it under `root`. Undefined if nothing says what the repo holds. */
  entryFor(root: string): Promise<EntryText | undefined>
}

/** The mirror asks for an entry's text with every request, and it may have megabytes. */
const texts = new WeakMap<SignedEntry, EntryText>()

function textOf(signed: SignedEntry): EntryText {
  const text = texts.get(signed) ?? Buffer.from(SignedEntry.encode(signed)).toString('base64')
  texts.set(signed, text)
  return text
}

function decodeEntry(text: EntryText): SignedEntry {
  return SignedEntry.decode(Buffer.from(text, 'base64'))
}

/** The JSON of the `CatalogEntry` in the text. It throws if the text is damaged, but does not check the signature. */
export function entryJson(text: EntryText): string {
  return Buffer.from(decodeEntry(text).body).toString()
}

export class TeamRepos {
  readonly #catalog: TeamCatalog
  readonly #origins: () => Promise<Origins>
  readonly #waitMs: number

  constructor(catalog: TeamCatalog, origins: () => Promise<Origins>, waitMs: number) {
    this.#catalog = catalog
    this.#origins = origins
    this.#waitMs = waitMs
  }

  /** Changes when a look-up may give something new. */
  get version(): number {
    return this.#catalog.version
  }

  /** Asks this peer's entries and the team's, and never the Hub. */
  lookUp(repo: string, revision: string, signal?: AbortSignal): Promise<LookUp> {
    return this.#catalog.lookUp(repo, revision, signal)
  }

  /** The entries of which this peer is a holder. */
  get listed(): CatalogEntry[] {
    return this.#catalog.listed
  }

  /** The commits of a repo that the team holds. Like a look-up, it brings the team's newest records of the branch. */
  commitsOf(repo: string, branch: string): Promise<string[]> {
    return this.#catalog.commitsOf(repo, branch)
  }

  async sign(entry: CatalogEntry): Promise<EntryText> {
    return textOf(this.#catalog.signedOf(entry) ?? (await this.#catalog.sign(entry)))
  }

  /** The team's ticket for a root of the catalog, with the holders that are known. */
  ticketFor(root: string): string {
    return this.#catalog.ticketFor(root)
  }

  /** An entry that was looked up, as its maker signed it. Undefined if no member that can be asked lists it now. */
  async textOf(entry: CatalogEntry): Promise<EntryText | undefined> {
    if (this.#catalog.signedOf(entry) === undefined) await this.lookUp(entry.repo, entry.commit)
    const signed = this.#catalog.signedOf(entry)
    return signed && textOf(signed)
  }

  /**
   * The team's entries of a root, newest first, as they are true of a holder of some of its files. Every add of a repo
   * makes an entry, so only the newest for each name is given. Where the team has none, the `ticket`'s peers are asked.
   */
  async entriesFor(root: string, hasFile: HasFile, limit: number, ticket?: string): Promise<EntryText[]> {
    const all = await this.#catalog.entriesOf(root, ticket)
    const names = all.map(({ repo, commit, refs }) => [repo, commit, ...refs].join(' '))
    const entries = all.filter((_, index) => names.indexOf(names[index]) === index).slice(0, limit)
    const held = await Promise.all(entries.map((entry) => this.#asHeld(entry, hasFile)))
    return held.filter((text) => text !== undefined)
  }

  /** Names this peer as a holder of the entries until `withdraw`. Those of another team are passed over. */
  async list(entries: EntryText[]): Promise<{ hasForeign: boolean; withdraw(): void }> {
    const undo = await Promise.all(entries.map((text) => this.#catalog.list(decodeEntry(text))))
    const withdraw = (): void => {
      for (const unlist of undo) unlist?.()
    }
    return { hasForeign: undo.includes(undefined), withdraw }
  }

  /** Until a daemon calls this, its answers to the team say that they may be incomplete. */
  finishLoading(): void {
    this.#catalog.isLoading = false
  }

  /** Calls the listener whenever a member has listed entries, with a test for whether one of them names a root. */
  onListed(listener: (isNamed: (root: string) => boolean) => void): void {
    this.#catalog.events.on('news', (tags) => {
      const listed = new Set(tags)
      listener((root) => listed.has(rootTag(root)))
    })
  }

  /** Finds the picked files of an `hf://` or `s3://` name on this machine or in the team, or else downloads them. */
  async locate(name: string, options: LocateOptions): Promise<RepoInTeam | RepoInCache> {
    const origins = await this.#origins()
    const found = await origins.locate(name, options)
    if ('model' in found) {
      const { entry, exclude, model } = found
      const entryFor: RepoInTeam['entryFor'] = (hasFile) => this.#asHeld(entry, hasFile)
      const { root } = entry
      return { root, ticket: this.ticketFor(root), exclude, originBytes: 0, entryFor, close: () => model.close() }
    }
    const { dir, include = [], source, tree, arrived } = found
    const { originBytes } = arrived
    if (source !== undefined && tree !== undefined) {
      const { root, ticket, close } = await origins.shareStored(found, {})
      const files = tree.files.map((file) => ({ ...file, held: source.manifest.file(file.path) !== undefined }))
      const entryFor: RepoInTeam['entryFor'] = (hasFile) => this.#asHeld({ ...tree, root, files }, hasFile)
      return { root, ticket, dir, exclude: [], originBytes, entryFor, close }
    }
    const entryFor: RepoInCache['entryFor'] = async (root) => tree && textOf(await origins.signEntry(tree, root))
    return { dir, include: [...include], refs: tree?.refs ?? [], originBytes, entryFor }
  }

  /** Gets the picked files into the Hub cache or a folder of their own, even if the team has them, and gives that path. */
  async download(name: string, options: LocateOptions): Promise<string> {
    return (await (await this.#origins()).download(name, options)).dir
  }

  /** What fetches files for a daemon's mirror. */
  async puller(options: PullerOptions): Promise<Puller> {
    return (await this.#origins()).puller(options)
  }

  /** Asks the Hub or S3 once which version a name leads to. It downloads nothing. */
  async askHub(name: string, signal: AbortSignal): Promise<{ endpoint: string; commit: string }> {
    return (await this.#origins()).ask(name, { signal, timeoutMs: this.#waitMs })
  }

  async #asHeld(entry: CatalogEntry, hasFile: HasFile): Promise<EntryText | undefined> {
    const paths = pathsInRoot(entry)
    const lacks = paths.filter((path) => !hasFile(path))
    if (lacks.length === paths.length) return undefined
    const held = { ...entry, lacks: lacks.length > 0 ? lacks : undefined, isPulled: undefined }
    return textOf((!entry.isPulled && this.#catalog.signedOf(held)) || (await this.#catalog.sign(held)))
  }
}
