// What a swarm and the Bitswap adapter know of each other.
import type { Connection } from '@libp2p/interface'
import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import type { ErrorCode } from '../errors.js'
import type { PeerErrors } from '../session/peer-errors.js'
import type { Transport } from './block-lanes.js'
import type { Content } from './content.js'

/** The swarm of a public model. */
export interface PublicSwarm {
  readonly root: CID
  readonly peerErrors: PeerErrors
  readonly content: Content | undefined
  adopt(manifest: Manifest): Promise<Content>
  /** The Bitswap peer has shown that it has the root. */
  met(): void
  /** Bans a peer that has sent a bad block or a bad manifest, and calls its `leave`. */
  ban(id: string, name: string, code: ErrorCode, problem: string): void
  /** Counts verified payload. */
  received(id: string, transport: Transport, bytes: number): void
}

/** A peer that speaks Bitswap and not our protocol. */
export interface BitswapPeer {
  readonly gone: Promise<void>
  /** Grows while the manifest comes. */
  readonly manifestBytes: number
  /** Called once the manifest is known, whichever peer it came from. */
  start(content: Content): void
  tick(now: number, elapsedMs: number): void
  /** Closes the connection. */
  leave(): void
}

export interface BitswapService {
  /** Answers anyone's wants for the model's manifest and offered blocks, until the returned function is called. */
  serve(content: Content): () => void
  fetch(swarm: PublicSwarm, connection: Connection, name: string): BitswapPeer
  stop(): void
}
