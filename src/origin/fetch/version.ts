// What a fetch needs of a name, whichever origin it is at: its files, a way to read them, and a place to keep them.
import type { FileFilter } from '../../model/api.js'
import type { NeededFile } from '../../store/home/disk-need.js'
import type { FolderLock } from '../../store/lock.js'
import type { HashedSource } from '../../store/source/source.js'
import type { SourceFile } from '../../store/source/source-file.js'
import type { CatalogEntry, RepoFile, RepoTree } from '../../team/catalog-entry.js'
import type { OriginReader } from '../reader.js'

/** The files that a call has picked from one version of a name. */
export interface Version {
  tree: RepoTree
  picked: RepoFile[]
  /** The team's entries for this version. */
  entries: CatalogEntry[]
  /** The revision that was asked for, as the entry of a model that is taken from the team should record it. */
  naming: Partial<CatalogEntry>
  reader: OriginReader
  store: FileStore
  /** Set if the version was made by `add --as`, so that there is no origin to turn to. */
  isTeamOnly?: true
  /** Whether a pull has files in the store, so that the team's model would be a second copy of those. */
  isBesidePull?: boolean
}

/** What reading a version's files takes, wherever they are kept. */
export type ReadableTree = Pick<Version, 'tree' | 'reader'>

/** Puts files in a folder from the team's copy. It resolves to false if the team could not supply them. */
export type Stage = (dir: string, files: RepoFile[]) => Promise<boolean>

interface OpenOptions {
  signal: AbortSignal
  mayWait: boolean
  stage?: Stage
  /** Asks for room for what is staged outside the store's own folder. */
  reserve?(files: NeededFile[]): Promise<() => void>
}

/** Where the picked files are kept: the Hub cache, or a folder. */
export interface FileStore {
  /** Whether it seems to have them all. */
  hasAll(): Promise<boolean>
  /** The files have come some other way, so what an earlier fetch has left of them may go. */
  tidy?(): Promise<void>
  /** Takes the store's lock. Unless it `mayWait`, it resolves to undefined if another fetch has that. */
  open(options: OpenOptions): Promise<OpenStore | undefined>
}

export interface OpenStore {
  /** Where the partial files go. */
  folder: string
  /** Undefined if nothing has to be written. */
  lock: FolderLock | undefined
  /** The picked files that are here, and right. */
  whole: SourceFile[]
  /** The files to fetch. Any that is in neither list has the same contents as one of these. */
  lacking: RepoFile[]
  partialPath(file: RepoFile): string
  /** Where the partial file goes next. */
  keptPath(file: RepoFile): string
  /** The partial file is whole, checked and synced, and its blocks have these hashes. */
  keep(file: RepoFile, digests: Uint8Array): Promise<void>
  /** Call it once every lacking file has been kept. It gives the files their names. */
  finish(): Promise<Stored>
  close(): Promise<void>
}

/** The picked files, in a folder of this machine. */
export interface Stored {
  dir: string
  /** For a snapshot in the Hub cache: globs that match the picked files, and no other file in it. */
  include?: FileFilter['include']
  /** For a folder of their own: the model that they make. */
  source?: HashedSource
}

export interface SaveTo {
  dir: string
  overwrite?: boolean
}
