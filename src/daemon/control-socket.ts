// Both ends of the daemon's control socket. It speaks the bridge's protocol, with the daemon's own calls added.
import type { EventEmitter } from 'node:events'
import { rmSync } from 'node:fs'
import type { Socket } from 'node:net'
import { dirname } from 'node:path'
import { createInterface } from 'node:readline'
import type { BridgeHost } from '../bridge/client.js'
import { send } from '../bridge/lines.js'
import { type BridgeMessage, PROTOCOL } from '../bridge/messages.js'
import { serveBridge } from '../bridge/serve.js'
import { errnoOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { diskError } from '../store/disk-error.js'
import { daemonCalls } from './calls.js'
import type { Daemon } from './daemon.js'
import type { ProgressOf, Requests, Results } from './messages.js'
import { checkOwner, connectTo, SocketListener } from './socket-file.js'
import type { TeamCommands } from './team/commands.js'

/** A daemon that runs says that it is alive far more often than this. */
const SILENCE_MS = 30_000

export interface ControlOptions {
  peer: BridgeHost['peer']
  team: TeamCommands
  /** Where blocks are kept for Python clients. It is emptied when the socket opens and closes. */
  keptFolder: string
  /** The peer's warnings, which are passed on to every client. */
  warnings: EventEmitter<{ warning: [string] }>
}

/** Resolves, once it listens, to a function that stops it. */
export async function serveControl(path: string, daemon: Daemon, options: ControlOptions): Promise<() => void> {
  const { peer, keptFolder, warnings } = options
  const onWarning = (message: string): void => void warnings.emit('warning', message)
  const host = {
    peer,
    onWarning,
    keptFolder,
    sharedFolder: dirname(path),
    isDaemon: true,
    held: daemon,
    calls: daemonCalls(daemon, options.team),
  }
  const emptyKeptFolder = (): void => {
    try {
      rmSync(keptFolder, { recursive: true, force: true })
    } catch (error) {
      // The next start or stop tries again.
      onWarning(diskError(error, `remove ${keptFolder}`).message)
    }
  }
  const onClient = (socket: Socket): void => {
    const passOn = (message: string): void => send(socket, { type: 'warning', message })
    warnings.setMaxListeners(0).on('warning', passOn)
    socket.on('error', () => {}).once('close', () => warnings.off('warning', passOn))
    void serveBridge(socket, () => host)
  }
  emptyKeptFolder()
  const listener = new SocketListener(path, onClient, onWarning)
  await listener.start()
  return () => {
    listener.close()
    emptyKeptFolder()
  }
}

/** Makes one call, on a connection of its own. */
export async function askDaemon<Command extends keyof Requests>(
  path: string,
  { command, ...args }: { command: Command } & Requests[Command],
  signal: AbortSignal,
  onProgress?: (progress: ProgressOf<Command>) => void,
): Promise<Results[Command]> {
  await checkOwner(path)
  const socket = await connectTo(path)
  if (socket === undefined) {
    const advice = 'start tensorswap daemon with the same --home'
    throw new TensorSwapError('UNREACHABLE', `no daemon is listening at ${path}; ${advice}`)
  }
  const lines = createInterface({ input: socket, signal }).on('error', () => {})
  let problem = new TensorSwapError('UNREACHABLE', `the daemon at ${path} ended before it answered`)
  socket.setTimeout(SILENCE_MS, () => {
    problem = new TensorSwapError('TIMEOUT', `the daemon at ${path} has said nothing for ${SILENCE_MS / 1000} s`)
    lines.close()
  })
  // One write carries both lines, so that a daemon that refuses the hello cannot close the socket between them.
  socket.cork()
  send(socket, { command: 'bridge', protocol: PROTOCOL })
  send(socket, { id: 0, call: `daemon.${command}`, args })
  socket.uncork()
  try {
    for await (const line of lines) {
      const reply: BridgeMessage = JSON.parse(line)
      if (reply.type === 'progress') onProgress?.(reply.progress as ProgressOf<Command>)
      if (reply.type === 'result') return reply.result as Results[Command]
      if (reply.type === 'error') throw new TensorSwapError(reply.code, reply.message, { retryable: reply.retryable })
    }
  } catch (error) {
    if (errnoOf(error) !== 'ECONNRESET' && errnoOf(error) !== 'EPIPE') throw error
  } finally {
    // Closing the interface is what takes its listener off the signal.
    lines.close()
    socket.destroy()
  }
  throwIfAborted(signal)
  throw problem
}
