// Requests to one bucket. It finds the bucket's region, and takes new credentials when the server calls them expired.
import type { S3Client } from '@aws-sdk/client-s3'
import { abortError, throwIfAborted } from '../../errors.js'
import { RateLimitError, Retries, type RetryOptions, SharedWait } from '../network/retry.js'
import { Patience, SilenceError, type SilenceLimit } from '../network/silence.js'
import { EXPIRED, refusalOf, type ServerError, type Subject } from './refusal.js'
import { loadSettings, REGION, type Sdk, type Settings } from './settings.js'
import { ConnectionError, type SendOptions } from './transport.js'

/** One for the region and one for the credentials, and one to spare for a request that crossed either. */
const MAX_CORRECTIONS = 3
/** A connection that brought this much before it stalled was not on a slow link. */
const FLOWING_BYTES = 2 ** 20

export interface RequestOptions extends RetryOptions {
  /** How long the server may be silent. */
  timeoutMs: number
  isAnonymous?: boolean
}

type Send<Output> = (client: S3Client, sdk: Sdk, options: SendOptions & { abortSignal: AbortSignal }) => Promise<Output>

/** Gives up on a promise that cannot be stopped, such as that of a `credential_process`. */
function within<Result>(promise: Promise<Result>, signal: AbortSignal, timeoutMs: number): Promise<Result> {
  return new Promise((resolve, reject) => {
    const finish = (): void => {
      clearTimeout(timer)
      signal.removeEventListener('abort', abort)
    }
    const fail = (error: Error): void => {
      finish()
      reject(error)
    }
    const abort = (): void => fail(abortError(signal))
    const timer = setTimeout(
      () => fail(new ConnectionError(`the source of AWS credentials: silent for ${timeoutMs / 1000} s`)),
      timeoutMs,
    )
    signal.addEventListener('abort', abort)
    promise.then(resolve, reject).finally(finish)
    if (signal.aborted) abort()
  })
}

/** The tries of one request or read. */
export class Tries {
  readonly options: RequestOptions
  readonly #retries: Retries
  readonly #patience: Patience
  readonly #closeIdle: () => void
  #stalls = 0

  constructor(options: RequestOptions, wait: SharedWait, patience: Patience, closeIdle: () => void) {
    this.options = options
    this.#retries = new Retries(options, wait)
    this.#patience = patience
    this.#closeIdle = closeIdle
  }

  get silence(): SilenceLimit {
    return this.#patience.limitFor(this.#stalls, this.#retries.isLastTry)
  }

  /** Waits until the next try is due, or throws if there is to be none. `bytes` is what the failed one brought. */
  async after(error: unknown, bytes = 0): Promise<void> {
    if (bytes > 0) this.#retries.onProgress()
    if (bytes >= FLOWING_BYTES) this.#stalls = 0
    if (error instanceof SilenceError) this.#stalls++
    await this.#retries.after(error)
    // What broke one connection may have broken the idle ones too.
    if (!(error instanceof RateLimitError)) this.#closeIdle()
  }
}

export class Bucket {
  readonly name: string
  readonly #lifetime: RequestOptions
  readonly #wait = new SharedWait()
  readonly #patience: Patience
  #loading: Promise<Settings> | undefined
  #settings: Settings | undefined
  /** The region that the server has named. */
  #region: string | undefined
  #client: S3Client | undefined

  constructor(name: string, lifetime: RequestOptions) {
    this.name = name
    this.#lifetime = lifetime
    this.#patience = new Patience(lifetime.timeoutMs)
  }

  /** The server's address, once a request has been made. */
  get endpoint(): string {
    const region = this.#region ?? this.#settings?.region
    return this.#settings?.endpoint?.href.replace(/\/$/, '') ?? `https://s3.${region}.amazonaws.com`
  }

  startTries(options: RequestOptions): Tries {
    const patience = options.timeoutMs === this.#lifetime.timeoutMs ? this.#patience : new Patience(options.timeoutMs)
    return new Tries(options, this.#wait, patience, () => this.closeIdle())
  }

  /** `key` is the object or prefix that is asked about, for messages. */
  async send<Output>(
    action: Subject['action'],
    key: string,
    options: RequestOptions,
    send: Send<Output>,
  ): Promise<Output> {
    for (const tries = this.startTries(options); ; ) {
      try {
        return await this.sendOnce(action, key, tries, send)
      } catch (error) {
        await tries.after(error)
      }
    }
  }

  async sendOnce<Output>(action: Subject['action'], key: string, tries: Tries, send: Send<Output>): Promise<Output> {
    const { signal, timeoutMs } = tries.options
    await this.#wait.over(signal)
    for (let corrections = 0; ; corrections++) {
      let [settings, client]: [Settings?, S3Client?] = []
      let region = ''
      try {
        throwIfAborted(signal)
        settings = this.#settings ?? (await within(this.#load(), signal, timeoutMs))
        region = this.#region ?? settings.region
        this.#client ??= settings.clientFor(region)
        client = this.#client
        // A renewal would otherwise be waited for inside the request, with no bound.
        await within(client.config.credentials(), signal, timeoutMs)
        return await send(client, settings.sdk, { abortSignal: signal, silence: tries.silence })
      } catch (error) {
        throwIfAborted(signal)
        if (client && corrections < MAX_CORRECTIONS && this.#corrects(error as ServerError, client, region)) continue
        throw refusalOf(error, { bucket: this.name, name: this.nameOf(key), action }, settings)
      }
    }
  }

  nameOf(key: string): string {
    return `s3://${this.name}/${key}`
  }

  closeIdle(): void {
    this.#settings?.network.closeIdle()
  }

  #load(): Promise<Settings> {
    this.#loading ??= loadSettings(this.#lifetime.signal, this.#lifetime.timeoutMs, this.#lifetime.isAnonymous)
      .then((settings) => {
        this.#settings = settings
        return settings
      })
      .finally(() => {
        this.#loading = undefined
      })
    return this.#loading
  }

  /** Whether the request should go again at once, with another client. Many may have failed in the same way. */
  #corrects({ name = '', Region, $response }: ServerError, client: S3Client, askedRegion: string): boolean {
    const region = $response?.headers?.['x-amz-bucket-region'] ?? Region ?? ''
    const hasMoved = REGION.test(region) && region !== askedRegion
    if (!hasMoved && !EXPIRED.test(name)) return false
    if (hasMoved) this.#region = region
    if (client !== this.#client) return true
    this.#client = undefined
    if (hasMoved) return true
    this.closeIdle()
    this.#settings = undefined
    return true
  }
}
