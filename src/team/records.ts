import { createHash } from 'node:crypto'
import { EventEmitter } from 'node:events'
import type { PrivateKey } from '@libp2p/interface'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import type { Session } from '../session/admission.js'
import type { MeshPeer } from '../session/mesh.js'
import { RetriedTask } from '../store/retried-task.js'
import { KnownMembers, type Member } from './known-members.js'
import { type Confirmed, RecordExchange } from './record-exchange.js'
import { RecordsFile } from './records-file.js'
import type { Team } from './team.js'
import {
  isSignedForTeam,
  MAX_RECORD_BYTES,
  oldestFirst,
  readRecord,
  type SignedRecord,
  signRecord,
  slotOf,
  type TeamRecord,
} from './team-record.js'
import type { SignedEntry } from './wire.js'

const MAX_KEYS_OF_KIND = 1024
/** Members that were apart may each have filled their kinds, so more are taken from others than can be put here. */
const MAX_RECORDS = 8192
const MAX_REMOVALS = 4096
/** No team counts this far, so a member with no records takes any number that came about by counting. */
const USUAL_NUMBERS = 2 ** 32
const NUMBER_STEP = 2 ** 16
/** Longer than a member's longest pause between two dials of a peer that is down. */
const CATCH_UP_MS = 3000
const NOTE_MEMBERS_EVERY_MS = 1000

const isRemoval = ({ record }: SignedRecord): boolean => record.value === undefined

/** The newest record under each key. A daemon stores and exchanges them. Any other member has those that look-ups brought. */
export class TeamRecords {
  /** `change` is not emitted for the records that `open` reads. */
  readonly events = new EventEmitter<{ change: [record: TeamRecord] }>()
  readonly #peer: Pick<MeshPeer, 'host' | 'warnOnce'>
  readonly #teamTag: Uint8Array
  readonly #held = new Map<string, SignedRecord>()
  readonly #members = new KnownMembers()
  readonly #opened = Promise.withResolvers<void>()
  readonly #heardFromTeam = Promise.withResolvers<void>()
  /** The members of its last run that a daemon which has just started is still waiting for. */
  readonly #unheard = new Set<string>()
  readonly #timers: NodeJS.Timeout[] = []
  readonly #storing: RetriedTask
  #caughtUp = Promise.resolve()
  /** Changes are made one at a time, and this is the last of them. */
  #turn: Promise<unknown> = Promise.resolve()
  #highest = 0
  /**
   * How far above the highest number a record may be. Under a fixed limit, a record at the limit could never be replaced.
   * This one follows the highest number, and grows with each refusal, so a successor always gets in.
   */
  #leeway = NUMBER_STEP
  #digest: Uint8Array | undefined
  #file: RecordsFile | undefined
  #team: Team | undefined
  #exchange: RecordExchange | undefined

  constructor(peer: Pick<MeshPeer, 'host' | 'warnOnce'>, teamTag: Uint8Array) {
    this.#peer = peer
    this.#teamTag = teamTag
    this.#storing = new RetriedTask(
      () => this.#inTurn(() => this.#store()),
      ({ code, message }) => peer.warnOnce(`records ${code}`, `${message}; it is tried again later`),
    )
  }

  /** The daemons that have had a session with this one lately, and have none now. */
  get away(): Member[] {
    return this.#members.all.filter(({ id }) => !this.#team?.isConnected(id)).map(({ id, name }) => ({ id, name }))
  }

  exchangeWith(team: Team): void {
    this.#team = team
    this.#exchange = new RecordExchange(team, {
      opened: this.#opened.promise,
      all: () => [...this.#held.values()].sort(oldestFirst).map(({ signed }) => signed),
      digest: () => this.#digestOfAll(),
      take: (records, from) => this.take(records, from),
      isCatchingUp: () => this.#unheard.size > 0,
      onHeard: (id, isMemberCatchingUp) => {
        this.#noteMembers()
        this.#unheard.delete(id)
        if (!isMemberCatchingUp || this.#unheard.size === 0) this.#endCatchUp()
      },
    })
  }

  /** Reads what a daemon has stored in its folder, and stores every change there from now on. */
  async open(folder: string): Promise<void> {
    const file = new RecordsFile(folder, this.#teamTag)
    await this.#inTurn(async () => {
      for (const each of await file.read(this.#members)) if (this.#isNew(each)) this.#hold(each)
      this.#file = file
    })
    for (const path of this.#held.size === 0 ? await file.others() : [])
      this.#peer.warnOnce(path, `the pins and orders in ${path} were made under another key, and do not apply now`)
    for (const contact of this.#members.contacts) this.#team?.recall(contact)
    for (const { id } of this.#members.all) this.#unheard.add(id)
    // A look-up asks the named peers itself, but those on the local network must first be found.
    if (this.#unheard.size === 0 && this.#team?.usesMdns) this.#unheard.add('any member nearby')
    if (this.#unheard.size > 0) {
      this.#caughtUp = this.#heardFromTeam.promise
      this.#timers.push(setTimeout(() => this.#endCatchUp(), CATCH_UP_MS))
    }
    if (this.#team) this.#timers.push(setInterval(() => this.#noteMembers(), NOTE_MEMBERS_EVERY_MS).unref())
    this.#opened.resolve()
  }

  /** Resolves once a daemon has heard from a member that is up to date, or from all that it knew, or has waited enough. */
  caughtUp(): Promise<void> {
    return this.#caughtUp
  }

  /** It may be a removal. */
  get(kind: string, key: string): TeamRecord | undefined {
    return this.#held.get(slotOf({ kind, key }))?.record
  }

  /** Lowest number first, and without the removals. */
  list(kind: string): TeamRecord[] {
    const live = this.select((record) => record.kind === kind && record.value !== undefined)
    return live.sort(oldestFirst).map(({ record }) => record)
  }

  select(isWanted: (record: TeamRecord) => boolean): SignedRecord[] {
    return [...this.#held.values()].filter(({ record }) => isWanted(record))
  }

  /** The record is on disk when this resolves, and on its way to the team. If this rejects, nothing has changed. */
  async put(kind: string, key: string, value: unknown): Promise<TeamRecord> {
    await this.#caughtUp
    return this.#inTurn(async () => {
      const isAnother = value !== undefined && this.get(kind, key)?.value === undefined
      if (isAnother && this.list(kind).length >= MAX_KEYS_OF_KIND) {
        const problem = `the team has ${grouped(MAX_KEYS_OF_KIND)} records of the kind "${kind}", which is the limit`
        throw new TensorSwapError('LIMIT_EXCEEDED', `${problem}; remove some first`)
      }
      const privateKey = this.#peer.host.components.privateKey as PrivateKey
      const signed = await signRecord({ kind, key, value, number: this.#highest + 1 }, privateKey, this.#teamTag)
      const made = readRecord(signed)
      if (made === undefined) {
        const problem = `a record of the kind "${kind}" would have ${grouped(signed.body.length)} bytes`
        throw new TensorSwapError('LIMIT_EXCEEDED', `${problem}, and the limit is ${grouped(MAX_RECORD_BYTES)}`)
      }
      await this.#store(new Map(this.#held).set(slotOf(made.record), made))
      this.#hold(made)
      this.#dropOldRemovals()
      this.#announce([made])
      return made.record
    })
  }

  remove(kind: string, key: string): Promise<TeamRecord> {
    return this.put(kind, key, undefined)
  }

  /** Asks each member whether it has stored the newest record under this one's key. */
  async confirm(record: TeamRecord): Promise<Confirmed> {
    const held = this.#held.get(slotOf(record))
    const asked = held && (await this.#exchange?.confirm(held.signed))
    const { stored, failed } = asked ?? { stored: [], failed: [] }
    return {
      stored,
      failed,
      away: this.away.filter(({ id }) => ![...stored, ...failed].some((each) => each.id === id)),
    }
  }

  /**
   * Takes those of another member's records that are new. They apply even if the disk is full. Resolves to whether all
   * of them, or later ones under their keys, are on disk.
   */
  async take(records: SignedEntry[], from?: Session): Promise<boolean> {
    const given = records.flatMap((signed) => readRecord(signed) ?? []).sort(oldestFirst)
    if (from === undefined && !given.some((each) => this.#isNew(each))) return true
    return this.#inTurn(async () => {
      const taken: SignedRecord[] = []
      for (const each of given) {
        if (!this.#isNew(each) || !(await this.#admits(each))) continue
        this.#hold(each)
        taken.push(each)
      }
      const areHeld = given.length === records.length && !given.some((each) => this.#isNew(each))
      if (taken.length === 0) return areHeld && !this.#storing.isOverdue
      this.#dropOldRemovals()
      const kept = taken.filter((each) => this.#held.get(slotOf(each.record)) === each)
      try {
        await this.#store()
        return areHeld
      } catch {
        // The next attempt says what is wrong.
        void this.#storing.run()
        return false
      } finally {
        this.#announce(kept, from)
      }
    })
  }

  async close(): Promise<void> {
    for (const timer of this.#timers) clearTimeout(timer)
    this.#endCatchUp()
    this.#exchange?.close()
    await this.#storing.stop()
    // The daemon gives up its folder next, so nothing may be written there any more.
    await this.#inTurn(async () => {
      this.#file = undefined
    })
  }

  #endCatchUp(): void {
    this.#unheard.clear()
    this.#heardFromTeam.resolve()
  }

  #inTurn<Result>(change: () => Promise<Result>): Promise<Result> {
    const result = this.#turn.then(change)
    this.#turn = Promise.allSettled([result])
    return result
  }

  #isNew(given: SignedRecord): boolean {
    const held = this.#held.get(slotOf(given.record))
    return held === undefined || oldestFirst(held, given) < 0
  }

  async #admits({ record, signed }: SignedRecord): Promise<boolean> {
    const refuse = (topic: string, why: string): false => {
      this.#peer.warnOnce(`record ${topic}`, `a team record is ignored: ${why}`)
      return false
    }
    if (!(await isSignedForTeam(signed, this.#teamTag))) return refuse('signature', 'it is not signed for this team')
    if (record.number > Math.max(this.#highest, USUAL_NUMBERS) + this.#leeway) {
      this.#leeway += NUMBER_STEP
      return refuse('number', `${record.signer} has numbered it ${grouped(record.number)}, far above all others`)
    }
    const hasRoom = this.#held.size < MAX_RECORDS || record.value === undefined || this.#held.has(slotOf(record))
    return hasRoom || refuse('room', `there are ${grouped(MAX_RECORDS)} already, which is the limit`)
  }

  #hold(given: SignedRecord): void {
    this.#held.set(slotOf(given.record), given)
    this.#highest = Math.max(this.#highest, given.record.number)
    this.#digest = undefined
  }

  #dropOldRemovals(): void {
    const removals = [...this.#held.values()].filter(isRemoval)
    if (removals.length <= MAX_REMOVALS) return
    for (const { record } of removals.sort(oldestFirst).slice(0, -MAX_REMOVALS)) this.#held.delete(slotOf(record))
    this.#digest = undefined
  }

  #announce(changed: SignedRecord[], from?: Session): void {
    const records = changed.map(({ signed }) => signed)
    if (records.length > 0) this.#exchange?.pass(records, from)
    for (const { record } of changed) {
      try {
        this.events.emit('change', record)
      } catch (error) {
        this.#peer.warnOnce(`record ${record.kind}`, `cannot act on a team record: ${messageOf(error)}`)
      }
    }
  }

  async #store(held = this.#held): Promise<void> {
    await this.#file?.store([...held.values()], this.#members.all)
  }

  #noteMembers(): void {
    if (this.#members.note(this.#team?.members ?? [])) void this.#storing.run()
  }

  #digestOfAll(): Uint8Array {
    if (this.#digest !== undefined) return this.#digest
    const hash = createHash('sha256')
    for (const { signed } of [...this.#held.values()].sort(oldestFirst)) hash.update(signed.signature)
    this.#digest = hash.digest()
    return this.#digest
  }
}
