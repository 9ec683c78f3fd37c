import { createHash, randomBytes } from 'node:crypto'
import { link, mkdir, readFile, rename, rm, writeFile } from 'node:fs/promises'
import { homedir } from 'node:os'
import { dirname, isAbsolute, join } from 'node:path'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { onDisk } from '../disk-error.js'
import { writeAtomically } from '../durable.js'
import { FORMAT, parseRecord, readRecordText } from '../record.js'
import type { Reserve } from './disk-need.js'

const KEY_BYTES = 32
/** What the names in the cache begin with, if they are about one file. */
const FILE_KEYS = ['tensors', 'plain', 'blob']
/** What file systems without hard links answer. */
const NO_HARD_LINKS = ['EPERM', 'EACCES', 'ENOTSUP', 'ENOSYS', 'EINVAL', 'EXDEV', 'EMLINK']

/** A container may run as a user id that has no account. `setting` is what the user can set in place of HOME. */
export function userHome(setting: string): string {
  try {
    return homedir()
  } catch {
    throw new TensorSwapError('BAD_ARGUMENT', `this user has no home folder; set HOME or ${setting}`)
  }
}

export function defaultHome(): string {
  const state = process.env.XDG_STATE_HOME
  if (state !== undefined && isAbsolute(state)) return join(state, 'tensorswap')
  return join(userHome('TENSORSWAP_HOME'), '.local', 'state', 'tensorswap')
}

function sha256Hex(data: string | Uint8Array): string {
  return createHash('sha256').update(data).digest('hex')
}

/** Of several processes that make one file at once, on any hosts, the first wins. */
async function placeIfAbsent(temporary: string, path: string): Promise<void> {
  try {
    await link(temporary, path)
  } catch (error) {
    if (errnoOf(error) === 'EEXIST') return
    // Renaming may replace a key that another process has just made, so it is only for where there is no other way.
    if (!NO_HARD_LINKS.includes(errnoOf(error) ?? '')) throw error
    await rename(temporary, path)
  }
}

/** What a user's processes keep between runs. It has no lock: a key appears whole or not at all, and a cache is checked. */
export class Home {
  readonly path: string
  /** Every download calls this first, wherever it goes. A daemon puts its disk cap here. */
  reserve: Reserve = async () => () => {}

  constructor(path: string) {
    this.path = path
  }

  /** The random key that this home's peer identities are derived from. */
  identitySeed(): Promise<Uint8Array> {
    return this.#key(join(this.path, 'identity.json'), false)
  }

  /** The random key that the secrets of one source's tickets are derived from. */
  sourceKey(source: string, renew: boolean): Promise<Uint8Array> {
    return this.#key(join(this.path, 'secrets', `${sha256Hex(source)}.json`), renew)
  }

  /** A cache that cannot be read or does not check out is the same as none. */
  async cachedDigests(name: string, stamp: string): Promise<Uint8Array | undefined> {
    const bytes = await readFile(this.#cachePath(name)).catch(() => Buffer.alloc(0))
    const digests = bytes.subarray(bytes.indexOf('\n') + 1)
    const heading = bytes.subarray(0, bytes.length - digests.length).toString()
    return heading === cacheHeading(stamp, digests) ? digests : undefined
  }

  /**
   * It is written in place, since a torn file fails its checksum. With no lock, a temporary file that a killed writer
   * left could not be told from one that is being written.
   */
  cacheDigests(name: string, stamp: string, digests: Uint8Array): Promise<void> {
    const bytes = Buffer.concat([Buffer.from(cacheHeading(stamp, digests)), digests])
    return this.#write(this.#cachePath(name), (path) => writeFile(path, bytes, { mode: 0o600 }))
  }

  forgetDigests(name: string): Promise<void> {
    return onDisk(`write to the home ${this.path}`, () => rm(this.#cachePath(name), { force: true }))
  }

  /** Forgets the cached hashes of files that have been deleted, by their real paths. */
  async forgetFiles(paths: string[]): Promise<void> {
    for (const path of paths) await Promise.all(FILE_KEYS.map((key) => this.forgetDigests(`${key}:${path}`)))
  }

  #cachePath(name: string): string {
    return join(this.path, 'hashes', sha256Hex(name))
  }

  async #key(path: string, renew: boolean): Promise<Uint8Array> {
    const read = (): Promise<string | undefined> => onDisk(`read ${path}`, () => readRecordText(path))
    let text = renew ? undefined : await read()
    if (text === undefined) {
      const record = { format: FORMAT, key: randomBytes(KEY_BYTES).toString('hex') }
      const place = renew ? rename : placeIfAbsent
      await this.#write(path, () => writeAtomically(path, `${JSON.stringify(record)}\n`, { mode: 0o600, place }))
      text = await read()
    }
    const { key: hex } = parseRecord(text ?? '', path)
    const key = Buffer.from(typeof hex === 'string' ? hex : '', 'hex')
    if (key.length !== KEY_BYTES) throw new TensorSwapError('DAMAGED', `${path} holds no key; delete it for a new one`)
    return key
  }

  #write(path: string, write: (path: string) => Promise<void>): Promise<void> {
    return onDisk(`write to the home ${this.path}`, async () => {
      await mkdir(dirname(path), { recursive: true, mode: 0o700 })
      await write(path)
    })
  }
}

function cacheHeading(stamp: string, digests: Uint8Array): string {
  return `${JSON.stringify({ format: FORMAT, stamp, sha256: sha256Hex(digests) })}\n`
}
