// One request to one etcd server's JSON gateway.
import type http from 'node:http'
import { EtcdError, isFields } from './answers.js'

const MAX_MESSAGE_CHARACTERS = 256 * 1024 * 1024
/** What etcd refuses in plain text before its gateway sees the request, and our words for each. */
const PLAIN_REFUSALS = [
  ['CommonName of client sending a request', "its JSON gateway cannot take a certificate's common name as the user"],
  ['HTTP request to an HTTPS server', 'it serves only TLS'],
]

export interface Server {
  /** With no user or password, so it may be shown. */
  origin: string
  transport: Pick<typeof http, 'request'>
  agent: http.Agent
}

export interface Request {
  path: string
  body: object
  signal: AbortSignal
  /** Given each message of the answer. */
  take(answer: Record<string, unknown>): void
}

function send(
  { origin, transport, agent }: Server,
  path: string,
  { signal, ...options }: http.RequestOptions & { signal: AbortSignal },
  body?: string,
): Promise<http.IncomingMessage> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted()
    const request = transport.request(`${origin}${path}`, { ...options, agent }, resolve)
    // Node's own `signal` option throws an uncaught error if it aborts just as the answer ends.
    const abort = () => request.destroy()
    signal.addEventListener('abort', abort)
    request.on('close', () => signal.removeEventListener('abort', abort))
    request.on('error', reject).end(body)
  })
}

/** Each line that is a JSON object. Any other is given under `text`, as an error. */
async function* messagesOf(response: http.IncomingMessage): AsyncGenerator<Record<string, unknown>> {
  const parse = (line: string): Record<string, unknown> => {
    try {
      const message: unknown = JSON.parse(line)
      return isFields(message) ? message : { error: true, text: line }
    } catch {
      return { error: true, text: line }
    }
  }
  let rest = ''
  for await (const text of response.setEncoding('utf8') as AsyncIterable<string>) {
    const lines = text.split('\n')
    lines[0] = rest + lines[0]
    rest = lines.pop() ?? ''
    if (rest.length > MAX_MESSAGE_CHARACTERS) throw new Error('an answer that is too long')
    for (const line of lines) yield parse(line)
  }
  if (rest !== '') yield parse(rest)
}

/** etcd tells its version with or without the gateway, which is how the causes of a 404 are told apart. */
async function whyNotFound(server: Server, signal: AbortSignal): Promise<Error> {
  for await (const message of messagesOf(await send(server, '/version', { signal }))) {
    const [, major, minor] =
      /^(\d{1,4})\.(\d{1,4})/.exec(typeof message.etcdserver === 'string' ? message.etcdserver : '') ?? []
    if (major === undefined) break
    const isOld = Number(major) < 3 || (Number(major) === 3 && Number(minor) < 4)
    return new EtcdError(isOld ? `its version is too old, at ${major}.${minor}` : 'its JSON gateway is off')
  }
  return new Error("status 404, and no sign of etcd; give the URL of etcd's client port")
}

/** Resolves when the answer ends. Throws an `EtcdError` if etcd declines. */
export async function post(server: Server, token: string, { path, body, signal, take }: Request): Promise<void> {
  // Without `hasleader`, a server that is cut off from its cluster would keep a watch open and say nothing.
  const headers = { 'grpc-metadata-hasleader': 'true', ...(token ? { authorization: token } : {}) }
  const response = await send(server, `/v3/${path}`, { method: 'POST', headers, signal }, JSON.stringify(body))
  const { statusCode } = response
  for await (const message of messagesOf(response)) {
    if (statusCode === 200 && !message.error) {
      take(isFields(message.result) ? message.result : message)
      continue
    }
    // A call's error is at the top of its answer, and a stream's is under `error`.
    const reason = (isFields(message.error) ? message.error : message).message
    // etcd's own 404, as for a lease that is gone, gives a reason.
    if (typeof reason === 'string' && (statusCode !== 404 || reason.startsWith('etcdserver:')))
      throw new EtcdError(reason)
    if (statusCode === 404) break
    const plain = PLAIN_REFUSALS.find(([words]) => typeof message.text === 'string' && message.text.includes(words))
    if (plain !== undefined) throw new EtcdError(plain[1])
    throw new Error(`status ${statusCode}, and an answer that is not etcd's`)
  }
  if (statusCode === 404) throw await whyNotFound(server, signal)
  if (statusCode !== 200) throw new Error(`status ${statusCode}`)
}
