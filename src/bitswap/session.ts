import type { Connection } from '@libp2p/interface'
import { badManifest } from '../dag/limits.js'
import { unusualLeaf } from '../dag/wrapped-leaf.js'
import { asTensorSwapError, type ErrorCode, messageOf } from '../errors.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { BitswapPeer, PublicSwarm } from '../swarm/bitswap-peer.js'
import type { Content } from '../swarm/content.js'
import type { Delivery } from '../worker/messages.js'
import type { BitswapClient, WantOwner } from './client.js'
import { ManifestFetch } from './manifest-fetch.js'
import { binaryText, digestIn, MAX_BITSWAP_MESSAGE_BYTES, MAX_PRIORITY } from './message.js'
import { BitswapSource } from './source.js'

/** How often a peer is asked again for what it lacked. */
const RETRY_MS = 1000

export interface BitswapSessionOptions {
  swarm: PublicSwarm
  client: BitswapClient
  connection: Connection
  /** The peer, as messages name it. */
  name: string
  settings: { timeoutMs: number; onWarning(message: string): void }
}

/** One model fetched from one Bitswap peer: first the manifest, or proof that it has the root, and then blocks. */
export class BitswapSession implements BitswapPeer, WantOwner {
  readonly connection: Connection
  readonly name: string
  readonly #swarm: PublicSwarm
  readonly #client: BitswapClient
  readonly #settings: BitswapSessionOptions['settings']
  readonly #root: string
  readonly #gone = Promise.withResolvers<void>()
  /** The CIDs of manifest entries by digest: those that are wanted, and those that it lacked. */
  readonly #asked = new Map<string, string>()
  readonly #lacking = new Map<string, string>()
  #manifestFetch: ManifestFetch | undefined
  #supplier: BitswapSource | undefined
  #hasRoot = false
  #rootAskedAt = 0
  /**
   * How long the root took to come. It is the only measure of the round trip, from which the scheduler sizes its
   * window.
   */
  #roundTripMs = 0
  #hasLeft = false
  #takenBytes = 0
  #partialBytes = 0
  #silentMs = 0
  #retriedAgoMs = 0

  constructor({ swarm, client, connection, name, settings }: BitswapSessionOptions) {
    this.#settings = settings
    this.connection = connection
    this.#swarm = swarm
    this.#client = client
    this.name = name
    this.#root = binaryText(swarm.root.bytes)
    client.join(this)
    connection.addEventListener('close', ({ error }) =>
      this.drop(
        'UNREACHABLE',
        error === undefined ? 'the connection closed' : `the connection broke (${messageOf(error)})`,
      ),
    )
    // It starts after the constructor has returned, because until then the swarm cannot tell it to leave.
    queueMicrotask(() => this.#begin())
  }

  get gone(): Promise<void> {
    return this.#gone.promise
  }

  get manifestBytes(): number {
    return this.#takenBytes + this.#partialBytes
  }

  get modelId(): number | undefined {
    return this.#supplier?.content.model.id
  }

  get isWaiting(): boolean {
    return this.#asked.size > 0 || (this.#supplier?.source.flights.size ?? 0) > 0
  }

  start(content: Content): void {
    if (this.#hasLeft || this.#supplier !== undefined) return
    this.#stopAsking()
    this.#supplier = new BitswapSource(content, this.#client, this)
    if (this.#hasRoot) this.#supplier.open(this.#roundTripMs)
    else this.#ask(this.#root)
  }

  tick(now: number, elapsedMs: number): void {
    if (this.#hasLeft) return
    this.#client.tick(now)
    this.#retriedAgoMs += elapsedMs
    if (this.#retriedAgoMs >= RETRY_MS) {
      this.#retriedAgoMs = 0
      for (const cid of this.#lacking.values()) this.#ask(cid)
      this.#lacking.clear()
      this.#supplier?.probe()
    }
    this.#silentMs = this.#asked.size > 0 ? this.#silentMs + elapsedMs : 0
    if (this.#silentMs >= this.#settings.timeoutMs / 2) this.dropSilent()
  }

  leave(): void {
    if (this.#hasLeft) return
    this.#hasLeft = true
    this.#stopAsking()
    this.#supplier?.close()
    this.#client.leave(this)
    // Nothing that is still on its way matters, and a silent peer would keep a graceful close waiting.
    this.connection.abort(new Error('it is no longer needed'))
    this.#gone.resolve()
  }

  heard(bytes: number): void {
    if (this.#supplier !== undefined)
      this.#supplier.content.fetcher.scheduler.heard(this.#supplier.source, bytes, performance.now())
    // Bytes that never complete a manifest entry count as progress only up to the size of one message.
    if (this.#asked.size === 0 || this.#partialBytes > MAX_BITSWAP_MESSAGE_BYTES) return
    this.#partialBytes += bytes
    this.#silentMs = 0
  }

  deliver(block: number, delivery: Delivery | undefined): void {
    const { content, source } = this.#supplier as BitswapSource
    if (delivery === undefined) {
      const { code, message } = content.manifest.wrapped?.[block]
        ? unusualLeaf()
        : badManifest('a block is not as long as it is listed')
      this.ban(code, message)
      return
    }
    this.#swarm.received(this.connection.remotePeer.toString(), 'bitswap', content.model.lengths[block])
    if (!this.#hasLeft) this.#swarm.peerErrors.forgetPassing()
    content.fetcher.deliver(source, delivery)
  }

  answered(digest: string, answer: Uint8Array | boolean): void {
    const cid = this.#asked.get(digest)
    if (this.#hasLeft) return
    if (answer === false) {
      const what = this.#hasRoot ? 'has only part of' : 'does not have'
      this.#swarm.peerErrors.note(this.name, 'UNREACHABLE', `it is an IPFS node that ${what} ${this.#swarm.root}`)
    }
    if (cid === undefined) {
      this.#supplier?.answered(digest, answer !== false)
      return
    }
    this.#asked.delete(digest)
    this.#silentMs = 0
    if (answer === false) this.#lacking.set(digest, cid)
    else if (answer !== true) this.#found(answer)
  }

  ban(code: ErrorCode, problem: string): void {
    if (code === 'BAD_BLOCK' && !this.#hasLeft) this.#settings.onWarning(`${this.name}: ${problem}`)
    this.#swarm.ban(this.connection.remotePeer.toString(), this.name, code, problem)
    this.leave()
  }

  drop(code: ErrorCode, problem: string): void {
    if (!this.#hasLeft) this.#swarm.peerErrors.note(this.name, code, problem)
    this.leave()
  }

  dropSilent(): void {
    const waited = spelledDuration(this.#settings.timeoutMs / 2)
    this.drop('TIMEOUT', `it took Bitswap wants and sent nothing for ${waited}, which is half the timeout`)
  }

  #begin(): void {
    if (this.connection.status !== 'open') this.drop('UNREACHABLE', 'the connection closed')
    if (this.#hasLeft || this.#swarm.content !== undefined) return
    this.#orBan(() => {
      this.#manifestFetch = new ManifestFetch(this.#swarm.root, (cid) => {
        // The session may have ended while the tree was being read.
        if (this.#manifestFetch !== undefined) this.#ask(cid)
      })
      this.#ask(this.#root)
    })
  }

  #found(answer: Uint8Array): void {
    if (!this.#hasRoot) {
      this.#hasRoot = true
      this.#roundTripMs = performance.now() - this.#rootAskedAt
      this.#supplier?.open(this.#roundTripMs)
      this.#swarm.met()
    }
    if (this.#manifestFetch === undefined) return
    this.#takenBytes += Math.max(answer.length, this.#partialBytes)
    this.#partialBytes = 0
    void this.#takeEntry(this.#manifestFetch, answer)
  }

  async #takeEntry(fetch: ManifestFetch, entry: Uint8Array): Promise<void> {
    try {
      const manifest = await fetch.take(entry)
      if (manifest === undefined || this.#manifestFetch !== fetch) return
      this.#manifestFetch = undefined
      this.#swarm.adopt(manifest).catch((error) => this.drop(asTensorSwapError(error).code, messageOf(error)))
    } catch (error) {
      this.ban(asTensorSwapError(error).code, messageOf(error))
    }
  }

  #orBan(readManifest: () => void): void {
    try {
      readManifest()
    } catch (error) {
      this.ban(asTensorSwapError(error).code, messageOf(error))
    }
  }

  #ask(cid: string): void {
    if (cid === this.#root) this.#rootAskedAt = performance.now()
    this.#asked.set(digestIn(cid) as string, cid)
    this.#client.want(this, cid, 'block', MAX_PRIORITY)
  }

  #stopAsking(): void {
    for (const digest of this.#asked.keys()) this.#client.cancel(this, digest)
    this.#asked.clear()
    this.#lacking.clear()
    this.#manifestFetch = undefined
  }
}
