import { addon } from './addon.js'

/** One end of a TLS 1.3 connection under a pre-shared key, from memory to memory. After an error it is closed. */
export interface TlsEngine {
  /** How much of `received` ended the handshake, or -1 if more is needed. */
  handshake(received: Uint8Array): number
  /** The bytes taken and the bytes written. It stops when `plain` is full or nothing is left. */
  decrypt(received: Uint8Array, plain: Uint8Array): [number, number]
  /** The bytes written, which begin with whatever the handshake has to send. */
  encrypt(plain: Uint8Array, toSend: Uint8Array): number
  close(): void
}

type Constructor = new (isServer: boolean, identity: Uint8Array, key: Uint8Array) => TlsEngine

/** Undefined without the addon, or where Node's OpenSSL is not of the version that it was built for. */
export const TlsEngine = (addon as { TlsEngine?: Constructor } | undefined)?.TlsEngine
