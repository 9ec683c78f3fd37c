// A branch or tag in the Hub cache. Python's clients follow it when they are offline, so it must never move to an older
// commit.
import { mkdir, readFile } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { messageOf } from '../../../errors.js'
import { decodeText } from '../../../safetensors/decode-text.js'
import { ifPresent, onDisk } from '../../../store/disk-error.js'
import { writeAtomically } from '../../../store/durable.js'
import type { Home } from '../../../store/home/home.js'
import { cleanValue } from '../../../store/saved-text.js'
import { isHex } from '../../../team/catalog-entry.js'
import type { Resolution } from '../../../team/resolution.js'
import type { RepoAccess } from '../request.js'

export class CachedRef {
  readonly #access: RepoAccess
  readonly #home: Home
  readonly #path: string
  /** What the file held at `read`. */
  #text: string | undefined

  constructor(access: RepoAccess, home: Home, repoFolder: string) {
    this.#access = access
    this.#home = home
    this.#path = join(repoFolder, 'refs', access.revision)
  }

  /** Call it before the Hub is asked. A ref that another program has written has no known time or order. */
  async read(): Promise<Resolution | undefined> {
    const { revision } = this.#access
    if (isHex(revision, 40)) return { commit: revision, resolvedAt: 0 }
    const commit = await this.#readText()
    this.#text = commit
    if (!isHex(commit, 40)) return undefined
    const noted = await this.#home.cachedDigests(`ref:${this.#path}`, commit)
    return noted === undefined ? { commit, resolvedAt: 0 } : JSON.parse(Buffer.from(noted).toString())
  }

  /**
   * Only an answer that the Hub has just given moves the ref, and any other answer can only create it. A ref that has
   * changed since `read` is left alone, because whoever changed it may have asked later. A failure is only a warning.
   */
  async write({ commit, resolvedAt, order }: Resolution, isFromHub: boolean): Promise<void> {
    if (isHex(this.#access.revision, 40)) return
    try {
      const text = await this.#readText()
      if (text !== commit) {
        if (text !== undefined && !(isFromHub && text === this.#text)) return
        await onDisk(`write ${this.#path}`, async () => {
          await mkdir(dirname(this.#path), { recursive: true })
          await writeAtomically(this.#path, commit)
        })
      } else if (!isFromHub) return
      const note = Buffer.from(JSON.stringify({ commit, resolvedAt, order }))
      await this.#home.cacheDigests(`ref:${this.#path}`, commit, note)
    } catch (error) {
      this.#access.onWarning(`where ${this.#access.revision} leads is not kept for offline use: ${messageOf(error)}`)
    }
  }

  async #readText(): Promise<string | undefined> {
    const bytes = await onDisk(`read ${this.#path}`, () => ifPresent(readFile(this.#path)))
    return bytes && cleanValue(decodeText(bytes))
  }
}
