import { open } from 'node:fs/promises'
import { diskError, ifPresent, onDisk } from './disk-error.js'
import { writeAtomically } from './durable.js'
import { FORMAT, parseRecord, readRecordText } from './record.js'

/** Writes over a file that is at least as long, which takes no new space. Resolves to whether there was such a file. */
async function writeOver(path: string, text: string): Promise<boolean> {
  const file = await ifPresent(open(path, 'r+'))
  try {
    const size = (await file?.stat())?.size ?? 0
    if (file === undefined || size < Buffer.byteLength(text)) return false
    const padded = Buffer.alloc(size, ' ')
    padded.write(text)
    await file.writeFile(padded)
    await file.sync()
    return true
  } finally {
    await file?.close()
  }
}

/** A JSON file that its one owner rewrites whole. It may hold tickets, so nobody else can read it. */
export class RecordFile {
  readonly path: string
  readonly #beforeWrite: (() => Promise<void>) | undefined
  #stored: Promise<void> = Promise.resolve()
  /** What the file holds, where that is known. */
  #text: string | undefined

  constructor(path: string, beforeWrite?: () => Promise<void>) {
    this.path = path
    this.#beforeWrite = beforeWrite
  }

  /** Undefined if nothing has been stored. */
  async read(): Promise<Record<string, unknown> | undefined> {
    this.#text = await onDisk(`read ${this.path}`, () => readRecordText(this.path))
    return this.#text === undefined ? undefined : parseRecord(this.#text, this.path)
  }

  /** Writes land in the order of the calls. `fields` is called when the write's turn has come. */
  store(fields: () => object): Promise<void> {
    const write = (): Promise<void> =>
      onDisk(`write ${this.path}`, () => this.#write(`${JSON.stringify({ format: FORMAT, ...fields() })}\n`))
    this.#stored = this.#stored.then(write, write)
    return this.#stored
  }

  /** Resolves once every write has ended. One that failed has told its caller. */
  async settled(): Promise<void> {
    await Promise.allSettled([this.#stored])
  }

  async #write(text: string): Promise<void> {
    await this.#beforeWrite?.()
    if (text.trimEnd() === this.#text?.trimEnd()) return
    this.#text = undefined
    try {
      await writeAtomically(this.path, text, { mode: 0o600 })
    } catch (error) {
      // A full disk has no room for a second copy, and taking things off a list is how room is made.
      if (diskError(error, 'write').code !== 'DISK_FULL' || !(await writeOver(this.path, text))) throw error
    }
    this.#text = text
  }
}
