import { connect, type Socket } from 'node:net'
import { errnoOf, messageOf } from '../errors.js'
import { addon } from '../kernels/addon.js'
import { type AddonLane, type AddonLaneClass, LANE_KINDS, type LaneEvents } from '../kernels/lane.js'
import {
  type AcceptedLane,
  deadline,
  descriptorOf,
  failUnless,
  HANDSHAKE_MS,
  type LaneAddress,
  type LaneHandler,
  type LaneSocket,
  tune,
} from './socket.js'
import type { LaneKey } from './wire.js'

interface Write {
  /** Kept here, because the addon holds only their addresses. */
  pieces: Uint8Array[]
  unsent: number
  done: () => void
}

/** A lane whose TLS and frame loop run in the addon. Node only makes the connection. */
export class NativeLane implements LaneSocket {
  readonly isGathering = true
  readonly #Lane: AddonLaneClass
  readonly #handler: LaneHandler
  readonly #writes: Write[] = []
  #connecting: Socket | undefined
  #lane: AddonLane | undefined
  #state: 'opening' | 'open' | 'ending' = 'opening'
  #problem: string | undefined

  constructor(Lane: AddonLaneClass, peer: LaneAddress | (AcceptedLane & LaneKey), handler: LaneHandler) {
    this.#Lane = Lane
    this.#handler = handler
    if ('fd' in peer) this.#start(peer.fd, peer, peer.hello)
    else this.#connect(peer)
  }

  write(pieces: Uint8Array[], done: () => void): void {
    if (this.#state === 'ending') {
      process.nextTick(done)
      return
    }
    this.#writes.push({ pieces, unsent: pieces.length, done })
    if (this.#lane === undefined) return
    for (const write of this.#takeSent(this.#lane.write(pieces))) process.nextTick(write.done)
  }

  end(): void {
    if (this.#state === 'open') this.#lane?.end()
    else if (this.#state === 'opening') this.destroy()
    this.#state = 'ending'
  }

  destroy(): void {
    this.#state = 'ending'
    this.#connecting?.destroy()
    this.#lane?.destroy()
  }

  #connect(address: LaneAddress): void {
    const socket = connect({ host: address.host, port: address.port }, () => {
      try {
        this.#start(addon?.duplicateDescriptor(descriptorOf(socket) ?? -1) ?? -1, address, undefined)
      } catch (error) {
        this.#problem = messageOf(error)
      }
      socket.destroy()
    })
    this.#connecting = socket
    failUnless(socket, 'connect', address.connectMs, 'no answer')
    socket.on('error', (error) => {
      this.#problem ??= errnoOf(error) ?? error.message
    })
    socket.on('close', () => {
      this.#connecting = undefined
      if (this.#lane === undefined) this.#close(undefined, false)
    })
  }

  /** Only the end that has accepted the connection has a hello. */
  #start(fd: number, { identity, key }: LaneKey, hello: Uint8Array | undefined): void {
    const handler = this.#handler
    const endWait = deadline(HANDSHAKE_MS, () => {
      this.#problem = 'the handshake did not end'
      this.destroy()
    })
    const events: LaneEvents = {
      open: () => {
        endWait()
        if (this.#state === 'opening') this.#state = 'open'
        handler.open(fd)
      },
      sent: (count) => {
        for (const { done } of this.#takeSent(count)) done()
      },
      closed: (problem, isViolation) => {
        endWait()
        this.#close(problem || undefined, isViolation)
      },
    }
    tune(fd)
    const [name, received] = [Buffer.from(identity), hello ?? new Uint8Array(0)]
    const [kind, calls] = [LANE_KINDS[handler.kind], { ...handler.sink, ...events }]
    const lane = new this.#Lane(fd, hello !== undefined, name, key, received, kind, calls)
    this.#lane = lane
    for (const { pieces } of this.#writes) lane.write(pieces)
  }

  /** Counts pieces as sent, and removes the writes that this ends. */
  #takeSent(count: number): Write[] {
    let [ended, left] = [0, count]
    for (const write of this.#writes) {
      const sent = Math.min(left, write.unsent)
      write.unsent -= sent
      left -= sent
      if (write.unsent > 0) break
      ended++
    }
    return this.#writes.splice(0, ended)
  }

  #close(problem: string | undefined, isViolation: boolean): void {
    this.#state = 'ending'
    for (const { done } of this.#writes.splice(0)) done()
    this.#handler.closed(this.#problem ?? problem, isViolation)
  }
}
