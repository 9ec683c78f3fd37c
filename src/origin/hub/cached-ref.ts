// A branch or tag in the Hub cache. Python's clients follow it when they are offline, so it must never go back.
import { mkdir, readFile } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { messageOf } from '../../errors.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { writeAtomically } from '../../store/durable.js'
import type { Home } from '../../store/home/home.js'
import { cleanValue, decodeText } from '../../store/saved-text.js'
import { isHex } from '../../team/catalog-entry.js'
import type { Resolution } from '../../team/resolution.js'
import type { HubCall } from './request.js'

export class CachedRef {
  readonly #call: HubCall
  readonly #home: Home
  readonly #path: string
  /** What the file held at `read`. */
  #text: string | undefined

  constructor(call: HubCall, home: Home, repoFolder: string) {
    this.#call = call
    this.#home = home
    this.#path = join(repoFolder, 'refs', call.revision)
  }

  /** Call it before the Hub is asked. A ref that another program has written has no known time or order. */
  async read(): Promise<Resolution | undefined> {
    const { revision } = this.#call
    if (isHex(revision, 40)) return { commit: revision, resolvedAt: 0 }
    const commit = await this.#readText()
    this.#text = commit
    if (!isHex(commit, 40)) return undefined
    const noted = await this.#home.cachedDigests(`ref:${this.#path}`, commit)
    return noted === undefined ? { commit, resolvedAt: 0 } : JSON.parse(Buffer.from(noted).toString())
  }

  /**
   * Only an answer that the Hub has just given moves the ref; any other may merely create it. One that has changed since
   * `read` stays too, because whoever changed it may have asked later. The files are whole even if this fails.
   */
  async write({ commit, resolvedAt, order }: Resolution, isFromHub: boolean): Promise<void> {
    if (isHex(this.#call.revision, 40)) return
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
      this.#call.onWarning(`where ${this.#call.revision} leads is not kept for offline use: ${messageOf(error)}`)
    }
  }

  async #readText(): Promise<string | undefined> {
    const bytes = await onDisk(`read ${this.#path}`, () => ifPresent(readFile(this.#path)))
    return bytes && cleanValue(decodeText(bytes))
  }
}
