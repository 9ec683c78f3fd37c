// A file from an origin has no manifest yet that says which of its blocks are right, so the hash of each block that is
// written is kept beside it. Nothing here is synced: a resumed block counts only if it still has that hash.
import { constants } from 'node:fs'
import { open, readFile, rm } from 'node:fs/promises'
import { DIGEST_BYTES } from '../../dag/cut.js'
import { ifPresent } from '../disk-error.js'
import { FORMAT } from '../record.js'

const NUMBER_BYTES = 4
const RECORD_BYTES = NUMBER_BYTES + DIGEST_BYTES
const FLUSH_AFTER_MS = 100

/** A line that names the file's version, and then a record for each block: its place in the file, and its hash. */
export class BlockJournal {
  readonly #path: string
  readonly #heading: Buffer
  #unwritten: Buffer[] = []
  #timer: NodeJS.Timeout | undefined
  #writing: Promise<void> = Promise.resolve()

  constructor(partialPath: string, version: string) {
    this.#path = `${partialPath}.blocks`
    this.#heading = Buffer.from(`${JSON.stringify({ format: FORMAT, version })}\n`)
  }

  /** The latest hash of each block. It is empty if there is no journal of this version. */
  async read(): Promise<Map<number, Buffer>> {
    const bytes = await ifPresent(readFile(this.#path))
    const digests = new Map<number, Buffer>()
    if (!bytes?.subarray(0, this.#heading.length).equals(this.#heading)) return digests
    for (let at = this.#heading.length; at + RECORD_BYTES <= bytes.length; at += RECORD_BYTES)
      digests.set(bytes.readUInt32LE(at), bytes.subarray(at + NUMBER_BYTES, at + RECORD_BYTES))
    return digests
  }

  /** Starts the journal again, with the blocks that are resumed. */
  start(leaves: number[], digests: Uint8Array): Promise<void> {
    return this.#write(constants.O_CREAT | constants.O_TRUNC, [this.#heading, recordsOf(leaves, digests)])
  }

  /** A hash of zeros takes a block back. */
  add(leaves: number[], digests: Uint8Array): void {
    this.#unwritten.push(recordsOf(leaves, digests))
    this.#timer ??= setTimeout(() => this.flush(), FLUSH_AFTER_MS).unref()
  }

  /** A record that cannot be written only costs its block again after a restart. */
  flush(): Promise<void> {
    clearTimeout(this.#timer)
    this.#timer = undefined
    const records = this.#unwritten.splice(0)
    if (records.length > 0)
      this.#writing = this.#writing.then(() => this.#write(constants.O_APPEND, records)).catch(() => {})
    return this.#writing
  }

  async remove(): Promise<void> {
    this.#unwritten = []
    await this.flush()
    await rm(this.#path, { force: true })
  }

  async #write(flags: number, pieces: Buffer[]): Promise<void> {
    const handle = await open(this.#path, constants.O_WRONLY | constants.O_NOFOLLOW | flags)
    await handle.writeFile(Buffer.concat(pieces)).finally(() => handle.close())
  }
}

function recordsOf(leaves: number[], digests: Uint8Array): Buffer {
  const records = Buffer.alloc(leaves.length * RECORD_BYTES)
  for (const [index, leaf] of leaves.entries()) {
    records.writeUInt32LE(leaf, index * RECORD_BYTES)
    records.set(digests.subarray(index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES), index * RECORD_BYTES + NUMBER_BYTES)
  }
  return records
}
