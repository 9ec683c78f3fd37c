import type { EventEmitter } from 'node:events'
import { rmSync } from 'node:fs'
import type { Socket } from 'node:net'
import { dirname } from 'node:path'
import { createInterface } from 'node:readline'
import { linesFrom } from '../bridge/lines.js'
import { type Hello, PROTOCOL } from '../bridge/messages.js'
import { asTensorSwapError, errnoOf, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Progress } from '../model/api.js'
import type { LocalPeer } from '../peer/peer.js'
import { diskError } from '../store/disk-error.js'
import type { Daemon } from './daemon.js'
import type { Job } from './job.js'
import type { Envelope, Reply, Request, Results } from './messages.js'
import { checkProtocol, parseRequest } from './request.js'
import { checkOwner, connectTo, SocketListener } from './socket-file.js'

const MAX_REQUEST_BYTES = 4 * 2 ** 20
const PROGRESS_EVERY_MS = 250
/** Progress also shows that the daemon lives. */
const SILENCE_MS = 30_000

/** What the daemon lends to clients of the bridge. */
export interface Lent {
  peer: LocalPeer
  /** Emptied when the socket opens and closes. */
  keptFolder: string
  warnings: EventEmitter<{ warning: [string] }>
}

async function bridge(socket: Socket, hello: Hello, { peer, keptFolder, warnings }: Lent, path: string): Promise<void> {
  const { checkHello, send, serveBridge } = await import('../bridge/serve.js')
  checkHello(hello)
  const warn = (message: string): void => send(socket, { type: 'warning', message })
  warnings.setMaxListeners(0).on('warning', warn)
  await serveBridge(socket, { peer, sharedFolder: dirname(path), isDaemon: true, keptFolder })
  warnings.off('warning', warn)
}

/** A home that cannot be read is when the status is wanted most. */
async function statusOf(daemon: Daemon): Promise<Results['status']> {
  const found = await daemon.copies().then(
    (copies) => ({ copies, warnings: [] }),
    (error) => ({ copies: [], warnings: [messageOf(error)] }),
  )
  return { ...daemon.status(), ...found, warnings: [...found.warnings, ...daemon.channels.leaks] }
}

async function answer(socket: Socket, daemon: Daemon, lent: Lent, path: string): Promise<void> {
  const reply = (message: Reply): void => void socket.write(`${JSON.stringify({ ...message, protocol: PROTOCOL })}\n`)
  let job: Job | undefined
  const timer = setInterval(() => reply({ type: 'progress', progress: job?.progress }), PROGRESS_EVERY_MS)
  const carryOut = async (request: Request): Promise<Results[keyof Results]> => {
    if (request.command === 'status') return statusOf(daemon)
    if (request.command === 'peers') return daemon.cluster(request.model)
    if (request.command === 'publish') return daemon.channels.publish(request)
    if (request.command === 'rmChannel') return daemon.channels.remove(request.name).then(() => request.name)
    if (request.command === 'rm') return daemon.remove(request.root, request.force === true)
    const onJob = (made: Job): void => {
      job = made
    }
    return daemon.add(request.order, request.newSecret, onJob, request.overwrite === true)
  }
  try {
    let request: Request | Hello | undefined
    const lines = linesFrom(socket, MAX_REQUEST_BYTES)
    for await (const line of lines) {
      request = parseRequest(line)
      lines.close()
      break
    }
    if (request?.command === 'bridge') {
      clearInterval(timer)
      await bridge(socket, request, lent, path)
    } else if (request !== undefined) reply({ type: 'result', result: await carryOut(request) })
  } catch (error) {
    const { code, message, retryable } = asTensorSwapError(error)
    reply({ type: 'error', code, message, retryable })
  } finally {
    clearInterval(timer)
    socket.resume().end()
  }
}

/** Resolves, once it listens, to a function that stops it. */
export async function serveControl(path: string, daemon: Daemon, lent: Lent): Promise<() => void> {
  const { onWarning } = lent.peer.settings
  const forgetKept = (): void => {
    try {
      rmSync(lent.keptFolder, { recursive: true, force: true })
    } catch (error) {
      // The next start or stop tries again.
      onWarning(diskError(error, `remove ${lent.keptFolder}`).message)
    }
  }
  forgetKept()
  const onClient = (socket: Socket): void => {
    // A client that goes away, as at Ctrl-C, leaves its work running.
    socket.on('error', () => {})
    void answer(socket, daemon, lent, path)
  }
  const listener = new SocketListener(path, onClient, onWarning)
  await listener.start()
  return () => {
    listener.close()
    forgetKept()
  }
}

export async function askDaemon<Asked extends Request>(
  path: string,
  request: Asked,
  signal: AbortSignal,
  onProgress?: (progress: Progress) => void,
): Promise<Results[Asked['command']]> {
  await checkOwner(path)
  const socket = await connectTo(path)
  if (socket === undefined) {
    throw new TensorSwapError(
      'UNREACHABLE',
      `no daemon is listening at ${path}; start tensorswap daemon with the same --home`,
    )
  }
  const lines = createInterface({ input: socket, signal }).on('error', () => {})
  let problem = new TensorSwapError('UNREACHABLE', `the daemon at ${path} ended before it answered`)
  socket.setTimeout(SILENCE_MS, () => {
    problem = new TensorSwapError('TIMEOUT', `the daemon at ${path} has said nothing for ${SILENCE_MS / 1000} s`)
    lines.close()
  })
  const envelope: Envelope = { command: 'control', protocol: PROTOCOL, request }
  socket.write(`${JSON.stringify(envelope)}\n`)
  try {
    for await (const line of lines) {
      const reply: Reply & { protocol?: unknown } = JSON.parse(line)
      checkProtocol(reply.protocol)
      if (reply.type === 'result') return reply.result as Results[Asked['command']]
      if (reply.type === 'error')
        problem = new TensorSwapError(reply.code, reply.message, { retryable: reply.retryable })
      else if (reply.progress !== undefined) onProgress?.(reply.progress)
    }
  } catch (error) {
    if (errnoOf(error) !== 'ECONNRESET' && errnoOf(error) !== 'EPIPE') throw error
  } finally {
    // Only this takes its listener off the signal.
    lines.close()
    socket.destroy()
  }
  throwIfAborted(signal)
  throw problem
}
