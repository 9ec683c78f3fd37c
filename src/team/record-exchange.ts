// Keeps the records of a team's daemons alike, over the sessions that they have with each other.
import type { Session } from '../session/admission.js'
import { ANSWER_MS } from './catalog-rpc.js'
import { type Member, memberOf } from './known-members.js'
import type { Team } from './team.js'
import { type RecordBatch, RecordMessage, type SignedEntry } from './wire.js'

/** So many records of the largest size fit well in one message. */
const BATCH_RECORDS = 256
/** Records are passed on as they come. Comparing as well mends what a limit has made a daemon pass over. */
const COMPARE_EVERY_MS = 30_000

/** What an exchange needs of this daemon's records. */
export interface ExchangedRecords {
  /** Resolves once the stored records have been read. */
  opened: Promise<void>
  /** Lowest number first. */
  all(): SignedEntry[]
  digest(): Uint8Array
  /** Resolves to whether they, or later ones under their keys, are on disk. */
  take(records: SignedEntry[], from: Session): Promise<boolean>
  isCatchingUp(): boolean
  /** This daemon now has all that the member had. */
  onHeard(memberId: string, isMemberCatchingUp: boolean): void
}

/** Which of the other daemons have a record. */
export interface Confirmed {
  stored: Member[]
  /** These have a session, but did not answer or could not store it. */
  failed: Member[]
  away: Member[]
}

export class RecordExchange {
  readonly #team: Team
  readonly #records: ExchangedRecords
  readonly #waiting = new Map<number, (isStored: boolean) => void>()
  readonly #sendingAll = new WeakSet<Session>()
  readonly #timer: NodeJS.Timeout
  #lastId = 0

  constructor(team: Team, records: ExchangedRecords) {
    this.#team = team
    this.#records = records
    team.events.on('joined', (session) => this.#join(session))
    this.#timer = setInterval(() => {
      for (const { session } of team.members) void this.#compare(session)
    }, COMPARE_EVERY_MS).unref()
  }

  /** Sends new records to every member but the one that they came from. */
  pass(records: SignedEntry[], from?: Session): void {
    for (const { session } of this.#team.members)
      if (session.remoteId !== from?.remoteId) void this.#send(session, records, false)
  }

  async confirm(record: SignedEntry): Promise<Omit<Confirmed, 'away'>> {
    const { members } = this.#team
    const answers = await Promise.all(members.map(({ session }) => this.#ask(session, record)))
    const those = (isStored: boolean): Member[] => members.filter((_, at) => answers[at] === isStored).map(memberOf)
    return { stored: those(true), failed: those(false) }
  }

  close(): void {
    clearInterval(this.#timer)
    for (const settle of this.#waiting.values()) settle(false)
  }

  #join(session: Session): void {
    // A session's batches are taken in turn, so that the last one counts only once those before it are in.
    let taking = this.#records.opened
    session.stream.on(RecordMessage, {
      recordDigest: (digest) => void this.#answer(session, Buffer.from(digest)),
      recordBatch: (batch) => {
        taking = taking.then(() => this.#take(session, batch))
      },
      recordReceipt: ({ id, isStored }) => this.#waiting.get(id)?.(isStored),
    })
    void this.#compare(session)
  }

  async #compare({ stream }: Session): Promise<void> {
    await this.#records.opened
    stream.send(RecordMessage, { recordDigest: new Uint8Array(this.#records.digest()) })
  }

  async #answer(session: Session, digest: Buffer): Promise<void> {
    if (this.#sendingAll.has(session)) return
    this.#sendingAll.add(session)
    await this.#records.opened
    await this.#send(session, digest.equals(this.#records.digest()) ? [] : this.#records.all(), true)
    this.#sendingAll.delete(session)
  }

  async #send({ stream }: Session, records: SignedEntry[], areAll: boolean): Promise<void> {
    const isCatchingUp = this.#records.isCatchingUp()
    for (let at = 0; at === 0 || at < records.length; at += BATCH_RECORDS) {
      const isLast = areAll && at + BATCH_RECORDS >= records.length
      stream.send(RecordMessage, {
        recordBatch: { records: records.slice(at, at + BATCH_RECORDS), id: 0, isLast, isCatchingUp },
      })
      await stream.drained()
    }
  }

  async #take(session: Session, { records, id, isLast, isCatchingUp }: RecordBatch): Promise<void> {
    const isStored = await this.#records.take(records.slice(0, BATCH_RECORDS), session)
    if (id !== 0) session.stream.send(RecordMessage, { recordReceipt: { id, isStored } })
    if (isLast) this.#records.onHeard(session.remoteId, isCatchingUp)
  }

  async #ask({ stream }: Session, record: SignedEntry): Promise<boolean> {
    const id = ++this.#lastId
    const { promise, resolve } = Promise.withResolvers<boolean>()
    const timer = setTimeout(() => resolve(false), ANSWER_MS.own)
    this.#waiting.set(id, resolve)
    stream.send(RecordMessage, { recordBatch: { records: [record], id, isLast: false, isCatchingUp: false } })
    const isStored = await promise
    clearTimeout(timer)
    this.#waiting.delete(id)
    return isStored
  }
}
