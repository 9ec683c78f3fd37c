// A GET over node:http. Node's `fetch` parses HTTP in WebAssembly, for which V8 reserves up to 10 GiB of address space,
// so it cannot run under `ulimit -v`. Merely naming `Response` or `Headers` loads it.
import type { ClientRequest, IncomingMessage } from 'node:http'
import { pipeline, type Readable } from 'node:stream'
import { createBrotliDecompress, createUnzip } from 'node:zlib'
import { abortError, errnoOf, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { httpFor } from '../../worker/address-space.js'
import type { Network } from '../network/network.js'
import { ProxyError } from '../network/proxy.js'
import { BlockedError, TransientError } from '../network/retry.js'
import { SilenceError, type SilenceLimit, SilenceWatch } from '../network/silence.js'

/** How much of a body may wait for its consumer before the connection is held up. */
const MAX_QUEUED_BYTES = 2 ** 20

export interface HttpHeaders {
  /** `name` is in lower case. */
  get(name: string): string | null
}

export interface HttpRequest {
  url: URL
  headers: Record<string, string>
  /** The repo or file that is asked for, as messages name it. They never show the URL, which may be signed. */
  what: string
  network: Network
  /** It also ends a body that is being read. */
  signal: AbortSignal
  silence: SilenceLimit
  needsNewConnection?: boolean | undefined
}

/** One request and its answer. It follows no redirect. Whoever gets one must call `close`. */
export class HttpGet {
  status = 0
  /** Whether the body came compressed. A proxy in front of the Hub may compress what it was asked not to. */
  isEncoded = false
  readonly headers: HttpHeaders = { get: (name) => this.#response?.headersDistinct[name]?.join(', ') ?? null }
  readonly #options: HttpRequest
  readonly #watch: SilenceWatch
  #request: ClientRequest | undefined
  #response: IncomingMessage | undefined
  #body: Readable | undefined
  #queue: Buffer[] = []
  #queuedBytes = 0
  #hasEnded = false
  #failure: TensorSwapError | undefined
  #wake: (() => void) | undefined

  private constructor(options: HttpRequest) {
    this.#options = options
    this.#watch = new SilenceWatch(options.silence, (ms) =>
      this.#fail(new SilenceError(this.#cannot(`silent for ${Math.round(ms) / 1000} s`))),
    )
    // Node's own `signal` option throws an uncaught error if it aborts just as the answer ends.
    options.signal.addEventListener('abort', this.#onAbort)
  }

  /** Resolves when the headers have come. */
  static async start(options: HttpRequest): Promise<HttpGet> {
    const get = new HttpGet(options)
    try {
      await get.#send(options.needsNewConnection === true)
      while (get.#response === undefined) await get.#change()
      // With no tunnel, a proxy asks for a login in the origin's place.
      const proxy = get.status === 407 ? options.network.proxyFor(options.url) : undefined
      if (proxy !== undefined) throw new ProxyError(proxy.variable, { status: get.status })
      return get
    } catch (error) {
      get.close()
      throw get.#explained(error)
    }
  }

  /** Returns the chunks that have come since the last call, or none at the end. Those before a cut are not lost. */
  async take(): Promise<Buffer[]> {
    throwIfAborted(this.#options.signal)
    this.#body ??= this.#openBody(this.#response as IncomingMessage)
    while (this.#queue.length === 0 && !this.#hasEnded) await this.#change()
    const chunks = this.#queue
    this.#queue = []
    this.#queuedBytes = 0
    this.#body.resume()
    return chunks
  }

  /** Keeps the connection for the next request if the whole answer has arrived, read or not. */
  close(): void {
    this.#watch.stop()
    this.#options.signal.removeEventListener('abort', this.#onAbort)
    if (!this.#response?.complete) this.#request?.destroy()
    else if (this.#body === undefined || this.#body === this.#response)
      this.#response.removeAllListeners('data').resume()
    else this.#body.destroy()
  }

  async #send(needsNewConnection: boolean): Promise<void> {
    const { url, headers, network, signal } = this.#options
    if (!/^https?:$/.test(url.protocol)) throw new Error('the address is not http or https')
    if (url.username !== '' || url.password !== '') throw new Error('the address has a login in it')
    const agent = await network.agentFor(url)
    throwIfAborted(signal)
    if (this.#failure !== undefined) throw this.#failure
    if (needsNewConnection) network.closeIdle()
    const request = httpFor(url).request(url, { headers, agent })
    this.#request = request
    request.on('response', (response) => {
      this.#response = response
      this.status = response.statusCode ?? 0
      this.isEncoded = !/^(identity|)$/i.test(this.headers.get('content-encoding') ?? '')
      this.#watch.onBytes()
      this.#wake?.()
    })
    request.on('error', (error) => {
      // The server may have closed an idle connection just as it was taken, which says nothing about the server.
      const wasStale = request.reusedSocket && /^(ECONNRESET|EPIPE)$/.test(errnoOf(error) ?? '')
      if (!wasStale || this.#response !== undefined || this.#failure !== undefined) return this.#fail(error)
      this.#request = undefined
      this.#send(true).catch((second) => this.#fail(second))
    })
    // A request that is answered with a change of protocol closes with neither a response nor an error.
    request.on('close', () => this.#request === request && !this.#response && this.#fail(new Error('no answer')))
    request.end()
  }

  #openBody(response: IncomingMessage): Readable {
    const encoding = this.headers.get('content-encoding')?.toLowerCase() ?? ''
    if (this.isEncoded && !/^(br|(x-)?gzip|deflate)$/.test(encoding))
      throw new TensorSwapError('PROTOCOL_ERROR', this.#cannot('it comes in an unknown Content-Encoding'))
    if (response.destroyed) this.#fail(response.errored ?? new Error('the answer was cut'))
    const decoder = this.isEncoded && (encoding === 'br' ? createBrotliDecompress() : createUnzip())
    // The pipeline passes an error on to the stream that it returns.
    const body: Readable = decoder ? pipeline(response, decoder, () => {}) : response
    body.on('data', (chunk: Buffer) => {
      this.#watch.onBytes()
      this.#queue.push(chunk)
      this.#queuedBytes += chunk.length
      if (this.#queuedBytes >= MAX_QUEUED_BYTES) body.pause()
      this.#wake?.()
    })
    body.on('end', () => {
      // A body with no length seems to have ended when its connection is closed from this side.
      this.#hasEnded = this.#failure === undefined
      this.#wake?.()
    })
    return body.on('error', (error) => this.#fail(error))
  }

  /** Waits for anything to happen, unless the request has failed. */
  #change(): Promise<void> {
    if (this.#failure !== undefined) throw this.#failure
    this.#watch.isWaiting = true
    return new Promise((resolve) => {
      this.#wake = () => {
        this.#wake = undefined
        this.#watch.isWaiting = false
        resolve()
      }
    })
  }

  readonly #onAbort = (): void => this.#fail(abortError(this.#options.signal))

  #fail(error: unknown): void {
    this.#failure ??= this.#explained(error)
    this.close()
    this.#wake?.()
  }

  #explained(error: unknown): TensorSwapError {
    if (error instanceof TensorSwapError) return error
    const lasting = this.#options.network.lastingFailure(error)
    if (lasting !== undefined) return new BlockedError(this.#cannot(lasting))
    return new TransientError(this.#cannot(errnoOf(error) ?? messageOf(error)))
  }

  #cannot(problem: string): string {
    return `cannot get ${this.#options.what} from ${this.#options.url.host}: ${problem}`
  }
}
