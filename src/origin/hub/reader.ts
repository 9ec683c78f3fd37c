// Byte ranges of the files of one commit on the Hub.
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import { RateLimitError, Retries, SharedWait, TransientError } from '../network/retry.js'
import { Patience, SilenceError } from '../network/silence.js'
import type { OriginReader } from '../reader.js'
import { Addresses } from './addresses.js'
import { checkVersion, isPartial, type Span, spanOf, wrongAnswer } from './file-answer.js'
import type { HttpGet } from './http-get.js'
import { fileUrl, type RepoFile } from './repo.js'
import { type HubRequest, Refusal, type RepoAccess, send } from './request.js'

const MIB = 2 ** 20
/** The CDN answers 400 to a very long range. After such an answer ranges are made shorter, down to the least. */
const MAX_RANGE_BYTES = 64 * MIB
const LEAST_RANGE_BYTES = MIB
/** How many new addresses a read tries in a row. The first may be one that another read got long ago. */
const MAX_RENEWALS = 2
/** A connection that brought this much before it stalled was not on a slow link. */
const FLOWING_BYTES = MIB

/** One call of `read`. */
interface Read {
  access: RepoAccess
  file: RepoFile
  /** The first byte that has not been yielded. */
  next: number
  end: number
  retries: Retries
  stalls: number
  renewals: number
  needsNewConnection: boolean
  /** Whether the latest request had a Range header. */
  askedForRange?: boolean
}

export class HubReader implements OriginReader {
  readonly name = 'the Hub'
  ignoresRanges = false
  readonly #access: RepoAccess
  readonly #commit: string
  readonly #addresses = new Addresses()
  readonly #wait = new SharedWait()
  readonly #patience: Patience
  #rangeBytes = MAX_RANGE_BYTES
  /** Cleared for a proxy that serves ranges of a compressed copy. */
  #asksForRanges = true

  /** Each read has a signal of its own, so that of `access` is not used. */
  constructor(access: RepoAccess, commit: string) {
    this.#access = access
    this.#commit = commit
    this.#patience = new Patience(access.timeoutMs)
  }

  async *read(file: RepoFile, start: number, end: number, signal: AbortSignal): AsyncGenerator<Uint8Array, void> {
    // Reads may share a signal, and Node warns of a leak once one has more than ten listeners.
    const access = { ...this.#access, signal: AbortSignal.any([signal]) }
    const retries = new Retries(access, this.#wait)
    const read: Read = { access, file, next: start, end, retries, stalls: 0, renewals: 0, needsNewConnection: false }
    while (read.next < end) {
      const from = read.next
      let answer: HttpGet | undefined
      let failure: unknown
      try {
        answer = await this.#ask(read)
        const span = answer && this.#spanOf(answer, read)
        if (answer === undefined || span === undefined) continue
        // An answer that ends within the read is taken to its very end, which frees its connection for the next.
        for (let at = span.start; at < end || span.end <= end; ) {
          const chunks = await answer.take()
          if (chunks.length === 0 && at < span.end) throw new TransientError(`the Hub sent only part of ${file.path}`)
          if (chunks.length === 0) break
          for (const chunk of chunks) {
            const part = chunk.subarray(Math.max(0, read.next - at), Math.max(0, end - at))
            at += chunk.length
            if (at > span.end) throw wrongAnswer(file, 'it is longer than it should be')
            if (part.length === 0) continue
            read.next += part.length
            throwIfAborted(signal)
            yield part
          }
        }
      } catch (error) {
        failure = error
      } finally {
        answer?.close()
      }
      await this.#afterTry(read, read.next - from, failure)
    }
  }

  close(): void {
    this.#access.environment.network.closeIdle()
  }

  async #afterTry(read: Read, bytes: number, failure: unknown): Promise<void> {
    if (bytes > 0) {
      read.retries.onProgress()
      read.renewals = 0
    }
    if (bytes >= FLOWING_BYTES) read.stalls = 0
    if (failure instanceof SilenceError) read.stalls++
    // What broke one connection may have broken the idle ones too.
    read.needsNewConnection = failure !== undefined && !(failure instanceof RateLimitError)
    const hasAll = read.next === read.end && failure instanceof TransientError
    if (failure !== undefined && !hasAll) await read.retries.after(failure)
  }

  /** Asks for the read's next range. It returns undefined if the request has to be changed and made again. */
  async #ask(read: Read): Promise<HttpGet | undefined> {
    const { access, file, next, needsNewConnection } = read
    const bytes = Math.min(read.end - next, this.#rangeBytes)
    const ask = async (target: Pick<HubRequest, 'url' | 'staysOnEndpoint'>) => {
      await this.#wait.over(access.signal)
      read.askedForRange = this.#asksForRanges
      return send(access, {
        ...target,
        what: file.path,
        range: read.askedForRange ? `bytes=${next}-${next + bytes - 1}` : undefined,
        silence: this.#patience.limitFor(read.stalls, read.retries.isLastTry),
        needsNewConnection,
        check: (answer) => checkVersion(answer, file, this.#commit),
      })
    }
    const resolveUrl = new URL(fileUrl(access, this.#commit, file.path))
    let address: URL | undefined
    try {
      const lookUp = () => ask({ url: resolveUrl, staysOnEndpoint: true })
      const { url, answer } = await this.#addresses.of(file.path, access.signal, lookUp)
      if (url.href !== resolveUrl.href) address = url
      return answer ?? (await ask({ url })).answer
    } catch (error) {
      // A new address may name a host that works.
      const isFailing = error instanceof TransientError && !(error instanceof RateLimitError) && read.needsNewConnection
      if (address !== undefined && isFailing) this.#addresses.forget(file.path, address)
      if (!(error instanceof Refusal)) throw error
      this.#afterRefusal(read, error, bytes, address)
      return undefined
    }
  }

  /** Changes the next request so that it may succeed, or throws. `address` is set if `resolve` redirected to it. */
  #afterRefusal(read: Read, refusal: Refusal, rangeBytes: number, address: URL | undefined): void {
    const { file, access } = read
    const { status, hubCode } = refusal
    if (status === 416) throw wrongAnswer(file, 'it says that the file is shorter than the listing does')
    // Some stores answer 400 for an address that has expired, so a new address is tried first.
    if (address !== undefined && read.renewals < (status === 400 ? 1 : MAX_RENEWALS)) {
      read.renewals++
      this.#addresses.forget(file.path, address)
    } else if (status === 400 && rangeBytes > LEAST_RANGE_BYTES) {
      this.#rangeBytes = Math.min(this.#rangeBytes, Math.max(LEAST_RANGE_BYTES, Math.floor(rangeBytes / 4)))
    } else if (hubCode === 'EntryNotFound' || hubCode === 'RevisionNotFound') {
      const problem = `the Hub no longer has ${file.path} at commit ${this.#commit} of ${access.repo}`
      throw new TensorSwapError('SOURCE_CHANGED', problem)
    } else if (address !== undefined && hubCode === null) {
      const problem = `the Hub answers ${status} for ${file.path} at ${address.host}, to which it redirects`
      throw new TensorSwapError('REFUSED', `${problem}; check that your network allows that host`)
    } else throw refusal
  }

  /** It returns undefined if the request has to be made again with no range. */
  #spanOf(answer: HttpGet, { file, next, end, askedForRange }: Read): Span | undefined {
    const span = spanOf(answer, file, next)
    if (span === undefined && !askedForRange) throw wrongAnswer(file, 'it holds only part of a compressed copy')
    // A server may answer 200 to a range that is the whole file.
    const isPartAsked = next > 0 || Math.min(end, this.#rangeBytes) < file.size
    if (span === undefined || (isPartAsked && !isPartial(answer))) this.ignoresRanges = true
    if (span === undefined) this.#asksForRanges = false
    return span
  }
}
