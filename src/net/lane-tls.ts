import { constants, createHmac } from 'node:crypto'
import { Socket } from 'node:net'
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

/** The `onread` option. Without it every record is a new buffer, and an event of the stream. */
function readingInto(onBytes: (bytes: Uint8Array) => void): object {
  const buffer = new Uint8Array(RECORD_BYTES)
  const callback = (count: number): boolean => {
    onBytes(count === buffer.length ? buffer : buffer.subarray(0, count))
    return true
  }
  return { buffer, callback }
}

/** What an accepted connection's dialler has sent so far, and the identity that it names there. */
export interface Greeting {
  hello: Uint8Array
  identity: string
}

export interface LaneAddress extends LaneKey {
  host: string
  port: number
  connectMs: number
}

/** The bytes given to `onBytes` are valid only during the call. */
export function dialLane(address: LaneAddress, onOpen: () => void, onBytes: (bytes: Uint8Array) => void): TLSSocket {
  const { host, port, identity, key, connectMs } = address
  const options: ConnectionOptions & { onread: object } = {
    host,
    port,
    secureContext: secureContext(),
    pskCallback: () => ({ identity, psk: key }),
    checkServerIdentity: () => undefined,
    onread: readingInto(onBytes),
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

function serverOptions(seed: Uint8Array, identity: string): TLSSocketOptions & { pskCallback: object } {
  return {
    isServer: true,
    secureContext: secureContext(),
    pskCallback: (_: TLSSocket, claimed: string) => (claimed === identity ? laneKey(seed, identity) : undefined),
  }
}

/** Calls `onOpen` once the other end has proved the identity's key. Nothing is read until the caller asks. */
export function acceptLane(
  tcp: Socket,
  seed: Uint8Array,
  { hello, identity }: Greeting,
  onOpen: () => void,
): TLSSocket {
  tcp.unshift(hello)
  return awaitKey(new TLSSocket(tcp, serverOptions(seed, identity)), onOpen)
}

/**
 * The same for a descriptor, with `onBytes` as for `dialLane`. Node ignores `onread` on a TLS socket that wraps another,
 * so this one is made bare and given the descriptor through its handle. Where that has changed, it wraps after all.
 */
export function adoptLane(
  { fd, ...greeting }: Greeting & { fd: number },
  seed: Uint8Array,
  onOpen: () => void,
  onBytes: (bytes: Uint8Array) => void,
): TLSSocket {
  const options = { ...serverOptions(seed, greeting.identity), onread: readingInto(onBytes) }
  const bare = new TLSSocket(undefined as unknown as Socket, options)
  const { _handle: handle } = bare as unknown as {
    _handle?: { open?(fd: number): number; receive?(bytes: Uint8Array): void }
  }
  if (handle?.receive === undefined || handle.open?.(fd) !== 0) {
    bare.destroy()
    const wrapping = acceptLane(new Socket({ fd }), seed, greeting, () => {
      onOpen()
      wrapping.on('data', onBytes)
    })
    return wrapping
  }
  Object.assign(bare, { connecting: false })
  process.nextTick(() => bare.destroyed || handle.receive?.(greeting.hello))
  return awaitKey(bare, onOpen)
}

function awaitKey(socket: TLSSocket, onOpen: () => void): TLSSocket {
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
