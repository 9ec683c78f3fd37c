// Remembers the files of which a client may have wrong bytes, so that such a client is never allowed to resume.
import { mkdir, readdir, rm, writeFile } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { errnoOf } from '../errors.js'
import { syncFolder } from '../store/durable.js'

interface OpenNote {
  stored: Promise<void>
  /** One for each download that has sent bytes whose check has not ended. None of them rejects. */
  checks: Set<Promise<void>>
}

/**
 * A note is an empty file, named for the Hub's hash. It is stored before a file's first unchecked byte leaves, and
 * removed once all such bytes have proved right. So a note that outlives its check, or the daemon, marks a doubtful
 * file. That lasts for good, because a client may resume at any later time.
 */
export class UncheckedFiles {
  readonly #folder: string
  readonly #doubtful: Set<string>
  readonly #open = new Map<string, OpenNote>()
  /** Changes to the folder are made in order, or the removal of a note could overtake the next one for its file. */
  #lastChange: Promise<unknown> = Promise.resolve()

  private constructor(folder: string, doubtful: string[]) {
    this.#folder = folder
    this.#doubtful = new Set(doubtful)
  }

  static async load(folder: string): Promise<UncheckedFiles> {
    const names = await readdir(folder).catch((error) => {
      if (errnoOf(error) !== 'ENOENT') throw error
      return []
    })
    return new UncheckedFiles(folder, names)
  }

  isDoubtful(hash: string): boolean {
    return this.#doubtful.has(hash)
  }

  /** Resolves once the bytes of the file that have been sent so far are known to be right, or the file is doubtful. */
  async settled(hash: string): Promise<void> {
    await Promise.all(this.#open.get(hash)?.checks ?? [])
  }

  /** Resolves once the note would outlast a crash. `checked` tells whether the bytes that are to be sent were right. */
  note(hash: string, checked: Promise<void>): Promise<void> {
    const note = this.#open.get(hash) ?? { stored: this.#inOrder(() => this.#store(hash)), checks: new Set() }
    this.#open.set(hash, note)
    const check: Promise<void> = checked
      .catch(() => void this.#doubtful.add(hash))
      .then(() => {
        note.checks.delete(check)
        if (note.checks.size === 0) this.#close(hash)
      })
    note.checks.add(check)
    return note.stored
  }

  #close(hash: string): void {
    this.#open.delete(hash)
    if (this.#doubtful.has(hash)) return
    // A note that cannot be removed only makes clients start again where they could have resumed.
    this.#inOrder(() => rm(join(this.#folder, hash), { force: true })).catch(() => {})
  }

  async #store(hash: string): Promise<void> {
    await mkdir(this.#folder, { recursive: true })
    await writeFile(join(this.#folder, hash), '', { flush: true })
    await Promise.all([syncFolder(this.#folder), syncFolder(dirname(this.#folder))])
  }

  #inOrder(change: () => Promise<void>): Promise<void> {
    const made = this.#lastChange.then(change, change)
    this.#lastChange = made
    return made
  }
}
