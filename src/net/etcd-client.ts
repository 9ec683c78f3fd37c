import http from 'node:http'
import https from 'node:https'
import { messageOf, TensorSwapError } from '../errors.js'

const MAX_MESSAGE_CHARACTERS = 256 * 1024 * 1024

interface Endpoint {
  /** With no user or password, so it may be shown. */
  origin: string
  login?: { name: string; password: string }
  transport: typeof http | typeof https
  agent: http.Agent
  token?: Promise<string>
}

function parseEndpoint(text: string, index: number): Endpoint {
  try {
    const url = new URL(text)
    if (url.protocol === 'http:' || url.protocol === 'https:') {
      const transport = url.protocol === 'https:' ? https : http
      const login = { name: decodeURIComponent(url.username), password: decodeURIComponent(url.password) }
      const agent = new transport.Agent({ keepAlive: true, noDelay: true })
      return { origin: url.origin, login: login.name ? login : undefined, transport, agent }
    }
  } catch {
    // The parser's error would repeat the URL, and so the password.
  }
  throw new TensorSwapError('BAD_ARGUMENT', `etcd URL number ${index + 1} is not http(s)://[user:password@]host:port`)
}

interface Reply {
  result?: unknown
  message?: string
  error?: string | { message?: string }
}

/** What etcd says when trying again cannot help. */
const REFUSAL = /authentication failed|permission denied|user name is empty|space exceeded|request is too large/

export const isRefusal = (error: unknown): boolean => error instanceof TensorSwapError && error.code === 'REFUSED'

/** Requests to etcd's v3 JSON gateway. A failure moves on to the next endpoint, and trying again is the caller's job. */
export class EtcdClient {
  readonly #endpoints: Endpoint[]
  readonly #timeoutMs: number
  #current = 0

  constructor(urls: string[], timeoutMs: number) {
    if (urls.length === 0) throw new TensorSwapError('BAD_ARGUMENT', 'etcd needs at least one URL')
    this.#endpoints = urls.map(parseEndpoint)
    this.#timeoutMs = timeoutMs
  }

  async call<Result>(path: string, body: object): Promise<Result> {
    let result: Result | undefined
    await this.#use(async (endpoint, token) => {
      result = await this.#call<Result>(endpoint, token, path, body)
    })
    return result as Result
  }

  /** Hands over each message of an answer that has no end, until it breaks or is aborted. */
  stream<Result>(path: string, body: object, signal: AbortSignal, take: (result: Result) => void): Promise<void> {
    return this.#use((endpoint, token) => post(endpoint, token, path, body, signal, take), signal)
  }

  close(): void {
    for (const { agent } of this.#endpoints) agent.destroy()
  }

  async #use(work: (endpoint: Endpoint, token: string) => Promise<void>, signal?: AbortSignal): Promise<void> {
    const index = this.#current
    const endpoint = this.#endpoints[index]
    try {
      endpoint.token ??= this.#logIn(endpoint)
      await work(endpoint, await endpoint.token)
    } catch (error) {
      if (signal?.aborted) return
      // A token lapses when it is not used, and with a restart.
      endpoint.token = undefined
      if (this.#current === index) this.#current = (index + 1) % this.#endpoints.length
      const reason = messageOf(error)
      throw new TensorSwapError(
        REFUSAL.test(reason) ? 'REFUSED' : 'UNREACHABLE',
        `etcd at ${endpoint.origin}: ${reason}`,
      )
    }
  }

  async #logIn(endpoint: Endpoint): Promise<string> {
    if (!endpoint.login) return ''
    try {
      return (await this.#call<{ token: string }>(endpoint, '', 'auth/authenticate', endpoint.login)).token
    } catch (error) {
      if (messageOf(error).includes('authentication is not enabled')) return ''
      throw error
    }
  }

  async #call<Result>(endpoint: Endpoint, token: string, path: string, body: object): Promise<Result> {
    const signal = AbortSignal.timeout(Math.ceil(this.#timeoutMs))
    const results: Result[] = []
    try {
      await post<Result>(endpoint, token, path, body, signal, (result) => results.push(result))
    } catch (error) {
      throw signal.aborted ? new Error(`no answer in ${Math.ceil(this.#timeoutMs)} ms`) : error
    }
    if (results.length === 0) throw new Error('an empty answer')
    return results[0]
  }
}

async function post<Result>(
  { origin, transport, agent }: Endpoint,
  token: string,
  path: string,
  body: object,
  signal: AbortSignal,
  take: (result: Result) => void,
): Promise<void> {
  // Without `hasleader`, a server that is cut off from its cluster would keep a watch open and say nothing.
  const headers = { 'grpc-metadata-hasleader': 'true', ...(token ? { authorization: token } : {}) }
  const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
    const request = transport.request(`${origin}/v3/${path}`, { method: 'POST', agent, headers, signal }, resolve)
    request.on('error', reject).end(JSON.stringify(body))
  })
  let rest = ''
  for await (const text of response.setEncoding('utf8') as AsyncIterable<string>) {
    const lines = text.split('\n')
    lines[0] = rest + lines[0]
    rest = lines.pop() ?? ''
    if (rest.length > MAX_MESSAGE_CHARACTERS) throw new Error('an answer that is too long')
    for (const line of lines) take(parseReply(line, response))
  }
  if (rest !== '') take(parseReply(rest, response))
}

function parseReply<Result>(line: string, { statusCode }: http.IncomingMessage): Result {
  let reply: Reply
  try {
    reply = { ...JSON.parse(line) }
  } catch {
    throw new Error(`status ${statusCode}, and an answer that is not from etcd 3.4 or later`)
  }
  if (statusCode === 200 && !reply.error) return (reply.result ?? reply) as Result
  throw new Error(
    reply.message ??
      (typeof reply.error === 'object' && reply.error?.message ? reply.error.message : `status ${statusCode}`),
  )
}
