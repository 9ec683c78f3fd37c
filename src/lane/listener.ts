import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net'
import type { TLSSocket } from 'node:tls'
import { addon } from '../kernels/addon.js'
import type { LimitLog } from '../limit-log.js'
import { FairShare } from './fair-share.js'
import { type AcceptedLane, descriptorOf } from './socket.js'
import { acceptLane, laneKey } from './tls.js'
import type { LaneKey } from './wire.js'

const MAX_HANDSHAKES_PER_ADDRESS = 1024
const MAX_HANDSHAKES = 4096
const MAX_ATTEMPTS = 4
/** Lanes beyond the first of each session, in the whole peer. Each holds a descriptor and about a frame. */
const MAX_FURTHER_LANES = 64
const HELLO_MS = 10_000
const RECORD_HEADING_BYTES = 5
const MAX_HELLO_BYTES = 16 * 1024
/** An identity stands in the clear in the dialler's first TLS record, and says which thread the connection is for. */
const IDENTITY = /lane-[0-9a-f]{32}/

/** What is done with the connection that names a key. */
export interface Invitation {
  /** Given a descriptor for another thread. Once the lane is open, `redeem` says whether the key was still good. */
  take(accepted: AcceptedLane, redeem: () => boolean): void
  /** Given an open lane, where a descriptor cannot be handed over. */
  takeHere(socket: TLSSocket): void
}

/** The lane port. It gives each connection to whoever issued the key that it names. */
export class LaneListener {
  /** Zero until it listens. */
  port = 0
  /** How many more lanes the peer's sessions may add to their first ones, whichever end dials them. */
  spareLanes = MAX_FURTHER_LANES
  /** Keys are derived from it, so a thread needs it to finish a handshake. */
  readonly laneSeed: Uint8Array
  readonly #servers: Server[] = []
  readonly #sockets = new Set<Socket>()
  readonly #invitations = new Map<string, { invitation: Invitation; attempts: number }>()
  readonly #handshakes: FairShare<Socket>

  constructor({ laneSeed }: { laneSeed: Uint8Array }, tell: LimitLog) {
    this.laneSeed = laneSeed
    const shares = { each: MAX_HANDSHAKES_PER_ADDRESS, all: MAX_HANDSHAKES }
    this.#handshakes = new FairShare(shares, (tcp, limit) => {
      const [what, address] = [`lane handshakes${limit === 'each' ? ' from one address' : ''}`, tcp.remoteAddress]
      tcp.destroy()
      tell(shares[limit], what, `the oldest from ${address} is closed`)
    })
  }

  /** Every call after the first must name the same port. */
  async listen(host: string, port: number): Promise<void> {
    const server = createServer((socket) => this.#accept(socket))
    await once(server.listen({ host, port, ipv6Only: true }), 'listening')
    // An error from here on is a connection that could not be accepted, and its dialler falls back by itself.
    server.on('error', () => {})
    this.#servers.push(server)
    this.port = (server.address() as AddressInfo).port
  }

  /** A key that opens one lane, once. */
  invite(invitation: Invitation): LaneKey {
    const identity = `lane-${randomBytes(16).toString('hex')}`
    this.#invitations.set(identity, { invitation, attempts: 0 })
    return { identity, key: laneKey(this.laneSeed, identity) }
  }

  revoke(keys: LaneKey[]): void {
    for (const { identity } of keys) this.#invitations.delete(identity)
  }

  close(): void {
    this.#invitations.clear()
    for (const server of this.#servers.splice(0)) server.close()
    for (const socket of this.#sockets) socket.destroy()
    this.port = 0
  }

  #accept(tcp: Socket): void {
    if (this.#invitations.size === 0) {
      tcp.destroy()
      return
    }
    const address = tcp.remoteAddress ?? ''
    this.#handshakes.add(address, tcp)
    this.#sockets.add(tcp)
    const timer = setTimeout(() => tcp.destroy(), HELLO_MS)
    const stopReading = (): void => {
      this.#handshakes.delete(address, tcp)
      clearTimeout(timer)
      tcp.off('data', read).off('close', stopReading)
    }
    let hello = Buffer.alloc(0)
    const read = (bytes: Buffer): void => {
      hello = Buffer.concat([hello, bytes])
      const length = RECORD_HEADING_BYTES + (hello.length < RECORD_HEADING_BYTES ? 0 : hello.readUInt16BE(3))
      if (length > MAX_HELLO_BYTES) tcp.destroy()
      if (hello.length < length) return
      stopReading()
      this.#route(tcp.pause(), hello)
    }
    // A connection that breaks is its dialler's to report.
    tcp.on('error', () => {}).on('close', () => this.#sockets.delete(tcp))
    tcp.on('close', stopReading).on('data', read)
  }

  #route(tcp: Socket, hello: Buffer): void {
    const identity = IDENTITY.exec(hello.toString('latin1'))?.[0] ?? ''
    const issued = this.#invitations.get(identity)
    if (issued === undefined || ++issued.attempts > MAX_ATTEMPTS) {
      tcp.destroy()
      return
    }
    // Anyone on the path can see the identity, so only a finished handshake uses the key up.
    const redeem = (): boolean => this.#invitations.delete(identity)
    const fd = duplicate(tcp)
    if (fd !== undefined) {
      tcp.destroy()
      issued.invitation.take({ fd, hello: new Uint8Array(hello), identity }, redeem)
      return
    }
    const socket = acceptLane(tcp, this.laneSeed, { hello, identity }, () =>
      redeem() ? issued.invitation.takeHere(socket) : socket.destroy(),
    )
    socket.on('error', () => socket.destroy())
  }
}

/** Undefined without the addon, or when the process has no descriptor to spare. */
function duplicate(socket: Socket): number | undefined {
  const fd = descriptorOf(socket)
  try {
    return fd === undefined ? undefined : addon?.duplicateDescriptor(fd)
  } catch {
    return undefined
  }
}
