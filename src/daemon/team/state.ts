// What a daemon remembers about its team, beside the records: which orders it has taken, and what the members are called.
import { join } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import { spelledAddress } from '../../peer/backend/inputs.js'
import type { TeamRecord } from '../../peer/backend/records.js'
import { RecordFile } from '../../store/record-file.js'
import { RetriedTask } from '../../store/retried-task.js'
import type { Log } from '../log.js'
import type { TeamMember } from './messages.js'

const slotOf = ({ kind, key }: TeamRecord): string => `${kind} ${key}`
const versionOf = ({ number, signer }: TeamRecord): string => `${number} ${signer}`

export class TeamState {
  readonly #peer: Backend
  readonly #file: RecordFile
  readonly #storing: RetriedTask
  /** An order is carried out once. That is why it does not undo a local `rm` at the next start. */
  #taken = new Map<string, string>()
  #names = new Map<string, string>()

  constructor(peer: Backend, folder: string, log: Log) {
    this.#peer = peer
    this.#file = new RecordFile(join(folder, 'team-orders.json'))
    this.#storing = new RetriedTask(
      () => this.#store(),
      ({ code, message }) => log('warning', `${message}; it is tried again later`, { code }),
    )
  }

  get self(): TeamMember {
    const { id, addrs, members } = this.#peer
    return { id, name: members.name, address: addrs.length > 0 ? spelledAddress(addrs[0]) : '', self: true }
  }

  get present(): TeamMember[] {
    return this.#peer.members.present.map(({ id, name, nodeName }) => ({
      id,
      name: nodeName ?? this.#names.get(id),
      address: name,
      self: false,
    }))
  }

  get away(): TeamMember[] {
    return this.#peer.records.away.map(({ id, name }) => ({
      id,
      name: this.#names.get(id),
      address: name,
      self: false,
    }))
  }

  async open(): Promise<void> {
    const { taken = {}, names = {} } = (await this.#file.read()) ?? {}
    this.#taken = this.#mapOf(taken)
    this.#names = this.#mapOf(names)
    this.#peer.members.events.on('named', () => this.#noteNames())
    this.#noteNames()
  }

  isTaken(record: TeamRecord): boolean {
    return this.#taken.get(slotOf(record)) === versionOf(record)
  }

  /** A failure to store it is logged and retried. A record that has been replaced must not undo the taking of the later one. */
  take(record: TeamRecord): Promise<void> {
    const newest = this.#peer.records.get(record.kind, record.key) ?? record
    if (!this.isTaken(newest)) this.#taken.set(slotOf(record), versionOf(record))
    return this.#storing.run()
  }

  async close(): Promise<void> {
    if (this.#storing.isOverdue) await this.#storing.run()
    await this.#storing.idle()
    await this.#storing.stop()
  }

  #mapOf(stored: unknown): Map<string, string> {
    if (typeof stored === 'object' && stored && Object.values(stored).every((each) => typeof each === 'string'))
      return new Map(Object.entries(stored))
    const advice = "move it away, and the team's standing orders are carried out anew"
    throw new TensorSwapError('DAMAGED', `${this.#file.path} is damaged; ${advice}`)
  }

  #noteNames(): void {
    const news = this.present.filter(({ id, name }) => name !== this.#names.get(id))
    for (const { id, name = '' } of news) this.#names.set(id, name)
    if (news.length > 0) void this.#storing.run()
  }

  /** What the records and the list of members no longer have is forgotten here too. */
  #store(): Promise<void> {
    return this.#file.store(() => {
      const { records } = this.#peer
      const slots = new Set([...records.list('add'), ...records.list('rm')].map(slotOf))
      const ids = new Set([...this.present, ...this.away].map(({ id }) => id))
      this.#taken = new Map([...this.#taken].filter(([slot]) => slots.has(slot)))
      this.#names = new Map([...this.#names].filter(([id]) => ids.has(id)))
      return { taken: Object.fromEntries(this.#taken), names: Object.fromEntries(this.#names) }
    })
  }
}
