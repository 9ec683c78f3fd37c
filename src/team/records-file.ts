// A daemon's stored team records. Each team's key has a file of its own, so another key neither loses nor applies them.
import { createHash } from 'node:crypto'
import { readdir } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { messageOf, TensorSwapError } from '../errors.js'
import { onDisk } from '../store/disk-error.js'
import { RecordFile } from '../store/record-file.js'
import type { KnownMembers, StoredMember } from './known-members.js'
import { isSignedForTeam, readRecord, type SignedRecord } from './team-record.js'
import { SignedEntry } from './wire.js'

const NAME = /^records(-[0-9a-f]{16})?\.json$/

export class RecordsFile {
  readonly #folder: string
  readonly #teamTag: Uint8Array
  readonly #file: RecordFile

  constructor(folder: string, teamTag: Uint8Array) {
    const hash = createHash('sha256').update('tensorswap/1 records file').update(teamTag).digest('hex')
    this.#folder = folder
    this.#teamTag = teamTag
    this.#file = new RecordFile(
      join(folder, teamTag.length === 0 ? 'records.json' : `records-${hash.slice(0, 16)}.json`),
    )
  }

  /** Gives the records, and puts the members into `members`. */
  async read(members: KnownMembers): Promise<SignedRecord[]> {
    const stored = (await this.#file.read()) ?? { records: [], members: [] }
    try {
      if (!Array.isArray(stored.records) || !Array.isArray(stored.members)) throw new Error('it lacks a list')
      members.load(stored.members)
      const records: SignedRecord[] = []
      for (const text of stored.records) {
        const read = readRecord(SignedEntry.decode(Buffer.from(text, 'base64')))
        if (!read || !(await isSignedForTeam(read.signed, this.#teamTag))) throw new Error('a record does not verify')
        records.push(read)
      }
      return records
    } catch (error) {
      const advice = "move it away, and the team's other daemons will send the records again"
      throw new TensorSwapError('DAMAGED', `${this.#file.path} is damaged: ${messageOf(error)}; ${advice}`)
    }
  }

  /** The files in which the daemon stored records under another key, or under none. */
  async others(): Promise<string[]> {
    const names = await onDisk(`read ${this.#folder}`, () => readdir(this.#folder))
    const others = names.filter((name) => NAME.test(name) && name !== basename(this.#file.path))
    return others.map((name) => join(this.#folder, name))
  }

  store(records: SignedRecord[], members: StoredMember[]): Promise<void> {
    const texts = records.map(({ signed }) => Buffer.from(SignedEntry.encode(signed)).toString('base64'))
    return this.#file.store(() => ({ records: texts, members }))
  }
}
