import type { Connection, PeerId, Stream } from '@libp2p/interface'
import { LRUCache } from 'lru-cache'
import type { BitswapPeer, BitswapService, PublicSwarm } from '../swarm/bitswap-peer.js'
import type { Content } from '../swarm/content.js'
import { BitswapClient } from './client.js'
import { BITSWAP_PROTOCOL, decodeMessage, MAX_BITSWAP_MESSAGE_BYTES } from './message.js'
import { BitswapServer, type BitswapServerOptions } from './server.js'
import { BitswapSession } from './session.js'
import { type MessageReceiver, readMessages } from './streams.js'

/** Kubo opens a stream for each reply, and drops the reply if the stream is refused. */
const MAX_INBOUND_STREAMS = 1024
const MAX_REMEMBERED_WANTS = 16_384
/** A longer message must hold blocks, so it counts as progress from its first byte. Lists of presences are shorter. */
const SMALL_MESSAGE_BYTES = 64 * 1024
/** Memory for one peer's unfinished messages, besides the blocks that we may have asked it for. */
const PEER_ROOM_BYTES = 2 * MAX_BITSWAP_MESSAGE_BYTES
/** Memory for the unfinished messages of all peers that we do not fetch from. Past it, only small ones are accepted. */
const STRANGERS_ROOM_BYTES = 16 * MAX_BITSWAP_MESSAGE_BYTES

export interface BitswapOptions extends BitswapServerOptions {
  settings: { timeoutMs: number; maxMemoryBytes: number; onWarning(message: string): void }
}

/**
 * The entry point of this folder. It speaks `/ipfs/bitswap/1.2.0` with IPFS nodes, to serve and to fetch public models.
 */
export class Bitswap implements BitswapService {
  readonly #options: BitswapOptions
  readonly #server: BitswapServer
  readonly #clients = new Map<string, BitswapClient>()
  readonly #sessions = new Set<BitswapPeer>()
  readonly #cancelled = new LRUCache<string, true>({ max: MAX_REMEMBERED_WANTS })
  readonly #reservedBytes = new Map<string, number>()
  readonly #onDisconnect = ({ detail }: CustomEvent<PeerId>): void => this.#server.forget(detail.toString())
  #strangersBytes = 0
  #isStopped = false

  private constructor(options: BitswapOptions) {
    this.#options = options
    this.#server = new BitswapServer(options)
  }

  static async start(options: BitswapOptions): Promise<Bitswap> {
    const bitswap = new Bitswap(options)
    const { host } = options
    host.node.addEventListener('peer:disconnect', bitswap.#onDisconnect)
    await host.node.handle(BITSWAP_PROTOCOL, (stream, connection) => bitswap.#accept(stream, connection), {
      maxInboundStreams: MAX_INBOUND_STREAMS,
    })
    // Helia sends wants only to a peer that identify has shown to speak Bitswap.
    await host.identify()
    return bitswap
  }

  serve(content: Content): () => void {
    return this.#server.publicBlocks.add(content)
  }

  fetch(swarm: PublicSwarm, connection: Connection, name: string): BitswapPeer {
    const id = connection.remotePeer.toString()
    const known = this.#clients.get(id)
    const { pool, settings } = this.#options
    const client = known?.isUsed ? known : new BitswapClient(pool, settings.timeoutMs, this.#cancelled)
    const session = new BitswapSession({ swarm, client, connection, name, settings })
    this.#clients.set(id, client)
    this.#sessions.add(session)
    void session.gone.then(() => {
      this.#sessions.delete(session)
      if (!this.#clients.get(id)?.isUsed) this.#clients.delete(id)
    })
    if (this.#isStopped) session.leave()
    return session
  }

  stop(): void {
    this.#isStopped = true
    this.#options.host.node.removeEventListener('peer:disconnect', this.#onDisconnect)
    this.#server.stop()
    for (const session of this.#sessions) session.leave()
  }

  #accept(stream: Stream, connection: Connection): void {
    const id = connection.remotePeer.toString()
    const receiver: MessageReceiver = {
      reserve: (bytes) => this.#reserve(id, bytes),
      tooLong: () => this.#tellOfLimit(MAX_BITSWAP_MESSAGE_BYTES, 'bytes in a Bitswap message'),
      heard: (bytes, length) => {
        if (length > SMALL_MESSAGE_BYTES) this.#clients.get(id)?.heard(bytes)
      },
      message: async (bytes) => {
        const message = decodeMessage(bytes)
        const client = this.#clients.get(id)
        if (!this.#isStopped) this.#server.receive(connection, message)
        // DONT_HAVE does not count as progress, or a peer that lacks the model would never time out.
        if (bytes.length <= SMALL_MESSAGE_BYTES && message.blocks.length > 0) client?.heard(bytes.length)
        await client?.receive(message)
      },
    }
    readMessages(stream, receiver, this.#options.settings.timeoutMs)
  }

  #tellOfLimit(limit: number, what: string): void {
    this.#options.host.tellOfLimit(limit, what, 'the stream is reset')
  }

  #reserve(id: string, bytes: number): (() => void) | undefined {
    const isStranger = !this.#clients.has(id)
    const roomBytes = isStranger ? PEER_ROOM_BYTES : 4 * PEER_ROOM_BYTES + this.#options.settings.maxMemoryBytes
    const reserved = this.#reservedBytes.get(id) ?? 0
    const isCrowded = isStranger && this.#strangersBytes + bytes > STRANGERS_ROOM_BYTES
    if (reserved + bytes > (isCrowded ? SMALL_MESSAGE_BYTES : roomBytes)) {
      if (isCrowded) this.#tellOfLimit(STRANGERS_ROOM_BYTES, 'bytes of unfinished Bitswap messages')
      else this.#tellOfLimit(roomBytes, "bytes of one peer's unfinished Bitswap messages")
      return undefined
    }
    const count = (change: number): void => {
      const total = (this.#reservedBytes.get(id) ?? 0) + change
      if (total > 0) this.#reservedBytes.set(id, total)
      else this.#reservedBytes.delete(id)
      if (isStranger) this.#strangersBytes += change
    }
    count(bytes)
    return () => count(-bytes)
  }
}
