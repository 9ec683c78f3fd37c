import { setTimeout as sleep } from 'node:timers/promises'
import type { Coordinator, CoordinatorEvents } from '../collective/coordinator.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { EtcdClient, isRefusal } from './etcd-client.js'

const RETRY_MS = 100

export interface EtcdOptions {
  urls: string[]
  /** The group's keys are `<prefix>record` and `<prefix>seats/<seat>`. */
  prefix: string
  seat: string
  timeoutMs: number
}

/** The gateway spells 64-bit numbers as strings, bytes as base64, and leaves out what is zero or empty. */
interface Pair {
  key: string
  value?: string
  mod_revision: string
  /** How many times the key has been written. */
  version?: string
}

interface Snapshot {
  header: { revision: string }
  kvs?: Pair[]
}

interface Changes {
  canceled?: boolean
  compact_revision?: string
  events?: { type?: 'DELETE'; kv: Pair }[]
}

const encode = (text: string) => Buffer.from(text).toString('base64')
const decode = (base64 = '') => Buffer.from(base64, 'base64').toString()

/** Each endpoint gets its turn within the timeout. */
const clientOf = (urls: string[], timeoutMs: number) => new EtcdClient(urls, timeoutMs / (urls.length + 1))

/** Resolves once an endpoint has answered as etcd, and has let the user read under `tensorswap/`. */
export async function checkEtcd(urls: string[], timeoutMs: number): Promise<void> {
  const client = new EtcdClient(urls, timeoutMs / Math.max(1, urls.length))
  const errors: unknown[] = []
  try {
    while (errors.length < urls.length) {
      try {
        const { header } = await client.call<Partial<Snapshot>>('kv/range', { key: encode('tensorswap/') })
        if (header?.revision) return
        errors.push(`etcd URL number ${errors.length + 1} names a server that is not etcd`)
      } catch (error) {
        errors.push(error)
      }
    }
  } finally {
    client.close()
  }
  throw new TensorSwapError(errors.some(isRefusal) ? 'REFUSED' : 'UNREACHABLE', errors.map(messageOf).join('; '))
}

export function etcdCoordinator(options: EtcdOptions, events: CoordinatorEvents): Coordinator {
  return new EtcdSeat(options, events)
}

/** The record's version is its key's revision. One watch covers all the group's keys, so events keep etcd's order. */
class EtcdSeat implements Coordinator {
  readonly #options: EtcdOptions
  readonly #events: CoordinatorEvents
  readonly #client: EtcdClient
  readonly #recordKey: string
  readonly #seatKey: string
  readonly #range: { key: string; range_end: string }
  readonly #closing = new AbortController()
  readonly #clock: NodeJS.Timeout
  #watch = new AbortController()
  #seats = new Set<string>()
  #lease: string | undefined
  /** All changes up to here have been delivered. */
  #revision = 0
  #version = -1
  #writes = 0
  /** How long the lease has been waiting to be granted or renewed. */
  #unansweredMs: number | undefined = 0
  #trouble = 'no answer'

  constructor(options: EtcdOptions, events: CoordinatorEvents) {
    const { urls, prefix, seat, timeoutMs } = options
    this.#options = options
    this.#events = events
    this.#client = clientOf(urls, timeoutMs)
    this.#recordKey = encode(`${prefix}record`)
    this.#seatKey = encode(`${prefix}seats/${seat}`)
    this.#range = { key: encode(`${prefix}record`), range_end: encode(`${prefix}seats0`) }
    // Ticks are counted, not timed, so a process that stood still does not blame etcd for it.
    this.#clock = setInterval(() => {
      if (this.#unansweredMs === undefined) return
      this.#unansweredMs += RETRY_MS
      if (this.#unansweredMs > timeoutMs) this.#lose(`${this.#trouble}, for ${timeoutMs} ms`)
    }, RETRY_MS)
    this.#run(this.#attend())
  }

  propose(version: number, record: string): void {
    const compare = [
      { key: this.#recordKey, target: 'MOD', result: 'EQUAL', mod_revision: version },
      { key: this.#seatKey, target: 'CREATE', result: 'GREATER', create_revision: 0 },
    ]
    const success = [{ request_put: { key: this.#recordKey, value: encode(record) } }]
    // Sending it twice is harmless: once it has been applied, the comparison fails.
    this.#run(this.#persist(async () => this.#version <= version && this.#client.call('kv/txn', { compare, success })))
  }

  close(): void {
    if (this.#closing.signal.aborted) return
    this.#closing.abort()
    this.#watch.abort()
    clearInterval(this.#clock)
    const revoked = this.#lease ? this.#client.call('lease/revoke', { ID: this.#lease }) : Promise.resolve()
    const release = () => this.#client.close()
    // A lease that cannot be revoked lapses by itself.
    revoked.then(release, release)
  }

  #run(work: Promise<unknown>): void {
    work.catch((error) => this.#lose(messageOf(error)))
  }

  #lose(reason: string): void {
    if (this.#closing.signal.aborted) return
    this.close()
    this.#events.lost(reason)
  }

  /** Tries until it works, is refused, or this seat has closed. */
  async #persist<Result>(work: () => Promise<Result>): Promise<Result> {
    const { signal } = this.#closing
    for (;;) {
      signal.throwIfAborted()
      try {
        const result = await work()
        signal.throwIfAborted()
        return result
      } catch (error) {
        if (isRefusal(error)) throw error
        this.#trouble = messageOf(error)
      }
      await sleep(RETRY_MS, undefined, { signal })
    }
  }

  async #attend(): Promise<void> {
    const TTL = Math.ceil(this.#options.timeoutMs / 1000) + 1
    this.#lease = (await this.#persist(() => this.#client.call<{ ID: string }>('lease/grant', { TTL }))).ID
    await this.#persist(() => this.#client.call('kv/put', { key: this.#seatKey, lease: this.#lease }))
    await this.#catchUp()
    this.#run(this.#follow())
    const beatMs = Math.min(1000, this.#options.timeoutMs / 4)
    for (let latest = 0; ; ) {
      this.#unansweredMs = undefined
      await sleep(beatMs, undefined, { signal: this.#closing.signal })
      this.#unansweredMs = 0
      // A watch that is a whole beat behind is on a server or a connection that has gone quiet.
      if (this.#version < latest) this.#watch.abort()
      latest = await this.#persist(() => this.#renew())
    }
  }

  /** Returns the record's version. */
  async #renew(): Promise<number> {
    const { TTL = 0 } = await this.#client.call<{ TTL?: string }>('lease/keepalive', { ID: this.#lease })
    // The watch brings that news in its place among the records.
    if (Number(TTL) <= 0) throw new Error("this worker's lease has lapsed")
    const { kvs } = await this.#client.call<Snapshot>('kv/range', { key: this.#recordKey, keys_only: true })
    return Number(kvs?.[0].mod_revision ?? 0)
  }

  /** Starts from the present state, which is sound unless that would skip a record. */
  async #catchUp(): Promise<void> {
    const { header, kvs = [] } = await this.#persist(() => this.#client.call<Snapshot>('kv/range', this.#range))
    const record = kvs.find(({ key }) => key === this.#recordKey)
    const missed = Number(record?.version ?? 0) - this.#writes
    this.#revision = Number(header.revision)
    this.#seats = new Set(kvs.flatMap((pair) => this.#seatOf(pair) ?? []))
    this.#tellPresence()
    if (this.#version >= 0 && (missed < 0 || missed > 1))
      this.#lose('etcd compacted records that this worker had not seen')
    if (this.#version < 0 || missed === 1) this.#tellRecord(record)
  }

  async #follow(): Promise<void> {
    for (;;) {
      let isCompacted = false
      await this.#persist(() => {
        this.#watch = new AbortController()
        const request = { create_request: { ...this.#range, start_revision: this.#revision + 1 } }
        return this.#client.stream<Changes>('watch', request, this.#watch.signal, (changes) => {
          isCompacted = Number(changes.compact_revision ?? 0) > 0
          if (isCompacted) this.#watch.abort()
          // etcd 3.4 calls a lapsed token a denied permission here, so its words are not passed on as a refusal.
          else if (changes.canceled) throw new Error('the watch was cancelled')
          else for (const { type, kv } of changes.events ?? []) this.#apply(kv, type === 'DELETE')
        })
      })
      if (isCompacted) await this.#catchUp()
      else await sleep(RETRY_MS, undefined, { signal: this.#closing.signal })
    }
  }

  #apply(pair: Pair, isDeleted: boolean): void {
    this.#revision = Number(pair.mod_revision)
    const seat = this.#seatOf(pair)
    if (seat !== undefined) {
      if (isDeleted) this.#seats.delete(seat)
      else this.#seats.add(seat)
      this.#tellPresence()
    } else if (pair.key === this.#recordKey) {
      if (isDeleted) this.#lose("the group's record was deleted from etcd")
      else this.#tellRecord(pair)
    }
  }

  #seatOf({ key }: Pair): string | undefined {
    const [name, folder] = [decode(key), `${this.#options.prefix}seats/`]
    return name.startsWith(folder) ? name.slice(folder.length) : undefined
  }

  #tellPresence(): void {
    if (!this.#closing.signal.aborted) this.#events.present([...this.#seats])
    if (!this.#seats.has(this.#options.seat)) this.#lose("this worker's lease has lapsed")
  }

  #tellRecord(pair: Pair | undefined): void {
    this.#version = Number(pair?.mod_revision ?? 0)
    this.#writes = Number(pair?.version ?? 0)
    if (!this.#closing.signal.aborted) this.#events.record(this.#version, decode(pair?.value))
  }
}
