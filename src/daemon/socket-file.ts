// The control socket's file: where it is, whose it is, and putting it back.
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { chmod, lstat, mkdir, rm } from 'node:fs/promises'
import { connect, createServer, type Server, type Socket } from 'node:net'
import { dirname, resolve } from 'node:path'
import { errnoOf, TensorSwapError } from '../errors.js'
import { diskError, ifPresent, onDisk } from '../store/disk-error.js'

/** The longest path that a socket can have on both Linux and macOS. A longer one would be cut short silently. */
const MAX_PATH_BYTES = 103
const CHECK_EVERY_MS = 500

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

/** Undefined if nothing listens there. */
export async function connectTo(path: string): Promise<Socket | undefined> {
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
export async function checkOwner(path: string): Promise<void> {
  const owner = (await onDisk(`read ${path}`, () => ifPresent(lstat(path))))?.uid
  if (owner === undefined || owner === process.getuid?.()) return
  throw new TensorSwapError(
    'PERMISSION_DENIED',
    `${path} belongs to another user; run as that user, or name a --socket`,
  )
}

async function inodeAt(path: string): Promise<bigint | undefined> {
  return (await ifPresent(lstat(path, { bigint: true })))?.ino
}

/** Listens at a path, and does so again whenever the file has gone, as it does when a cleaner goes through /tmp. */
export class SocketListener {
  readonly #path: string
  readonly #onClient: (socket: Socket) => void
  readonly #onWarning: (message: string) => void
  #server: Server | undefined
  #inode: bigint | undefined
  #timer: NodeJS.Timeout | undefined
  #lastProblem: string | undefined
  #isClosed = false

  constructor(path: string, onClient: (socket: Socket) => void, onWarning: (message: string) => void) {
    this.#path = path
    this.#onClient = onClient
    this.#onWarning = onWarning
  }

  async start(): Promise<void> {
    await onDisk(`listen at ${this.#path}`, () => this.#listen())
    this.#checkLater()
  }

  /** Clients that are connected stay so. */
  close(): void {
    this.#isClosed = true
    clearTimeout(this.#timer)
    this.#server?.close()
  }

  #checkLater(): void {
    if (!this.#isClosed) this.#timer = setTimeout(() => void this.#check(), CHECK_EVERY_MS).unref()
  }

  async #check(): Promise<void> {
    try {
      const inode = await inodeAt(this.#path)
      if (inode === undefined || inode !== this.#inode) {
        await this.#listen()
        if (!this.#isClosed) this.#onWarning(`the socket ${this.#path} had been removed, and has been put back`)
      }
      this.#lastProblem = undefined
    } catch (error) {
      const { message } = diskError(error, `listen at ${this.#path}`)
      if (message !== this.#lastProblem) this.#onWarning(`${message}; the socket is put back once it can be`)
      this.#lastProblem = message
    }
    this.#checkLater()
  }

  /** Only the owner can open the socket. It replaces nothing but a socket at which nobody listens. */
  async #listen(): Promise<void> {
    const path = this.#path
    await mkdir(dirname(path), { recursive: true, mode: 0o700 })
    if (dirname(path) === defaultFolder()) await checkOwner(dirname(path))
    const standing = await ifPresent(lstat(path))
    if (standing?.isSocket() === false) throw new TensorSwapError('BAD_PATH', `${path} is in the way of the socket`)
    const other = await connectTo(path)
    other?.destroy()
    if (other !== undefined) throw new TensorSwapError('ADDRESS_UNAVAILABLE', `another daemon is listening at ${path}`)
    if (standing !== undefined) await rm(path, { force: true })
    if (this.#isClosed) return
    // Closing a server deletes whatever has its path, so the earlier one must go first.
    this.#server?.close()
    this.#inode = undefined
    const server = createServer(this.#onClient)
    this.#server = server
    // The mask is the whole process's, so it must leave a folder that is being made meanwhile fit for use.
    const umask = process.umask(0o077)
    try {
      server.listen(path)
    } finally {
      process.umask(umask)
    }
    await once(server, 'listening')
    // A lack of descriptors fails one client, and not the daemon.
    server.on('error', (error) => this.#onWarning(diskError(error, `take a client at ${path}`).message))
    this.#inode = await inodeAt(path)
    await ifPresent(chmod(path, 0o600))
  }
}
