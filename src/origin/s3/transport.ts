// Carries the requests of AWS's library over our own connections, which know the user's proxy and certificates.
import { on } from 'node:events'
import type { IncomingMessage } from 'node:http'
import { Readable } from 'node:stream'
import { errnoOf, messageOf, TensorSwapError } from '../../errors.js'
import { httpFor } from '../../worker/address-space.js'
import type { Network } from '../network/network.js'
import { BlockedError, TransientError } from '../network/retry.js'
import { SilenceError, type SilenceLimit, SilenceWatch } from '../network/silence.js'

/** A page of 1,000 of the longest keys, all escaped, takes about 3 MiB. */
const MAX_ANSWER_BYTES = 16 * 2 ** 20
/** How many chunks, of up to 64 KiB, may wait for their consumer before the connection is held up. */
const MAX_QUEUED_CHUNKS = 16

interface SignedRequest {
  protocol: string
  hostname: string
  port?: number
  method: string
  path: string
  query?: Record<string, string | string[] | null>
  headers: Record<string, string>
  body?: string | Uint8Array
}

export interface SendOptions {
  abortSignal?: AbortSignal
  silence?: SilenceLimit
}

/** A failure of the connection. Its message is the host and the cause, for the caller to say what was asked. */
export class ConnectionError extends TransientError {
  isSilence = false
}

const silentFor = (ms: number): SilenceError => new SilenceError(`silent for ${Math.round(ms) / 1000} s`)

export function connectionError(host: string, error: unknown): ConnectionError {
  const isSilence = error instanceof SilenceError
  const cause = (isSilence ? undefined : errnoOf(error)) ?? messageOf(error)
  return Object.assign(new ConnectionError(`${host}: ${cause}`), { isSilence })
}

/** As the signature escapes it. */
function escaped(text: string): string {
  return encodeURIComponent(text).replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`)
}

/** A `URL` would rewrite the path, which is signed. */
function targetOf({ path, query = {} }: SignedRequest): string {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().map((value) => (value === null ? escaped(name) : `${escaped(name)}=${escaped(value)}`)),
  )
  return pairs.length === 0 ? path : `${path}?${pairs.join('&')}`
}

/** The chunks of a body. Only time spent waiting for the server counts as silence, since the caller may be slow. */
export async function* chunksOf(body: IncomingMessage, silence: SilenceLimit): AsyncGenerator<Uint8Array, void> {
  if (body.destroyed) throw body.errored ?? new Error('the answer was cut')
  const watch = new SilenceWatch(silence, (ms) => body.destroy(silentFor(ms)))
  try {
    // The stream's own iterator would stop and start the socket for each chunk, and copy those that queue up.
    for await (const [chunk] of on(body, 'data', { close: ['close'], highWaterMark: MAX_QUEUED_CHUNKS })) {
      watch.onBytes()
      watch.isWaiting = false
      yield chunk
      watch.isWaiting = true
    }
  } finally {
    watch.stop()
    // Once all has come, the connection can serve another request.
    if (body.complete) body.resume()
    else body.destroy()
  }
}

async function collected(body: IncomingMessage, host: string, silence: SilenceLimit): Promise<Readable> {
  const chunks: Uint8Array[] = []
  let bytes = 0
  for await (const chunk of chunksOf(body, silence)) {
    chunks.push(chunk)
    bytes += chunk.length
    if (bytes > MAX_ANSWER_BYTES) throw new TensorSwapError('PROTOCOL_ERROR', `an answer from ${host} does not end`)
  }
  return Readable.from(chunks, { objectMode: false })
}

/** What the library calls a request handler. Its clients for STS and SSO use it too, and pass no options of ours. */
export class Transport {
  readonly #network: Network
  readonly #signal: AbortSignal
  readonly #timeoutMs: number

  constructor(network: Network, signal: AbortSignal, timeoutMs: number) {
    this.#network = network
    this.#signal = signal
    this.#timeoutMs = timeoutMs
  }

  /** An object's bytes are left in the `IncomingMessage`, for `chunksOf`. Every other body has been read. */
  async handle(
    request: SignedRequest,
    { abortSignal, silence = { limitMs: () => this.#timeoutMs } }: SendOptions = {},
  ) {
    const url = new URL(`${request.protocol}//${request.hostname}${request.port ? `:${request.port}` : ''}`)
    try {
      const answer = await this.#ask(url, request, abortSignal ?? this.#signal, silence)
      const statusCode = answer.statusCode ?? 0
      const isObject = request.headers.range !== undefined && statusCode < 300
      const headers = Object.fromEntries(Object.entries(answer.headers).map(([name, value]) => [name, String(value)]))
      return { response: { statusCode, headers, body: isObject ? answer : await collected(answer, url.host, silence) } }
    } catch (error) {
      const lasting = this.#network.lastingFailure(error)
      if (lasting !== undefined) throw new BlockedError(`cannot connect to ${url.host}: ${lasting}`)
      throw error instanceof TensorSwapError && !(error instanceof SilenceError)
        ? error
        : connectionError(url.host, error)
    }
  }

  async #ask(url: URL, request: SignedRequest, signal: AbortSignal, silence: SilenceLimit): Promise<IncomingMessage> {
    const agent = await this.#network.agentFor(url)
    signal.throwIfAborted()
    const { method, headers, body } = request
    const outgoing = httpFor(url).request(url, { agent, method, headers, path: targetOf(request) })
    let watch: SilenceWatch | undefined
    return new Promise<IncomingMessage>((resolve, reject) => {
      // A request that still waits for its proxy reports nothing when it is destroyed.
      const end = (error: Error): void => {
        reject(error)
        outgoing.destroy()
      }
      const abort = (): void => end(new Error('aborted'))
      watch = new SilenceWatch(silence, (ms) => end(silentFor(ms)))
      signal.addEventListener('abort', abort)
      outgoing.on('error', reject).on('response', (answer) => {
        watch?.onBytes()
        resolve(answer)
      })
      outgoing.on('close', () => {
        signal.removeEventListener('abort', abort)
        reject(new Error('no answer'))
      })
      outgoing.end(body)
    }).finally(() => watch?.stop())
  }
}
