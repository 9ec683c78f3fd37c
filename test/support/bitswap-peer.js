import '../../dist/promise-shim.js'
import { EventEmitter, once } from 'node:events'
import { noise } from '@chainsafe/libp2p-noise'
import { tcp } from '@libp2p/tcp'
import { yamux } from '@libp2p/yamux'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { CID } from 'multiformats/cid'
import { onTestFinished } from 'vitest'
import { BITSWAP_PROTOCOL, binaryText, decodeMessage, encodeMessage, prefixOf } from '../../dist/bitswap/message.js'
import { readMessages } from '../../dist/bitswap/streams.js'
import { LocalPeer } from '../../dist/peer/peer.js'
import { hexOf } from '../dag/imported.js'
import { scratch } from './scratch.js'

/** A peer as the daemon has it, which can `republish` what it has fetched. */
export async function startLocalPeer(peers) {
  const peer = new LocalPeer({ home: scratch(), listen: ['127.0.0.1:0'], lanePort: 0, peers })
  onTestFinished(() => peer.stop())
  await peer.start()
  return peer
}

const cidIn = (text) => CID.decode(Buffer.from(text, 'latin1'))

/**
 * A libp2p node that speaks only Bitswap. Like Kubo it opens a stream for each reply, and keeps a want until it is
 * cancelled or its block is sent. It answers from `stored`, through `tamper`, except where `holds` says to wait.
 */
export class BitswapPeer {
  stored = new Map()
  tamper = (bytes) => bytes
  holds = () => false
  /** Every message that has come. */
  messages = []
  /** The wants that are in place, and the most that there have been. */
  ledger = new Map()
  mostWants = 0
  #news = new EventEmitter().setMaxListeners(0)

  static async start(script = {}) {
    const peer = Object.assign(new BitswapPeer(), script)
    peer.node = await createLibp2p({
      addresses: { listen: ['/ip4/127.0.0.1/tcp/0'] },
      transports: [tcp()],
      connectionEncrypters: [noise()],
      streamMuxers: [yamux()],
      connectionManager: { inboundConnectionThreshold: 100 },
      connectionMonitor: { enabled: false },
    })
    onTestFinished(() => peer.node.stop())
    await peer.node.handle(BITSWAP_PROTOCOL, (stream, connection) => {
      const message = async (bytes) => peer.#receive(decodeMessage(bytes), connection)
      readMessages(stream, { reserve: () => () => {}, heard() {}, message }, 30_000)
    })
    peer.id = peer.node.peerId.toString()
    peer.address = peer.node.getMultiaddrs()[0].toString()
    return peer
  }

  get wants() {
    return this.messages.flatMap(({ wants }) => wants).map((want) => ({ ...want, cid: cidIn(want.cid) }))
  }

  get blocks() {
    return this.messages.flatMap(({ blocks }) => blocks)
  }

  get presences() {
    return this.messages.flatMap(({ presences }) => presences).map(({ cid, isHeld }) => [String(cidIn(cid)), isHeld])
  }

  async until(look) {
    while (!look(this)) await once(this.#news, 'news')
  }

  async open(address) {
    return (await this.node.dial(multiaddr(address))).newStream(BITSWAP_PROTOCOL)
  }

  /** Each of `wants` is a CID, or an entry with one. */
  async ask(address, wants) {
    const entries = wants.map((want) => {
      const { cid, ...rest } = want instanceof CID ? { cid: want } : want
      return { cid: binaryText(cid.bytes), kind: 'block', priority: 1, sendDontHave: true, ...rest }
    })
    await this.#send(await this.node.dial(multiaddr(address)), { wants: entries })
  }

  /** Answers the wants that were held. */
  release() {
    this.holds = () => false
    this.#answer([...this.ledger.values()], this.node.getConnections().at(-1))
  }

  #receive(message, connection) {
    this.messages.push(message)
    for (const want of message.wants) {
      if (want.kind === 'cancel') this.ledger.delete(want.cid)
      else this.ledger.set(want.cid, want)
      this.mostWants = Math.max(this.mostWants, this.ledger.size)
    }
    const wants = message.wants.filter(({ kind, cid }) => kind !== 'cancel' && !this.holds(cidIn(cid)))
    // Kubo answers on whichever connection it likes.
    this.#answer(wants, this.node.getConnections(connection.remotePeer)[0])
    this.#news.emit('news')
  }

  #answer(wants, connection) {
    const [blocks, presences] = [[], []]
    for (const { cid, kind } of wants) {
      const bytes = this.stored.get(hexOf(cidIn(cid)))
      if (bytes !== undefined) this.ledger.delete(cid)
      if (bytes === undefined || kind === 'have') presences.push({ cid, isHeld: bytes !== undefined })
      else blocks.push({ prefix: prefixOf(cid), data: this.tamper(bytes, cidIn(cid)) })
    }
    // The other side may have left.
    if (wants.length > 0) this.#send(connection, { blocks, presences }).catch(() => {})
  }

  async #send(connection, message) {
    const stream = await connection.newStream(BITSWAP_PROTOCOL)
    stream.send(Buffer.concat(encodeMessage(message)))
    await stream.close()
  }
}
