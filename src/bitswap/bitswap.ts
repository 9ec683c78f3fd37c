import type { Connection, PeerId, Stream } from '@libp2p/interface'
import type { Context } from '../peer/context.js'
import type { BitswapPeer, BitswapService, PublicSwarm } from '../swarm/bitswap-peer.js'
import type { Content } from '../swarm/content.js'
import { BITSWAP_PROTOCOL, decodeMessage, MAX_BITSWAP_MESSAGE_BYTES } from './message.js'
import { Remote } from './remote.js'
import { Server } from './server.js'
import { BitswapSession } from './session.js'
import { type Intake, readMessages } from './streams.js'

/** Kubo opens a stream for each reply, and drops the reply if the stream is refused. */
const MAX_INBOUND_STREAMS = 1024
/** A longer message is taken for blocks from its first byte. All the answers that we can be owed fit in less. */
const SMALL_MESSAGE_BYTES = 64 * 1024
/** Room for the messages of one peer, besides the blocks that we may have asked it for. */
const PEER_ROOM_BYTES = 2 * MAX_BITSWAP_MESSAGE_BYTES
/** Room for those of all the peers that we do not fetch from. Small ones still come when it is used up. */
const STRANGERS_ROOM_BYTES = 16 * MAX_BITSWAP_MESSAGE_BYTES

/** One peer's `/ipfs/bitswap/1.2.0`, in both directions. */
export class Bitswap implements BitswapService {
  readonly #context: Context
  readonly #server: Server
  readonly #remotes = new Map<string, Remote>()
  readonly #bitswapPeers = new Set<BitswapPeer>()
  readonly #withdrawn = new Set<string>()
  readonly #reservedBytes = new Map<string, number>()
  readonly #onDisconnect = ({ detail }: CustomEvent<PeerId>): void => this.#server.forget(detail.toString())
  #strangersBytes = 0
  #isStopped = false

  private constructor(context: Context) {
    this.#context = context
    this.#server = new Server(context)
  }

  static async start(context: Context): Promise<Bitswap> {
    const bitswap = new Bitswap(context)
    const { host } = context
    host.node.addEventListener('peer:disconnect', bitswap.#onDisconnect)
    await host.node.handle(BITSWAP_PROTOCOL, (stream, connection) => bitswap.#accept(stream, connection), {
      maxInboundStreams: MAX_INBOUND_STREAMS,
    })
    // Helia sends wants only to a peer that identify has shown to speak Bitswap.
    await host.identify()
    return bitswap
  }

  serve(content: Content): () => void {
    return this.#server.shelf.add(content)
  }

  fetch(swarm: PublicSwarm, connection: Connection, name: string): BitswapPeer {
    const id = connection.remotePeer.toString()
    const known = this.#remotes.get(id)
    const remote = known?.isUsed ? known : new Remote(this.#context, this.#withdrawn)
    const partner = new BitswapSession(swarm, remote, connection, name)
    this.#remotes.set(id, remote)
    this.#bitswapPeers.add(partner)
    void partner.gone.then(() => {
      this.#bitswapPeers.delete(partner)
      if (!this.#remotes.get(id)?.isUsed) this.#remotes.delete(id)
    })
    if (this.#isStopped) partner.leave()
    return partner
  }

  stop(): void {
    this.#isStopped = true
    this.#context.host.node.removeEventListener('peer:disconnect', this.#onDisconnect)
    this.#server.stop()
    for (const partner of this.#bitswapPeers) partner.leave()
  }

  #accept(stream: Stream, connection: Connection): void {
    const id = connection.remotePeer.toString()
    const intake: Intake = {
      reserve: (bytes) => this.#reserve(id, bytes),
      tooLong: () => this.#tellOfLimit(MAX_BITSWAP_MESSAGE_BYTES, 'bytes in a Bitswap message'),
      heard: (bytes, length) => {
        if (length > SMALL_MESSAGE_BYTES) this.#remotes.get(id)?.heard(bytes)
      },
      message: async (bytes) => {
        const message = decodeMessage(bytes)
        const remote = this.#remotes.get(id)
        if (!this.#isStopped) this.#server.receive(connection, message)
        // DONT_HAVE is no progress, or a peer that lacks the model would never time out.
        if (bytes.length <= SMALL_MESSAGE_BYTES && message.blocks.length > 0) remote?.heard(bytes.length)
        await remote?.receive(message)
      },
    }
    readMessages(stream, intake, this.#context.settings.timeoutMs)
  }

  #tellOfLimit(limit: number, what: string): void {
    this.#context.host.tellOfLimit(limit, what, 'the stream is reset')
  }

  #reserve(id: string, bytes: number): (() => void) | undefined {
    const isStranger = !this.#remotes.has(id)
    const roomBytes = isStranger ? PEER_ROOM_BYTES : 4 * PEER_ROOM_BYTES + this.#context.settings.maxMemoryBytes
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
