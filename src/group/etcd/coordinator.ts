import { setTimeout as sleep } from 'node:timers/promises'
import pRetry from 'p-retry'
import type { Coordinator, CoordinatorEvents } from '../../collective/coordinator.js'
import { messageOf, TensorSwapError } from '../../errors.js'
import { type Changes, type Pair, readChanges, readHeader, readLeaseId, readRange, readTimeToLive } from './answers.js'
import { EtcdClient, HandshakeRefusal, isRefusal } from './client.js'
import type { CredentialFiles } from './credentials.js'

const RETRY_MS = 100
/** How long a renewal of the lease may go unanswered before another is sent beside it. */
const RENEW_AGAIN_MS = 2000
/** How long a check waits for the other endpoints once one has answered. */
const OTHER_ENDPOINTS_MS = 1000

export interface EtcdOptions {
  urls: readonly string[]
  /** The group's keys are `<prefix>record` and `<prefix>seats/<seat>`. */
  prefix: string
  seat: string
  timeoutMs: number
  credentials?: CredentialFiles
}

const encode = (text: string) => Buffer.from(text).toString('base64')

/**
 * Resolves once an endpoint has answered as etcd, and has let the user read under `tensorswap/`. Those that answer must
 * be one cluster, or workers that used different ones would form separate groups.
 */
export async function checkEtcd(
  urls: readonly string[],
  timeoutMs: number,
  credentials?: CredentialFiles,
): Promise<void> {
  const client = new EtcdClient(urls, timeoutMs, credentials)
  const clusterIds: (string | undefined)[] = []
  const asked = urls.map(async (_, index) => {
    clusterIds[index] = (await client.call('kv/range', { key: encode('tensorswap/') }, readRange, index)).clusterId
  })
  try {
    await Promise.any(asked).catch(({ errors }: AggregateError) => {
      throw new TensorSwapError(errors.some(isRefusal) ? 'REFUSED' : 'UNREACHABLE', errors.map(messageOf).join('; '))
    })
    await Promise.race([Promise.allSettled(asked), sleep(OTHER_ENDPOINTS_MS, undefined, { ref: false })])
  } finally {
    client.close()
  }
  const first = clusterIds.findIndex((id) => id !== undefined)
  const other = clusterIds.findIndex((id) => id !== undefined && id !== clusterIds[first])
  if (other < 0) return
  const problem = `etcd URLs number ${first + 1} and ${other + 1} name different clusters`
  throw new TensorSwapError('BAD_ARGUMENT', `${problem}; give only members of one`)
}

export function etcdCoordinator(options: EtcdOptions, events: CoordinatorEvents): Coordinator {
  return new EtcdCoordinator(options, events)
}

/** The record's version is its key's revision. One watch covers all the group's keys, so events keep etcd's order. */
class EtcdCoordinator implements Coordinator {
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
  #lastProblem = 'no answer'

  constructor(options: EtcdOptions, events: CoordinatorEvents) {
    const { urls, prefix, seat, timeoutMs } = options
    this.#options = options
    this.#events = events
    // Each endpoint gets its turn within the timeout.
    this.#client = new EtcdClient(urls, timeoutMs / (urls.length + 1), options.credentials)
    this.#recordKey = encode(`${prefix}record`)
    this.#seatKey = encode(`${prefix}seats/${seat}`)
    this.#range = { key: encode(`${prefix}record`), range_end: encode(`${prefix}seats0`) }
    // Ticks are counted, not timed, so a process that stood still does not blame etcd for it.
    this.#clock = setInterval(() => {
      if (this.#unansweredMs === undefined) return
      this.#unansweredMs += RETRY_MS
      if (this.#unansweredMs > timeoutMs) this.#lose(`${this.#lastProblem}, for ${timeoutMs} ms`)
    }, RETRY_MS)
    this.#run(this.#holdLease())
  }

  propose(version: number, record: string): void {
    const compare = [
      { key: this.#recordKey, target: 'MOD', result: 'EQUAL', mod_revision: version },
      { key: this.#seatKey, target: 'CREATE', result: 'GREATER', create_revision: 0 },
    ]
    const success = [{ request_put: { key: this.#recordKey, value: encode(record) } }]
    // Sending it twice is harmless: once it has been applied, the comparison fails.
    const send = () => this.#client.call('kv/txn', { compare, success }, readHeader)
    this.#run(this.#retry(async () => this.#version <= version && send()))
  }

  close(): void {
    if (this.#closing.signal.aborted) return
    this.#closing.abort()
    this.#watch.abort()
    clearInterval(this.#clock)
    const revoked = this.#lease ? this.#client.call('lease/revoke', { ID: this.#lease }, readHeader) : Promise.resolve()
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
  #retry<Result>(work: () => Promise<Result>): Promise<Result> {
    let refusals = 0
    const shouldRetry = ({ error }: { error: Error }): boolean => {
      this.#lastProblem = error.message
      // Certificates that have worked may be in the middle of a rotation, which is given until the timeout.
      if (error instanceof HandshakeRefusal && this.#lease !== undefined) return true
      // One member of a cluster may be set up wrongly, so each endpoint is asked before a refusal counts.
      return !isRefusal(error) || ++refusals < this.#options.urls.length
    }
    const { signal } = this.#closing
    return pRetry(work, { retries: Number.POSITIVE_INFINITY, minTimeout: RETRY_MS, factor: 1, signal, shouldRetry })
  }

  async #holdLease(): Promise<void> {
    const { timeoutMs } = this.#options
    const TTL = Math.ceil(timeoutMs / 1000) + 1
    this.#lease = await this.#retry(() => this.#client.call('lease/grant', { TTL }, readLeaseId))
    await this.#retry(() => this.#client.call('kv/put', { key: this.#seatKey, lease: this.#lease }, readHeader))
    await this.#catchUp()
    this.#run(this.#follow())
    const renewEveryMs = Math.min(1000, timeoutMs / 4)
    for (let latest = 0, seen = 0, stalledMs = 0; ; ) {
      this.#unansweredMs = undefined
      await sleep(renewEveryMs, undefined, { signal: this.#closing.signal })
      this.#unansweredMs = 0
      // A watch that still lacks the record seen at the last renewal is on a server or a connection that has gone quiet.
      if (this.#version < latest) this.#watch.abort()
      stalledMs = this.#version < latest && this.#version === seen ? stalledMs + renewEveryMs : 0
      if (stalledMs > timeoutMs)
        throw new Error(`etcd has a newer record, which no watch has brought in ${timeoutMs} ms`)
      seen = this.#version
      latest = await this.#retry(() => this.#renewOnAnyConnection())
      if (latest < seen) throw new Error("the group's record was deleted from etcd, or put back to an older one")
    }
  }

  /** A request on a dead connection waits for its whole timeout, so further ones are sent on new connections meanwhile. */
  async #renewOnAnyConnection(): Promise<number> {
    const renewals: Promise<number>[] = []
    for (;;) {
      this.#closing.signal.throwIfAborted()
      renewals.push(this.#renew())
      const version = await Promise.race([...renewals, sleep(RENEW_AGAIN_MS, undefined, { ref: false })])
      if (version !== undefined) return version
    }
  }

  /** Returns the record's version. */
  async #renew(): Promise<number> {
    const seconds = await this.#client.call('lease/keepalive', { ID: this.#lease }, readTimeToLive)
    // This only retries. The watch reports the lapse, in its right order among the records.
    if (seconds <= 0) throw new Error("this worker's lease has lapsed")
    const { pairs } = await this.#client.call('kv/range', { key: this.#recordKey, keys_only: true }, readRange)
    return pairs.at(0)?.revision ?? 0
  }

  /** Starts from the present state, which is sound unless that would skip a record. */
  async #catchUp(): Promise<void> {
    const { revision, pairs } = await this.#retry(() => this.#client.call('kv/range', this.#range, readRange))
    const record = pairs.find((pair) => this.#isRecord(pair))
    this.#revision = revision
    this.#seats = new Set(pairs.flatMap((pair) => this.#seatOf(pair) ?? []))
    this.#tellPresence()
    if (this.#version < 0 || this.#isNext(record)) this.#tellRecord(record)
    else if ((record?.revision ?? 0) !== this.#version)
      this.#lose('etcd compacted records that this worker had not seen')
  }

  async #follow(): Promise<void> {
    for (;;) {
      let isCompacted = false
      await this.#retry(() => {
        this.#watch = new AbortController()
        const body = { create_request: { ...this.#range, start_revision: this.#revision + 1 } }
        const take = (answer: Record<string, unknown>): void => {
          const changes = readChanges(answer)
          isCompacted ||= changes.isCompacted
          if (isCompacted) this.#watch.abort()
          else this.#applyAll(changes.events)
        }
        return this.#client.stream({ path: 'watch', body, signal: this.#watch.signal, take })
      })
      if (isCompacted) await this.#catchUp()
      else await sleep(RETRY_MS, undefined, { signal: this.#closing.signal })
    }
  }

  /** All events of one revision come in one message. A watch that starts again after a login may repeat some. */
  #applyAll(events: Changes['events']): void {
    const delivered = this.#revision
    for (const { pair, isDeleted } of events) {
      if (pair.revision <= delivered) continue
      this.#revision = Math.max(this.#revision, pair.revision)
      this.#apply(pair, isDeleted)
    }
  }

  #apply(pair: Pair, isDeleted: boolean): void {
    const seat = this.#seatOf(pair)
    if (seat !== undefined) {
      if (isDeleted) this.#seats.delete(seat)
      else this.#seats.add(seat)
      this.#tellPresence()
    } else if (this.#isRecord(pair)) {
      if (isDeleted) this.#lose("the group's record was deleted from etcd")
      else if (this.#isNext(pair)) this.#tellRecord(pair)
      else this.#lose("etcd's watch skipped or repeated a record")
    }
  }

  #isRecord({ key }: Pair): boolean {
    return key === `${this.#options.prefix}record`
  }

  /** A worker that passed over a record would not know how a round had ended. */
  #isNext(record: Pair | undefined): boolean {
    return record !== undefined && record.revision > this.#version && record.writes === this.#writes + 1
  }

  #seatOf({ key }: Pair): string | undefined {
    const folder = `${this.#options.prefix}seats/`
    return key.startsWith(folder) ? key.slice(folder.length) : undefined
  }

  #tellPresence(): void {
    if (!this.#closing.signal.aborted) this.#events.present([...this.#seats])
    if (!this.#seats.has(this.#options.seat)) this.#lose("this worker's lease has lapsed")
  }

  #tellRecord(pair: Pair | undefined): void {
    this.#version = pair?.revision ?? 0
    this.#writes = pair?.writes ?? 0
    if (!this.#closing.signal.aborted) this.#events.record(this.#version, pair?.value ?? '')
  }
}
