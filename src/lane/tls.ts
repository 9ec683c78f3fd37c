// Opening a lane: with the addon's TLS where there is one, and else with node:tls. The two speak to each other.
import { constants, createHmac } from 'node:crypto'
import { Socket } from 'node:net'
import type { ConnectionOptions, SecureContext, TLSSocket, TLSSocketOptions } from 'node:tls'
import { addon } from '../kernels/addon.js'
import { NativeLane } from './native-socket.js'
import {
  type AcceptedLane,
  descriptorOf,
  failUnless,
  type Greeting,
  HANDSHAKE_MS,
  type LaneAddress,
  type LaneHandler,
  type LaneSocket,
  reportEnd,
  tune,
} from './socket.js'

/** OpenSSL hands over one record at a time, and none is larger. */
const RECORD_BYTES = 16 * 1024
const Lane = addon?.Lane

let context: SecureContext | undefined

/** Loaded when first needed, since a fetch waits for its worker to start. */
function tls(): typeof import('node:tls') {
  return process.getBuiltinModule('node:tls')
}

/** With no certificate to show and no authority to trust, only a pre-shared key can end a handshake. */
function secureContext(): SecureContext {
  context ??= tls().createSecureContext({
    minVersion: 'TLSv1.3',
    ciphers: 'TLS_AES_128_GCM_SHA256',
    ca: [],
    secureOptions: constants.SSL_OP_NO_TICKET,
  })
  return context
}

/** Keys are derived from their identities, so that any thread can end a handshake without a list of them. */
export function laneKey(seed: Uint8Array, identity: string): Uint8Array<ArrayBuffer> {
  return createHmac('sha256', seed).update(identity).digest()
}

function awaitKey(socket: TLSSocket, event: string, ms: number, onOpen: () => void): TLSSocket {
  failUnless(socket, event, ms, 'the handshake did not end')
  return socket.once(event, () => {
    // OpenSSL reports a pre-shared key as a reused session.
    if (!socket.isSessionReused() || socket.getPeerX509Certificate() !== undefined) {
      socket.destroy(new Error('the other end did not use the key'))
      return
    }
    const fd = descriptorOf(socket)
    socket.setNoDelay(true)
    if (fd !== undefined) tune(fd)
    onOpen()
  })
}

function laneOver(socket: TLSSocket): LaneSocket {
  return {
    write: (pieces, done) => socket.write(pieces.length > 1 ? Buffer.concat(pieces) : pieces[0], () => done()),
    end: () => socket.end(),
    destroy: () => socket.destroy(),
  }
}

export function dialLane(address: LaneAddress, handler: LaneHandler): LaneSocket {
  const { host, port, identity, key, connectMs } = address
  if (Lane) return new NativeLane(Lane, address, handler)
  const buffer = new Uint8Array(RECORD_BYTES)
  const callback = (count: number): boolean => {
    handler.push(count === buffer.length ? buffer : buffer.subarray(0, count))
    return true
  }
  const options: ConnectionOptions & { onread: object } = {
    host,
    port,
    secureContext: secureContext(),
    pskCallback: () => ({ identity, psk: key }),
    checkServerIdentity: () => undefined,
    // Without it every record is a new buffer, and an event of the stream.
    onread: { buffer, callback },
  }
  const socket = tls().connect(options)
  reportEnd(socket, handler.closed)
  failUnless(socket, 'connect', connectMs, 'no answer')
  awaitKey(socket, 'secureConnect', connectMs + HANDSHAKE_MS, () => handler.open(descriptorOf(socket)))
  return laneOver(socket)
}

/** Calls `onOpen` once the other end has proved the identity's key. Nothing is read until the caller asks. */
export function acceptLane(tcp: Socket, seed: Uint8Array, greeting: Greeting, onOpen: () => void): TLSSocket {
  const { hello, identity } = greeting
  const options: TLSSocketOptions & { pskCallback: object } = {
    isServer: true,
    secureContext: secureContext(),
    pskCallback: (_: TLSSocket, claimed: string) => (claimed === identity ? laneKey(seed, identity) : undefined),
  }
  tcp.unshift(hello)
  return awaitKey(new (tls().TLSSocket)(tcp, options), 'secure', HANDSHAKE_MS, onOpen)
}

/** Finishes the handshake of a connection that the main thread has accepted, given its descriptor. */
export function adoptLane(accepted: AcceptedLane, seed: Uint8Array, handler: LaneHandler): LaneSocket {
  const { fd, identity } = accepted
  if (Lane) return new NativeLane(Lane, { ...accepted, key: laneKey(seed, identity) }, handler)
  const socket = acceptLane(new Socket({ fd }), seed, accepted, () => {
    handler.open(fd)
    socket.on('data', handler.push)
  })
  reportEnd(socket, handler.closed)
  return laneOver(socket)
}
