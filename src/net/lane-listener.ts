import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net'
import { errnoOf, messageOf } from '../errors.js'
import { addon } from '../kernels/addon.js'
import { acceptLane, descriptorOf, laneKey } from './lane-tls.js'
import { openRelay } from './relay.js'
import type { LaneKey } from './wire.js'
import type { LanePort, WorkerPool } from './worker-pool.js'

const MAX_HANDSHAKES = 256

interface Invitation {
  modelId: number
  onLane(lane: LanePort): void
}

/** The lane port. It gives each connection to a worker, and each proved key's lane to the session that issued it. */
export class LaneListener {
  /** Zero until it listens. */
  port = 0
  readonly #pool: WorkerPool
  readonly #servers: Server[] = []
  readonly #sockets = new Set<Socket>()
  readonly #invitations = new Map<string, Invitation>()
  #handshakes = 0

  constructor(pool: WorkerPool) {
    this.#pool = pool
  }

  /** Every call after the first must name the same port. */
  async listen(host: string, port: number): Promise<void> {
    const server = createServer({ pauseOnConnect: true }, (socket) => this.#accept(socket))
    await once(server.listen({ host, port, ipv6Only: true }), 'listening')
    // An error from here on is a connection that could not be accepted, and its dialler falls back by itself.
    server.on('error', () => {})
    this.#servers.push(server)
    this.port = (server.address() as AddressInfo).port
  }

  /** A key that opens one lane, once. */
  invite(invitation: Invitation): LaneKey {
    const identity = randomBytes(16).toString('hex')
    this.#invitations.set(identity, invitation)
    return { identity, key: laneKey(this.#pool.laneSeed, identity) }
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

  #redeem(identity: string | undefined): Invitation | undefined {
    const invitation = this.#invitations.get(identity ?? '')
    this.#invitations.delete(identity ?? '')
    return invitation
  }

  #accept(socket: Socket): void {
    if (this.#invitations.size === 0 || this.#handshakes >= MAX_HANDSHAKES) {
      socket.destroy()
      return
    }
    this.#handshakes++
    let isShaking = true
    const endHandshake = (): void => {
      if (isShaking) this.#handshakes--
      isShaking = false
    }
    const fd = duplicate(socket)
    if (fd === undefined) {
      this.#acceptHere(socket, endHandshake)
      return
    }
    socket.destroy()
    const lane = this.#pool.openLane({ type: 'accept', fd }, (event) => {
      endHandshake()
      if (event.type !== 'open') return
      const invitation = this.#redeem(event.identity)
      lane.post(invitation === undefined ? { type: 'close' } : { type: 'attach', modelId: invitation.modelId })
      invitation?.onLane(lane)
    })
  }

  #acceptHere(tcp: Socket, endHandshake: () => void): void {
    let lane: LanePort | undefined
    const socket = acceptLane(tcp, this.#pool.laneSeed, (identity) => {
      endHandshake()
      const invitation = this.#redeem(identity)
      if (invitation === undefined) return void socket.destroy()
      const wire = {
        write: (bytes: Uint8Array, done: () => void) => socket.write(bytes, done),
        close: () => socket.destroy(),
      }
      const relay = openRelay(this.#pool, invitation.modelId, wire)
      lane = relay
      invitation.onLane(relay)
      socket.on('data', relay.feed)
    })
    this.#sockets.add(socket)
    socket.on('error', (error) => lane?.onEvent({ type: 'closed', reason: errnoOf(error) ?? messageOf(error) }))
    socket.on('close', () => {
      endHandshake()
      this.#sockets.delete(socket)
      lane?.post({ type: 'close' })
    })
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
