import { constants, createHmac } from 'node:crypto'
import type { Socket } from 'node:net'
import {
  type ConnectionOptions,
  connect,
  createSecureContext,
  type SecureContext,
  TLSSocket,
  type TLSSocketOptions,
} from 'node:tls'
import { addon } from '../kernels/addon.js'
import type { LaneKey } from './wire.js'

const HANDSHAKE_MS = 10_000
/** OpenSSL hands over one record at a time, and none is larger. */
const RECORD_BYTES = 16 * 1024
/** What the kernel may queue behind the bytes in flight. An urgent block cannot overtake it. */
const UNSENT_BYTES = 1024 * 1024

let context: SecureContext | undefined

/** With no certificate to show and no authority to trust, only a pre-shared key can end a handshake. */
function secureContext(): SecureContext {
  context ??= createSecureContext({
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

/** Node has no public way to a socket's descriptor. */
export function descriptorOf(socket: Socket): number | undefined {
  const fd = (socket as unknown as { _handle?: { fd?: number } })._handle?.fd
  return fd !== undefined && fd >= 0 ? fd : undefined
}

function tune(socket: TLSSocket): void {
  socket.setNoDelay(true)
  const fd = descriptorOf(socket)
  if (fd !== undefined) addon?.limitUnsent?.(fd, UNSENT_BYTES)
}

function failUnless(socket: TLSSocket, event: string, ms: number, problem: string): void {
  const timer = setTimeout(() => socket.destroy(new Error(problem)), ms)
  socket.once(event, () => clearTimeout(timer)).once('close', () => clearTimeout(timer))
}

export interface LaneAddress extends LaneKey {
  host: string
  port: number
  connectMs: number
}

/** The bytes given to `onBytes` are valid only during the call. */
export function dialLane(address: LaneAddress, onOpen: () => void, onBytes: (bytes: Uint8Array) => void): TLSSocket {
  const { host, port, identity, key, connectMs } = address
  const buffer = new Uint8Array(RECORD_BYTES)
  const options: ConnectionOptions & { onread: object } = {
    host,
    port,
    secureContext: secureContext(),
    pskCallback: () => ({ identity, psk: key }),
    checkServerIdentity: () => undefined,
    onread: {
      buffer,
      callback: (count: number): boolean => {
        onBytes(count === buffer.length ? buffer : buffer.subarray(0, count))
        return true
      },
    },
  }
  const socket = connect(options)
  failUnless(socket, 'connect', connectMs, 'no answer')
  failUnless(socket, 'secureConnect', connectMs + HANDSHAKE_MS, 'the handshake did not end')
  return socket.once('secureConnect', () => {
    // OpenSSL reports a pre-shared key as a reused session.
    if (!socket.isSessionReused() || socket.getPeerX509Certificate() !== undefined) {
      socket.destroy(new Error('the other end did not use the key'))
      return
    }
    tune(socket)
    onOpen()
  })
}

/** `hello` has been read from the socket already. Calls `onOpen` once the other end has proved the identity's key. */
export function acceptLane(
  tcp: Socket,
  seed: Uint8Array,
  { hello, identity }: { hello: Uint8Array; identity: string },
  onOpen: () => void,
): TLSSocket {
  const options: TLSSocketOptions & { pskCallback: object } = {
    isServer: true,
    secureContext: secureContext(),
    pskCallback: (_: TLSSocket, claimed: string) => (claimed === identity ? laneKey(seed, identity) : undefined),
  }
  tcp.unshift(hello)
  const socket = new TLSSocket(tcp, options)
  failUnless(socket, 'secure', HANDSHAKE_MS, 'the handshake did not end')
  return socket.once('secure', () => {
    if (!socket.isSessionReused()) {
      socket.destroy(new Error('the other end did not use a key'))
      return
    }
    tune(socket)
    onOpen()
  })
}
