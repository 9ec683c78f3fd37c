import { createHash } from 'node:crypto'
import { type EventEmitter, once } from 'node:events'
import { rmSync } from 'node:fs'
import { lstat, mkdir, rm } from 'node:fs/promises'
import { connect, createServer, type Socket } from 'node:net'
import { dirname, resolve } from 'node:path'
import { createInterface } from 'node:readline'
import { linesFrom } from '../bridge/lines.js'
import type { Hello } from '../bridge/messages.js'
import { asTensorSwapError, errnoOf, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Progress } from '../peer/api.js'
import type { LocalPeer } from '../peer/peer.js'
import { diskError, ifPresent, onDisk } from '../store/disk-error.js'
import type { Daemon } from './daemon.js'
import type { Job } from './job.js'
import type { Reply, Request, Results } from './messages.js'
import { parseRequest } from './request.js'

/** The longest path that a socket can have on both Linux and macOS. A longer one would be cut short silently. */
const MAX_PATH_BYTES = 103
const MAX_REQUEST_BYTES = 4 * 2 ** 20
const PROGRESS_EVERY_MS = 250
/** Progress also shows that the daemon lives. */
const SILENCE_MS = 30_000

/** Under /tmp, because a home may be on NFS, and the daemon and its clients may not share an environment. */
function defaultFolder(): string {
  return `/tmp/tensorswap-${process.getuid?.()}`
}

export function socketPath(given: string | undefined, home: string): string {
  const name = createHash('sha256').update(home).digest('hex').slice(0, 16)
  const path = resolve(given ?? `${defaultFolder()}/${name}.sock`)
  if (Buffer.byteLength(path) <= MAX_PATH_BYTES) return path
  throw new TensorSwapError('BAD_ARGUMENT', `the socket's path ${path} is longer than ${MAX_PATH_BYTES} bytes`)
}

async function open(path: string): Promise<Socket | undefined> {
  const socket = connect(path)
  try {
    await once(socket, 'connect')
    return socket
  } catch (error) {
    if (errnoOf(error) === 'ENOENT' || errnoOf(error) === 'ECONNREFUSED') return undefined
    throw diskError(error, `reach the daemon at ${path}`)
  }
}

/** Tickets pass over the socket, so it must not be one that another user has put there. */
async function checkOwner(path: string): Promise<void> {
  const owner = (await onDisk(`read ${path}`, () => ifPresent(lstat(path))))?.uid
  if (owner === undefined || owner === process.getuid?.()) return
  throw new TensorSwapError(
    'PERMISSION_DENIED',
    `${path} belongs to another user; run as that user, or name a --socket`,
  )
}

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
  return { ...daemon.status(), ...found }
}

async function answer(socket: Socket, daemon: Daemon, lent: Lent, path: string): Promise<void> {
  const reply = (message: Reply): void => void socket.write(`${JSON.stringify(message)}\n`)
  let job: Job | undefined
  const timer = setInterval(() => reply({ type: 'progress', progress: job?.progress }), PROGRESS_EVERY_MS)
  const carryOut = async (request: Request): Promise<Results[keyof Results]> => {
    if (request.command === 'status') return statusOf(daemon)
    if (request.command === 'peers') return daemon.cluster(request.model)
    if (request.command === 'publish') return daemon.channels.publish(request)
    if (request.command === 'rmChannel') return daemon.channels.remove(request.name).then(() => request.name)
    if (request.command === 'rm') return daemon.remove(request.root)
    if (request.command !== 'add') throw new TensorSwapError('BAD_ARGUMENT', 'the daemon is too old for this command')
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

/** Resolves, once it listens, to a function that stops it. Only the owner can open the socket. */
export async function serveControl(path: string, daemon: Daemon, lent: Lent): Promise<() => void> {
  const other = await open(path)
  other?.destroy()
  if (other !== undefined) throw new TensorSwapError('ADDRESS_UNAVAILABLE', `another daemon is listening at ${path}`)
  const warn = (error: unknown, doing: string): void => lent.peer.settings.onWarning(diskError(error, doing).message)
  const forgetKept = (): void => {
    try {
      rmSync(lent.keptFolder, { recursive: true, force: true })
    } catch (error) {
      // The next start or stop tries again.
      warn(error, `remove ${lent.keptFolder}`)
    }
  }
  forgetKept()
  // A client that goes away, as at Ctrl-C, leaves its work running.
  const server = createServer(
    (socket) =>
      void answer(
        socket.on('error', () => {}),
        daemon,
        lent,
        path,
      ),
  )
  await onDisk(`listen at ${path}`, async () => {
    await mkdir(dirname(path), { recursive: true, mode: 0o700 })
    if (dirname(path) === defaultFolder()) await checkOwner(dirname(path))
    const stale = await ifPresent(lstat(path))
    if (stale?.isSocket() === false) throw new TensorSwapError('BAD_PATH', `${path} is in the way of the socket`)
    await rm(path, { force: true })
    const umask = process.umask(0o177)
    try {
      server.listen(path)
    } finally {
      process.umask(umask)
    }
    await once(server, 'listening')
  })
  // A lack of descriptors fails one client, and not the daemon.
  server.on('error', (error) => warn(error, `take a client at ${path}`))
  return () => {
    server.close()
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
  const socket = await open(path)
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
  socket.write(`${JSON.stringify(request)}\n`)
  try {
    for await (const line of lines) {
      const reply: Reply = JSON.parse(line)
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
