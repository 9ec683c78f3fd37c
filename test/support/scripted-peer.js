import '../../dist/promise-shim.js'
import { randomBytes } from 'node:crypto'
import { EventEmitter, once } from 'node:events'
import { readFileSync } from 'node:fs'
import { multiaddr } from '@multiformats/multiaddr'
import { onTestFinished } from 'vitest'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'
import { Host } from '../../dist/host/host.js'
import { LocalPeer } from '../../dist/peer/peer.js'
import { answerAdmission, linkOf } from '../../dist/session/admission.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { encodeTicket } from '../../dist/session/ticket.js'
import { folderOf } from './folders.js'
import { AnyMessage, listenToAll } from './messages.js'
import { scratch } from './scratch.js'

/** A libp2p node on loopback, with no lanes, that stops with the test. */
export async function startHost(onLink = () => {}) {
  const host = await Host.start({
    listen: [multiaddr('/ip4/127.0.0.1/tcp/0')],
    announce: [],
    onStream: async (stream) => {
      const link = linkOf(stream)
      try {
        await onLink(link)
      } catch (error) {
        // A dialer may hang up before its first message, as when its peer stops.
        if (link.stream.isOpen) throw error
      }
    },
  })
  onTestFinished(() => host.stop())
  return host
}

export async function dial(host, address) {
  const signal = AbortSignal.timeout(20_000)
  return linkOf(await host.openStream(await host.connect(address, signal), signal))
}

/** One frame, laid out from docs/formats/protocol.md. */
export function frameOf(blocks, payload) {
  const heading = Buffer.alloc(8 + 4 * blocks.length)
  heading.writeUInt16LE(1, 0)
  heading.writeUInt16LE(blocks.length, 2)
  heading.writeUInt32LE(payload.length, 4)
  for (const [index, block] of blocks.entries()) heading.writeUInt32LE(block, 8 + 4 * index)
  return Buffer.concat([heading, payload])
}

/**
 * A source that speaks the protocol over a real connection, and does what a test tells it: it sends only `allowance`
 * more blocks, holds the other wants until `allow`, and passes each block through `tamper`.
 */
export class ScriptedPeer {
  allowance = Number.POSITIVE_INFINITY
  tamper = (bytes) => bytes
  /** Every want and cancel that has come, with its blocks decoded. */
  wants = []
  cancelled = []
  /** Blocks that are wanted and have been neither sent nor cancelled. */
  held = new Set()
  sent = []
  sessions = []
  #news = new EventEmitter()

  static async start(files, { secret = randomBytes(32), ...script } = {}) {
    const reader = new LocalPeer({ home: scratch() })
    const { manifest, layouts } = await reader.read(folderOf(files), {}).finally(() => reader.stop())
    const peer = Object.assign(new ScriptedPeer(), { manifest, secret, blocks: [] }, script)
    peer.entries ??= [...manifest.entries()].map(({ bytes }) => bytes)
    peer.root ??= manifest.root
    for (const { file, blocks, offsets } of layouts) {
      const bytes = readFileSync(file.path)
      for (const [leaf, block] of blocks.entries())
        peer.blocks[block] = bytes.subarray(offsets[leaf], offsets[leaf + 1])
    }
    const admitter = { keys: [deriveKey(secret, 'proof', peer.root.bytes)] }
    peer.host = await startHost(async (link) => {
      const admitted = await answerAdmission(link, () => [admitter]).catch(() => undefined)
      if (admitted !== undefined) peer.#serve(admitted[1].stream)
    })
    peer.address = peer.host.addresses[0].toString()
    peer.ticket = encodeTicket({ root: peer.root, secret, peers: [peer.host.contact] })
    peer.ticketWithoutPeers = encodeTicket({ root: peer.root, secret, peers: [] })
    return peer
  }

  async until(look) {
    while (!look(this)) await once(this.#news, 'news')
  }

  allow(count = Number.POSITIVE_INFINITY) {
    this.allowance = count
    this.#pump()
  }

  send(block) {
    this.held.delete(block)
    this.sent.push(block)
    this.sessions.at(-1).send(AnyMessage, { frames: frameOf([block], this.tamper(this.blocks[block], block)) })
  }

  #serve(stream) {
    this.sessions.push(stream)
    this.held.clear()
    stream.send(AnyMessage, { have: { runs: encodeRuns([...this.blocks.keys()]) } })
    const message = ({ manifestRequest, want, cancel, ping, leaving }) => {
      const blocks = decodeRuns((want ?? cancel)?.runs ?? new Uint8Array(), this.blocks.length)
      if (leaving) stream.send(AnyMessage, { release: true })
      if (ping !== undefined) stream.send(AnyMessage, { pong: ping })
      if (manifestRequest && this.entries.length > 0)
        stream.send(AnyMessage, { manifestPart: { entries: this.entries, last: true } })
      if (want) this.wants.push({ ...want, blocks })
      if (cancel) this.cancelled.push(...blocks)
      for (const block of blocks) {
        if (cancel) this.held.delete(block)
        else if (!want.rerank) this.held.add(block)
      }
      this.#pump()
      this.#news.emit('news')
    }
    listenToAll(stream, message, () => this.#news.emit('news'))
  }

  async #pump() {
    for (const block of this.held) {
      if (this.allowance <= 0) break
      this.allowance--
      this.send(block)
      await this.sessions.at(-1).drained()
    }
    this.#news.emit('news')
  }
}
