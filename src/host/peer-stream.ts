import type { Stream } from '@libp2p/interface'

/** What the host knows of the connection that a stream runs on. Noise has proved the remote id. */
export interface ConnectionFacts {
  localId: string
  remoteId: string
  /** The IP address at which lanes are dialled. It is undefined if the connection runs through a relay. */
  remoteIp: string | undefined
  /** The remote address, as messages show it. */
  name: string
  /** Whether this side opened the stream. */
  isDialer: boolean
  /** Whether this side answers DHT queries. */
  isRouter: boolean
  /** The bytes and the time that a relay in between still allows, if it sets a limit. */
  cap: { bytes: number | undefined; seconds: number | undefined } | undefined
  /** Reports that the peer has proved a secret, so its connection no longer counts as an unadmitted one. */
  admitted(): void
}

/** A libp2p stream of TensorSwap's protocol, before any message has been read from it. */
export interface PeerStream extends ConnectionFacts {
  raw: Stream
  /** Must be called once the stream has closed. The host then closes the connection, unless something else uses it. */
  release(): void
}
