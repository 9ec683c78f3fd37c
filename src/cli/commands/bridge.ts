// The hidden command that the Python package starts when it uses no daemon. It inherits its socket.
import { fstat } from 'node:fs'
import { Socket } from 'node:net'
import { tmpdir } from 'node:os'
import { promisify } from 'node:util'
import { Command } from 'commander'
import { badArgument } from '../../arguments.js'
import { send } from '../../bridge/lines.js'
import type { Arguments } from '../../bridge/messages.js'
import { serveBridge } from '../../bridge/serve.js'
import type { Backend } from '../../peer/backend/backend.js'
import { createBackend } from '../../peer/backend/create.js'
import { publisherStart } from '../../peer/backend/publisher-start.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, repeated, withPeerFlags } from '../peer-flags.js'
import { badUsage } from '../units.js'

/** How long a tidy end may take once the client has gone. */
const STOP_MS = 3000
const CHECK_PARENT_MS = 500

/** Reads keywords by the command line's own table of options, so that a new option needs no new client. */
function flagsOf(keywords: Arguments): PeerFlags {
  const { options } = withPeerFlags(new Command())
  const nameOf = (flag: string): string => flag.replace(/^no-/, '').replaceAll('-', '_')
  const flags: Arguments = {}
  for (const [keyword, value] of Object.entries(keywords)) {
    const name = keyword === 'peers' ? 'peer' : keyword
    const option = options.find((each) => [nameOf(each.name()), each.name().replaceAll('-', '_')].includes(name))
    if (option === undefined) {
      const known = options.map((each) => nameOf(each.name())).join(', ')
      throw badUsage(`there is no option '${keyword}'; the peer options are socket, ${known}`)
    }
    const textOf = (item: unknown): string => {
      if (typeof item === 'boolean') return item ? 'on' : 'off'
      if (typeof item === 'string' || typeof item === 'number') return String(item)
      throw badArgument(keyword, 'a string or a number', item)
    }
    const key = option.attributeName()
    if (option.required) flags[key] = option.parseArg === repeated ? [value].flat().map(textOf) : textOf(value)
    else if (typeof value === 'boolean') flags[key] = name.startsWith('no_') ? !value : value
    else throw badArgument(keyword, 'True or False', value)
  }
  return flags
}

async function startPeer(
  { publishes, ...options }: Arguments,
  onWarning: (message: string) => void,
  signal: AbortSignal,
) {
  const peer = createBackend({ ...peerOptionsOf(flagsOf(options)), onWarning })
  const start = typeof publishes === 'string' ? await publisherStart(peer.settings, publishes) : {}
  await peer.start({ ...start, signal }).catch(async (error) => {
    await peer.stop()
    throw error
  })
  return peer
}

async function sharedBridge(fd: number, path: string, keptFolder: string | undefined, signal: AbortSignal) {
  const { serveShared } = await import('../shared-bridge.js')
  const gone = new AbortController()
  const onLeft = (): void => {
    gone.abort()
    setTimeout(() => process.exit(0), STOP_MS)
  }
  await serveShared({ fd, path, keptFolder, signal, onLeft, startPeer: (...given) => startPeer(...given, gone.signal) })
}

async function bridge(descriptor: string, flags: { shared?: string; kept?: string }, { signal }: Run): Promise<void> {
  const fd = Number(descriptor)
  const stats = await promisify(fstat)(fd).catch(() => undefined)
  if (!stats?.isSocket()) throw badUsage('bridge is for the Python package, which starts it on a socket')
  if (flags.shared !== undefined) return sharedBridge(fd, flags.shared, flags.kept, signal)
  const socket = new Socket({ fd, readable: true, writable: true }).on('error', () => {})
  const gone = new AbortController()
  const leave = (): void => {
    gone.abort()
    socket.destroy()
    setTimeout(() => process.exit(0), STOP_MS)
  }
  socket.once('end', leave).once('close', leave)
  signal.addEventListener('abort', leave)
  // A process that the client forked may hold the socket open after the client has died.
  const parent = process.ppid
  setInterval(() => process.ppid !== parent && leave(), CHECK_PARENT_MS)

  let peer: Backend | undefined
  const onWarning = (message: string): void => send(socket, { type: 'warning', message })
  await serveBridge(socket, async (options) => {
    peer = await startPeer(options, onWarning, gone.signal)
    return { peer, onWarning, sharedFolder: tmpdir(), isDaemon: false }
  })
  await peer?.stop()
}

export function define(command: Command, run: Run): void {
  command
    .argument('<fd>')
    .option('--shared <path>', 'the descriptor listens at this path, for the ranks of a host')
    .option('--kept <dir>', 'where their blocks are kept')
    .action((fd, flags) => bridge(fd, flags, run))
}
