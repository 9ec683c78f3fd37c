import type { Socket } from 'node:net'
import { checkInteger } from '../arguments.js'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { type BridgeHost, Client } from './client.js'
import { type Call, FAMILIES } from './families.js'
import { linesFrom } from './lines.js'
import { type Arguments, type BridgeMessage, type ClientMessage, type Hello, PROTOCOL } from './messages.js'

const ALIVE_EVERY_MS = 5000
const MAX_LINE_BYTES = 256 * 2 ** 20

const loaded = new Map<string, ReturnType<(typeof FAMILIES)[string]>>()

export function send(socket: Socket, message: BridgeMessage): void {
  if (socket.writable) socket.write(`${JSON.stringify(message)}\n`)
}

export function sendError(socket: Socket, thrown: unknown, id?: number): void {
  const { code, message, retryable } = asTensorSwapError(thrown)
  send(socket, { type: 'error', id, code, message, retryable })
}

export function checkHello({ protocol }: Hello): void {
  if (checkInteger('the protocol', protocol, 1) === PROTOCOL) return
  const versions = `the Python package speaks bridge protocol ${protocol}, and this tensorswap speaks ${PROTOCOL}`
  throw new TensorSwapError('UNSUPPORTED_FORMAT', `${versions}; install both from one release, and restart any daemon`)
}

/** Calls of one family await one promise, so they start in the order in which they were sent. */
async function find(call: string): Promise<Call> {
  const [family, name] = call.split('.')
  if (Object.hasOwn(FAMILIES, family) && !loaded.has(family)) loaded.set(family, FAMILIES[family]())
  const calls = (await loaded.get(family))?.calls ?? {}
  if (!Object.hasOwn(calls, name)) throw new TensorSwapError('UNSUPPORTED_FORMAT', `there is no call ${call}`)
  return calls[name]
}

/** Answers a client whose hello has been checked. Resolves once it has gone and all that it had open is closed. */
export async function serveBridge(socket: Socket, host: BridgeHost): Promise<void> {
  const client = new Client(host)
  const running = new Map<number, { controller: AbortController; ended: Promise<void> }>()
  const start = (id: number, call: string, args: Arguments = {}): void => {
    if (typeof call !== 'string' || typeof args !== 'object' || args === null)
      throw new TensorSwapError('PROTOCOL_ERROR', 'a call has a name, and an object of arguments')
    if (running.has(checkInteger("a call's id", id, 0)))
      throw new TensorSwapError('PROTOCOL_ERROR', `call ${id} is already running`)
    const controller = new AbortController()
    const ended = find(call)
      .then((carryOut) => {
        throwIfAborted(controller.signal)
        return carryOut(args, client, controller.signal)
      })
      .then((result = null) => send(socket, { type: 'result', id, result }))
      .catch((error) => sendError(socket, error, id))
      .finally(() => running.delete(id))
    running.set(id, { controller, ended })
  }
  const timer = setInterval(() => socket.writableLength === 0 && send(socket, { type: 'alive' }), ALIVE_EVERY_MS)
  const lines = linesFrom(socket, MAX_LINE_BYTES)
  socket.once('close', () => lines.close())
  send(socket, { type: 'ready', protocol: PROTOCOL })
  try {
    for await (const line of socket.readable ? lines : []) {
      const message: ClientMessage = JSON.parse(line)
      if ('cancel' in message) running.get(message.cancel)?.controller.abort('the call was cancelled')
      else start(message.id, message.call, message.args)
    }
  } catch (error) {
    sendError(
      socket,
      new TensorSwapError('PROTOCOL_ERROR', `bad line from a client: ${asTensorSwapError(error).message}`),
    )
  }
  clearInterval(timer)
  for (const { controller } of running.values()) controller.abort('the client has gone')
  const warn = (error: unknown): void => host.peer.settings.onWarning(asTensorSwapError(error).message)
  // Some calls end only when what they wait on closes, and some open one thing more as they end.
  await Promise.all([client.close(warn), ...[...running.values()].map(({ ended }) => ended)])
  await client.close(warn)
  socket.end()
}
