import { readFile } from 'node:fs/promises'
import { ifPresent, onDisk } from './disk-error.js'
import { writeAtomically } from './durable.js'
import { FORMAT, parseRecord } from './record.js'

/** A JSON file that its one owner rewrites whole. It may hold tickets, so nobody else can read it. */
export class RecordFile {
  readonly path: string
  readonly #beforeWrite: (() => Promise<void>) | undefined
  #stored: Promise<void> = Promise.resolve()

  constructor(path: string, beforeWrite?: () => Promise<void>) {
    this.path = path
    this.#beforeWrite = beforeWrite
  }

  /** Undefined if nothing has been stored. */
  async read(): Promise<Record<string, unknown> | undefined> {
    const text = await onDisk(`read ${this.path}`, () => ifPresent(readFile(this.path, 'utf8')))
    return text === undefined ? undefined : parseRecord(text, this.path)
  }

  /** Writes land in the order of the calls. `fields` is called when the write's turn has come. */
  store(fields: () => object): Promise<void> {
    const write = (): Promise<void> =>
      onDisk(`write ${this.path}`, async () => {
        await this.#beforeWrite?.()
        await writeAtomically(this.path, `${JSON.stringify({ format: FORMAT, ...fields() })}\n`, { mode: 0o600 })
      })
    this.#stored = this.#stored.then(write, write)
    return this.#stored
  }

  /** Resolves once every write has ended. One that failed has told its caller. */
  async settled(): Promise<void> {
    await Promise.allSettled([this.#stored])
  }
}
