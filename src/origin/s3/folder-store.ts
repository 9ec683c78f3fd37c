// Keeps the files of an S3 prefix in an ordinary fetched folder, so that they are on the disk once.
import { createHash } from 'node:crypto'
import { join, resolve } from 'node:path'
import { BLOCK_BYTES, blockLengths } from '../../dag/cut.js'
import { noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { onDisk } from '../../store/disk-error.js'
import { writeAtomically } from '../../store/durable.js'
import { partPath, STATE_FOLDER } from '../../store/fetched/folder-state.js'
import { pMapDrained } from '../../store/file-batches.js'
import { BlockJournal } from '../../store/partial/block-journal.js'
import { PartsFolder } from '../../store/partial/parts-folder.js'
import { statsAt } from '../../store/paths.js'
import { FORMAT, parseRecord, readRecordText, unlessWrong } from '../../store/record.js'
import { readFileHeads } from '../../store/source/file-heads.js'
import { hashFiles, readModel } from '../../store/source/source.js'
import { NOTHING_ARRIVED } from '../../swarm/arrived.js'
import { type RepoFile, versionOf } from '../../team/catalog-entry.js'
import type { WorkerPool } from '../../worker/pool.js'
import { type SavingPeer, saveParts } from '../fetch/save-parts.js'
import type { FileStore, OpenStore, SaveTo, Stored } from '../fetch/version.js'
import { fieldsOf } from '../hub/repo.js'

export interface FolderStoreOptions {
  peer: SavingPeer & { pool: WorkerPool; settings: { timeoutMs: number } }
  repo: string
  files: RepoFile[]
  /** Whether the caller's globs take a path. A shard that they leave out is not missed. */
  isWanted(path: string): boolean
  saveTo: SaveTo
  onWarning(message: string): void
}

/** For each file, the ETag that it was read at and the SHA-256 of its blocks' hashes. */
type Notes = Map<string, { etag: string; blocks: string }>

function fingerprintOf(digests: Uint8Array): string {
  return createHash('sha256').update(digests).digest('hex')
}

/** An ETag cannot be computed from a file, so the folder's `origin.json` says which contents each stood for. */
export class FolderStore implements FileStore {
  readonly #options: FolderStoreOptions
  readonly #dir: string
  readonly #notesPath: string

  constructor(options: FolderStoreOptions) {
    this.#options = options
    this.#dir = resolve(options.saveTo.dir)
    this.#notesPath = join(this.#dir, STATE_FOLDER, 'origin.json')
  }

  async hasAll(): Promise<boolean> {
    return (await this.#likelyWhole(await this.#readNotes())).length === this.#options.files.length
  }

  /** About how much of the files an earlier fetch has left here. A folder with some other version counts as empty. */
  async heldBytes(): Promise<number> {
    const { files } = this.#options
    const notes = await this.#readNotes()
    if (notes.size > 0) {
      const isWhole = (await this.#likelyWhole(notes)).length === files.length
      return isWhole ? files.reduce((sum, { size }) => sum + size, 0) : 0
    }
    const journalOf = (file: RepoFile): BlockJournal =>
      new BlockJournal(partPath(this.#dir, file.path), versionOf(file))
    const large = files.filter(({ size }) => size > BLOCK_BYTES)
    const noted = await onDisk(`read ${this.#dir}`, () => pMapDrained(large, (file) => journalOf(file).read()))
    return noted.reduce((sum, { size }) => sum + size * BLOCK_BYTES, 0)
  }

  open({ signal, mayWait, stage }: Parameters<FileStore['open']>[0]): Promise<OpenStore | undefined> {
    const { peer, files, repo, onWarning } = this.#options
    return onDisk(`write to ${this.#dir}`, async () => {
      if (await stage?.(this.#dir, files)) return this.#opened(undefined, new Map(), files, signal)
      // A folder that has it all may be read-only, and needs no lock.
      const checked = await this.#readNotes()
      const whole = (await this.hasAll()) ? await this.#whole(checked, signal) : []
      if (whole.length === files.length) return this.#opened(undefined, checked, whole, signal)
      const onWait = (who: string): void => onWarning(`waiting for ${who}, which is downloading ${repo}`)
      const waiting = mayWait ? { signal, timeoutMs: peer.settings.timeoutMs, onWait } : undefined
      const parts = await PartsFolder.open(this.#dir, waiting)
      try {
        const notes = await this.#readNotes()
        return parts && this.#opened(parts, notes, await this.#whole(notes, signal), signal)
      } catch (error) {
        await parts?.close()
        throw error
      }
    })
  }

  #opened(parts: PartsFolder | undefined, notes: Notes, whole: RepoFile[], signal: AbortSignal): OpenStore {
    const { peer, files, repo, saveTo, isWanted, onWarning } = this.#options
    const isWhole = new Set(whole)
    const keptPath = ({ path }: RepoFile): string => join(this.#dir, path)
    const partialPath = ({ path }: RepoFile): string => (parts as PartsFolder).partOf(path)
    const lacking = files.filter((file) => !isWhole.has(file))
    let closing: Promise<void> | undefined
    const close = (): Promise<void> => {
      closing ??= Promise.resolve(parts?.close())
      return closing
    }
    const finish = async (): Promise<Stored> => {
      const listed = files.map((file) => ({
        name: file.path,
        path: (isWhole.has(file) ? keptPath : partialPath)(file),
      }))
      const { manifest } = await readModel(repo, listed, { hasher: peer.pool, signal, isWanted, onWarning })
      await parts?.lock.check()
      const record = { format: FORMAT, name: repo, files: Object.fromEntries(notes) }
      if (lacking.length > 0) await writeAtomically(this.#notesPath, `${JSON.stringify(record)}\n`)
      await close()
      const arrived = { ...NOTHING_ARRIVED, fetchedBytes: manifest.totalBytes }
      const { source } = await saveParts(peer, manifest, { ...saveTo, dir: this.#dir }, { signal, arrived, onWarning })
      return { dir: this.#dir, source }
    }
    return {
      folder: this.#dir,
      lock: parts?.lock,
      whole: whole.map((file) => ({ name: file.path, path: keptPath(file) })),
      lacking,
      partialPath,
      keptPath,
      keep: async (file, digests) =>
        void notes.set(file.path, { etag: versionOf(file), blocks: fingerprintOf(digests) }),
      finish: () => onDisk(`write to ${this.#dir}`, finish),
      close,
    }
  }

  /** Notes that are damaged, or about another prefix, only cost a download. */
  #readNotes(): Promise<Notes> {
    const path = this.#notesPath
    return onDisk(`read ${path}`, async () => {
      const text = await readRecordText(path)
      const record = text === undefined ? undefined : await unlessWrong((async () => parseRecord(text, path))())
      const rows = record?.name === this.#options.repo ? Object.entries(fieldsOf(record.files)) : []
      return new Map(rows.map(([name, note]) => [name, fieldsOf(note)])) as Notes
    })
  }

  async #likelyWhole(notes: Notes): Promise<RepoFile[]> {
    const noted = this.#options.files.filter((file) => notes.get(file.path)?.etag === versionOf(file))
    const stats = await onDisk(`read ${this.#dir}`, () => pMapDrained(noted, ({ path }) => statsAt(this.#dir, path)))
    return noted.filter(({ size }, index) => stats[index]?.isFile() && Number(stats[index].size) === size)
  }

  /** The files that still have the contents that were read at their present ETags. */
  async #whole(notes: Notes, signal: AbortSignal): Promise<RepoFile[]> {
    const { peer, onWarning } = this.#options
    const likely = await this.#likelyWhole(notes)
    const heads = await readFileHeads(likely.map(({ path }) => ({ name: path, path: join(this.#dir, path) })))
    const hashed = await hashFiles(heads, { hasher: peer.pool, signal, onWarning })
    for (const [index, { parts, digests }] of hashed.entries())
      noteFreshHashes(heads[index].stamp, blockLengths(parts), digests)
    return likely.filter(({ path }, index) => notes.get(path)?.blocks === fingerprintOf(hashed[index].digests))
  }
}
