// The folders that Python's `snapshot` fills. Each is a fetched folder with one more record.
import { createHash } from 'node:crypto'
import { mkdir } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError } from '../errors.js'
import { ifPresent, onDisk } from './disk-error.js'
import { removeIfEmpty } from './empty-folder.js'
import { STATE_FOLDER } from './fetched/folder-state.js'
import { stampsOf } from './fetched/unchanged.js'
import type { Home } from './home/home.js'
import { FolderLock, type LockOptions } from './lock.js'
import { unlessWrong } from './record.js'
import { RecordFile } from './record-file.js'
import { watchWrites } from './stamp.js'

/** The folder in the home that holds the snapshots for which the caller has named no other. */
export const SNAPSHOTS_FOLDER = 'snapshots'

const MAX_LABEL_CHARS = 64
const HASH_CHARS = 16
const MAX_LOCK_TRIES = 100

interface SnapshotRecord {
  root: string
  /** Stands for the choice of files. */
  pick: string
  /** For a snapshot without weights: the model that has them, which may be a ticket. */
  model?: string
  /** The stamps that the files had when they were known to be right. There are none where a write may leave no mark. */
  stamps?: string[]
}

function shortHash(text: string): string {
  return createHash('sha256').update(text).digest('hex').slice(0, HASH_CHARS)
}

function isUnwritable(error: unknown): boolean {
  return ['PERMISSION_DENIED', 'DISK_FULL'].includes(asTensorSwapError(error).code)
}

export class SnapshotFolder {
  readonly path: string
  readonly #file: RecordFile

  constructor(path: string) {
    this.path = path
    this.#file = new RecordFile(join(path, STATE_FOLDER, 'snapshot.json'))
  }

  /** `identity` is what the label does not say of the contents. */
  static inHome(home: Home, label: string, identity: string[]): SnapshotFolder {
    const name = label.replace(/\W+/g, '-').slice(-MAX_LABEL_CHARS)
    const suffix = identity.length === 0 ? '' : `-${shortHash(JSON.stringify(identity))}`
    return new SnapshotFolder(join(home.path, SNAPSHOTS_FOLDER, name + suffix))
  }

  async modelOf(root: string): Promise<string | undefined> {
    const record = await this.#read()
    return record?.root === root && typeof record.model === 'string' ? record.model : undefined
  }

  /** Whether an earlier call has left this very snapshot here, and nothing has touched it since. It hashes nothing. */
  async has(root: string, pick: string, model: string | undefined): Promise<boolean> {
    const record = await this.#read()
    if (record?.root !== root || record.pick !== pick || record.model !== model) return false
    const { stamps } = record
    if (!Array.isArray(stamps) || stamps.length === 0) return false
    const names = stamps.map((stamp) => String(stamp).replace(/^\S* /, ''))
    // A folder that cannot be read is left to the fetch, which says what is wrong with it.
    const now = await stampsOf(this.path, names).catch(() => [])
    return stamps.every((stamp, index) => stamp !== '' && stamp === now[index])
  }

  /** Call it once the files have been verified. */
  async record(root: string, pick: string, model: string | undefined, files: string[]): Promise<void> {
    const isWatched = await onDisk(`read ${this.path}`, () => watchWrites(this.path))
    // The folder's own stamp shows a new file, which a loader might take in place of the weights.
    const stamps = isWatched ? await stampsOf(this.path, ['.', `${STATE_FOLDER}/state.json`, ...files]) : undefined
    try {
      await this.#file.store((): SnapshotRecord => ({ root, pick, model, stamps }))
    } catch (error) {
      // With the weights in the folder, the record only saves time.
      if (model !== undefined || !(isUnwritable(error) || asTensorSwapError(error).code === 'NOT_FOUND')) throw error
    }
  }

  #read(): Promise<Partial<SnapshotRecord> | undefined> {
    // Another user's record is private.
    return unlessWrong(this.#file.read()).catch((error) => (isUnwritable(error) ? undefined : Promise.reject(error)))
  }
}

/** Runs `work` once no other call in this home has the key. In a home that cannot be written, it runs at once. */
export async function takingTurns<Result>(
  home: Home,
  key: string,
  options: Omit<LockOptions, 'onWait'>,
  work: () => Promise<Result>,
): Promise<Result> {
  const folder = join(home.path, 'locks', shortHash(key))
  const lock = new FolderLock(folder)
  const acquire = async (): Promise<true> => {
    await mkdir(folder, { recursive: true, mode: 0o700 })
    await lock.acquire({ ...options, onWait: () => {} })
    return true
  }
  try {
    await onDisk(`write to ${folder}`, async () => {
      // A holder that leaves takes the folder with it. Node gives the same error for a read-only disk.
      for (let tries = 0; tries < MAX_LOCK_TRIES; tries++) if (await ifPresent(acquire())) return
    })
  } catch (error) {
    if (!isUnwritable(error)) throw error
  }
  try {
    return await work()
  } finally {
    await lock.release()
    // An empty folder that stays does no harm.
    await removeIfEmpty(folder).catch(() => {})
  }
}
