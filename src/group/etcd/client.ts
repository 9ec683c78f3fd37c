import { messageOf, TensorSwapError } from '../../errors.js'
import { httpFor } from '../../worker/address-space.js'
import { EtcdError, readToken } from './answers.js'
import type { CredentialFiles } from './credentials.js'
import { post, type Request, type Server } from './http.js'
import { EtcdTls } from './tls.js'

interface Endpoint extends Server {
  login?: { name: string; password: string }
  /** Empty if there is no login, or etcd's authentication was off when it was last tried. */
  token?: Promise<string>
  hasAnswered?: true
}

/** Checks an answer, and gives what the caller needs of it. */
type Reader<Result> = (answer: Record<string, unknown>) => Result

function parseEndpoint(text: string, index: number): Endpoint {
  try {
    const url = new URL(text)
    if (url.protocol === 'http:' || url.protocol === 'https:') {
      const transport = httpFor(url)
      const login = { name: decodeURIComponent(url.username), password: decodeURIComponent(url.password) }
      const agent = new transport.Agent({ keepAlive: true, noDelay: true })
      return { origin: url.origin, login: login.name ? login : undefined, transport, agent }
    }
  } catch {
    // The parser's error would repeat the URL, and so the password.
  }
  throw new TensorSwapError('BAD_ARGUMENT', `etcd URL number ${index + 1} is not http(s)://[user:password@]host:port`)
}

/**
 * What etcd says of a token that is absent, has lapsed, or is older than a change to its users. Early releases of 3.4
 * call each of these a denied permission on a watch.
 */
const STALE_TOKEN = /user name is empty|invalid auth token|revision of auth store is old|permission denied/
/** Authentication may be turned on, or a user changed, between a login and its use, so one new login is too few. */
const MAX_LOGINS = 2

const LOG_IN = 'it needs a login, so put a user and a password in the URL'
/** Errors of etcd that no retry can help, each with the advice for the user. */
const REFUSALS: [RegExp, string][] = [
  [/authentication failed/, 'correct the user and password in the URL'],
  [/user name is empty/, LOG_IN],
  [/permission denied/, 'let the user read and write under tensorswap/'],
  [/common name as the user/, 'give --etcd-cert a certificate with no CN, and put a user and a password in the URL'],
  [/serves only TLS/, 'write https:// in its URL'],
  [/space exceeded/, 'compact and defragment it, disarm its alarm, and run it with --auto-compaction-retention'],
  [/request is too large/, 'raise its --max-request-bytes'],
  [/gateway is off/, 'set `enable-grpc-gateway: true` in its config file, or run it with --enable-grpc-gateway'],
  [/version is too old/, 'use etcd 3.4 or later'],
]

const says = (error: unknown, words: RegExp): boolean => error instanceof EtcdError && words.test(error.message)

export const isRefusal = (error: unknown): boolean => error instanceof TensorSwapError && error.code === 'REFUSED'

/** One end has turned the other's certificate down. While certificates are being rotated, that may pass. */
export class HandshakeRefusal extends TensorSwapError {}

/** Requests to etcd's v3 JSON gateway. A failure moves on to the next endpoint, and trying again is the caller's job. */
export class EtcdClient {
  readonly #endpoints: Endpoint[]
  readonly #timeoutMs: number
  readonly #tls: EtcdTls
  #current = 0

  constructor(urls: readonly string[], timeoutMs: number, files: CredentialFiles = {}) {
    if (urls.length === 0) throw new TensorSwapError('BAD_ARGUMENT', 'etcd needs at least one URL')
    this.#endpoints = urls.map(parseEndpoint)
    this.#timeoutMs = Math.ceil(timeoutMs)
    this.#tls = new EtcdTls(files)
    for (const { origin, agent } of this.#endpoints) if (origin.startsWith('https:')) this.#tls.secure(agent)
  }

  /** `index` chooses the endpoint, in place of the one that last worked. */
  call<Result>(path: string, body: object, read: Reader<Result>, index = this.#current): Promise<Result> {
    return this.#use(index, (endpoint, token) => this.#call(endpoint, token, path, body, read))
  }

  /** Hands over each message of an answer that has no end, until it breaks or is aborted. */
  stream(request: Request): Promise<void> {
    return this.#use(this.#current, async (endpoint, token) => {
      await post(endpoint, token, request).catch((error) => {
        if (!request.signal.aborted) throw error
      })
    })
  }

  close(): void {
    for (const { agent } of this.#endpoints) agent.destroy()
  }

  async #use<Result>(index: number, work: (endpoint: Endpoint, token: string) => Promise<Result>): Promise<Result> {
    const endpoint = this.#endpoints[index]
    for (let logins = 0; ; logins++) {
      endpoint.token ??= this.#logIn(endpoint)
      const { token } = endpoint
      try {
        const result = await work(endpoint, await token)
        endpoint.hasAnswered = true
        return result
      } catch (error) {
        // Another request may have logged in again meanwhile, and its token is the newer.
        if (endpoint.token === token) endpoint.token = undefined
        // etcd checks the token before it does anything, so the request has had no effect.
        if (endpoint.login && logins < MAX_LOGINS && says(error, STALE_TOKEN)) continue
        if (this.#current === index) this.#current = (index + 1) % this.#endpoints.length
        throw this.#explain(error, endpoint)
      }
    }
  }

  #explain(error: unknown, { origin, login, hasAnswered }: Endpoint): TensorSwapError {
    const handshake = error instanceof EtcdError ? undefined : this.#tls.explain(error)
    if (handshake) return new HandshakeRefusal('REFUSED', `etcd at ${origin}: ${handshake}`)
    const problem = `etcd at ${origin}: ${messageOf(error)}`
    // Behind client certificates, the gateway makes a request that has no login under its own name.
    const advice =
      !login && says(error, /permission denied/) ? LOG_IN : REFUSALS.find(([words]) => says(error, words))?.[1]
    if (advice) return new TensorSwapError('REFUSED', `${problem}; ${advice}`)
    const guess = hasAnswered ? undefined : this.#tls.guess(error, origin)
    return new TensorSwapError('UNREACHABLE', guess ? `${problem}; ${guess}` : problem)
  }

  async #logIn(endpoint: Endpoint): Promise<string> {
    if (!endpoint.login) return ''
    try {
      return await this.#call(endpoint, '', 'auth/authenticate', endpoint.login, readToken)
    } catch (error) {
      if (says(error, /authentication is not enabled/)) return ''
      throw error
    }
  }

  async #call<Result>(
    server: Server,
    token: string,
    path: string,
    body: object,
    read: Reader<Result>,
  ): Promise<Result> {
    const signal = AbortSignal.timeout(this.#timeoutMs)
    let first: Record<string, unknown> | undefined
    const take: Request['take'] = (answer) => {
      first ??= answer
    }
    try {
      await post(server, token, { path, body, signal, take })
    } catch (error) {
      throw signal.aborted ? new Error(`no answer in ${this.#timeoutMs} ms`) : error
    }
    if (first === undefined) throw new Error('an empty answer')
    return read(first)
  }
}
