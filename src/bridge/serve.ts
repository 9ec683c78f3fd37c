// The server of the one RPC that both the daemon's control socket and Python's own child speak.
import type { Socket } from 'node:net'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { type BridgeHost, type CallHandler, type CallHandlers, Client } from './client.js'
import { messagesFrom, send, sendError, sendResult } from './lines.js'
import { type Arguments, type ClientMessage, type Hello, PROTOCOL } from './messages.js'

const ALIVE_EVERY_MS = 5000

/** The call `weights.open` is `calls.open` of the module listed as `weights`. A module loads when it is first called. */
const CALL_MODULES = new Map<string, () => Promise<{ calls: CallHandlers }>>([
  ['channel', () => import('./channel.js')],
  ['group', () => import('./group.js')],
  ['handle', () => import('./client.js')],
  ['memory', () => import('./memory.js')],
  ['shared', () => import('./shared.js')],
  ['snapshot', () => import('./snapshot.js')],
  ['weights', () => import('./weights.js')],
])

/** Calls to one module all await the same promise, so they start in the order in which they were sent. */
const loading = new Map<string, Promise<{ calls: CallHandlers }> | undefined>()

async function loadCall(fullName: string, signal: AbortSignal): Promise<CallHandler> {
  const [module, name] = fullName.split('.')
  if (CALL_MODULES.has(module) && !loading.has(module)) loading.set(module, CALL_MODULES.get(module)?.())
  const calls = (await loading.get(module))?.calls ?? {}
  if (!Object.hasOwn(calls, name)) throw new TensorSwapError('PROTOCOL_ERROR', `there is no call ${fullName}`)
  throwIfAborted(signal)
  return calls[name]
}

function checkHello({ command, protocol }: Partial<Hello>): void {
  if (command === 'bridge' && protocol === PROTOCOL) return
  if (!Number.isInteger(protocol) || protocol === PROTOCOL)
    throw new TensorSwapError('PROTOCOL_ERROR', "a client's first line is a hello that names its protocol")
  const versions = `the client speaks bridge protocol ${protocol} and this tensorswap speaks ${PROTOCOL}`
  const advice = 'install the command and the Python package from one release, and restart the daemon if one runs'
  throw new TensorSwapError('UNSUPPORTED_FORMAT', `${versions}, so nothing was done; ${advice}`)
}

/** Runs a client's calls side by side. Resolves once the client has gone and all that it had open is closed. */
async function serveCalls(socket: Socket, messages: AsyncIterable<object>, host: BridgeHost): Promise<void> {
  const client = new Client(host)
  const running = new Map<number, { controller: AbortController; ended: Promise<void> }>()
  const answer = async (id: number, name: string, args: Arguments, signal: AbortSignal): Promise<void> => {
    try {
      const call = host.calls?.get(name) ?? (await loadCall(name, signal))
      const report = (progress: unknown): void => send(socket, { type: 'progress', id, progress })
      await sendResult(socket, id, (await call(args as never, client, signal, report)) ?? null)
    } catch (error) {
      sendError(socket, error, id)
    }
  }
  const start = (id: number, name: string, args: Arguments = {}): void => {
    if (!Number.isSafeInteger(id) || id < 0 || typeof name !== 'string' || typeof args !== 'object' || args === null)
      throw new TensorSwapError(
        'PROTOCOL_ERROR',
        'a call has a whole number as its id, a name, and an object of arguments',
      )
    if (running.has(id)) throw new TensorSwapError('PROTOCOL_ERROR', `call ${id} is already running`)
    const controller = new AbortController()
    running.set(id, { controller, ended: answer(id, name, args, controller.signal).finally(() => running.delete(id)) })
  }
  try {
    for await (const message of messages as AsyncIterable<ClientMessage>) {
      if ('cancel' in message) running.get(message.cancel)?.controller.abort('the call was cancelled')
      else start(message.id, message.call, message.args)
    }
  } catch (error) {
    sendError(socket, error)
  }
  for (const { controller } of running.values()) controller.abort('the client has gone')
  const warn = (error: unknown): void => host.onWarning(asTensorSwapError(error).message)
  // Some calls end only when what they wait on closes, and some open one thing more as they end.
  await Promise.all([client.close(warn), ...[...running.values()].map(({ ended }) => ended)])
  await client.close(warn)
}

/** Serves one connection to its end. `hostFor` is given the options of the client's hello, and may refuse them. */
export async function serveBridge(
  socket: Socket,
  hostFor: (options: Arguments) => BridgeHost | Promise<BridgeHost>,
): Promise<void> {
  const messages = messagesFrom(socket)
  const timer = setInterval(() => socket.writableLength === 0 && send(socket, { type: 'alive' }), ALIVE_EVERY_MS)
  try {
    const hello: Partial<Hello> | undefined = (await messages.next()).value
    if (hello === undefined) return
    checkHello(hello)
    const host = await hostFor(hello.options ?? {})
    send(socket, { type: 'ready', protocol: PROTOCOL })
    await serveCalls(socket, messages, host)
  } catch (error) {
    sendError(socket, error)
  } finally {
    clearInterval(timer)
    await messages.return(undefined)
    // Whatever the client is still writing is discarded, so that it gets as far as reading an error.
    socket.resume().end()
  }
}
