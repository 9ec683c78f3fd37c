import type { Connection } from '@libp2p/interface'
import { badManifest } from '../dag/limits.js'
import { unusualLeaf } from '../dag/wrapped-leaf.js'
import { asTensorSwapError, type ErrorCode, messageOf } from '../errors.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { BitswapPeer, PublicSwarm } from '../swarm/bitswap-peer.js'
import type { Content } from '../swarm/content.js'
import type { Delivery } from '../worker/messages.js'
import { ManifestPull } from './manifest-pull.js'
import { binaryText, digestIn, MAX_BITSWAP_MESSAGE_BYTES, MAX_PRIORITY } from './message.js'
import type { Remote, Wanter } from './remote.js'
import { BitswapSource } from './source.js'

/** How often a peer is asked again for what it lacked. */
const RETRY_MS = 1000

/** One model fetched from one Bitswap peer: first the manifest, or proof that it has the root, and then blocks. */
export class BitswapSession implements BitswapPeer, Wanter {
  readonly connection: Connection
  readonly #swarm: PublicSwarm
  readonly #remote: Remote
  readonly #name: string
  readonly #root: string
  readonly #gone = Promise.withResolvers<void>()
  /** The CIDs of manifest entries by digest: those that are wanted, and those that it lacked. */
  readonly #asked = new Map<string, string>()
  readonly #lacking = new Map<string, string>()
  #pull: ManifestPull | undefined
  #supply: BitswapSource | undefined
  #hasRoot = false
  #rootAskedAt = 0
  /** How long the root took to come, which is all that the window has to go by. */
  #roundTripMs = 0
  #hasLeft = false
  #takenBytes = 0
  #partialBytes = 0
  #silentMs = 0
  #retriedAgoMs = 0

  constructor(swarm: PublicSwarm, remote: Remote, connection: Connection, name: string) {
    this.connection = connection
    this.#swarm = swarm
    this.#remote = remote
    this.#name = name
    this.#root = binaryText(swarm.root.bytes)
    remote.join(this)
    connection.addEventListener('close', ({ error }) =>
      this.drop(
        'UNREACHABLE',
        error === undefined ? 'the connection closed' : `the connection broke (${messageOf(error)})`,
      ),
    )
    // Never from inside the call that makes it, since the swarm cannot tell it to leave yet.
    queueMicrotask(() => this.#begin())
  }

  get gone(): Promise<void> {
    return this.#gone.promise
  }

  get manifestBytes(): number {
    return this.#takenBytes + this.#partialBytes
  }

  get modelId(): number | undefined {
    return this.#supply?.content.model.id
  }

  get isWaiting(): boolean {
    return this.#asked.size > 0 || (this.#supply?.source.flights.size ?? 0) > 0
  }

  start(content: Content): void {
    if (this.#hasLeft || this.#supply !== undefined) return
    this.#stopAsking()
    const silent = (): void => this.#dropSilent()
    this.#supply = new BitswapSource({ name: this.#name, content, remote: this.#remote, wanter: this, silent })
    if (this.#hasRoot) this.#supply.open(this.#roundTripMs)
    else this.#ask(this.#root)
  }

  tick(now: number, elapsedMs: number): void {
    if (this.#hasLeft) return
    this.#remote.tick(now)
    this.#retriedAgoMs += elapsedMs
    if (this.#retriedAgoMs >= RETRY_MS) {
      this.#retriedAgoMs = 0
      for (const cid of this.#lacking.values()) this.#ask(cid)
      this.#lacking.clear()
      this.#supply?.probe()
    }
    this.#silentMs = this.#asked.size > 0 ? this.#silentMs + elapsedMs : 0
    if (this.#silentMs >= this.#swarm.context.settings.timeoutMs / 2) this.#dropSilent()
  }

  leave(): void {
    if (this.#hasLeft) return
    this.#hasLeft = true
    this.#stopAsking()
    this.#supply?.close()
    this.#remote.leave(this)
    // Nothing that is still on its way matters, and a silent peer would keep a graceful close waiting.
    this.connection.abort(new Error('it is no longer needed'))
    this.#gone.resolve()
  }

  heard(bytes: number): void {
    if (this.#supply !== undefined)
      this.#supply.content.fetcher.scheduler.heard(this.#supply.source, bytes, performance.now())
    // Bytes that never end in an entry count as progress only for as long as one message could be.
    if (this.#asked.size === 0 || this.#partialBytes > MAX_BITSWAP_MESSAGE_BYTES) return
    this.#partialBytes += bytes
    this.#silentMs = 0
  }

  deliver(block: number, delivery: Delivery | undefined): void {
    const { content, source } = this.#supply as BitswapSource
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
      this.#swarm.peerErrors.note(this.#name, 'UNREACHABLE', `it is an IPFS node that ${what} ${this.#swarm.root}`)
    }
    if (cid === undefined) {
      this.#supply?.answered(digest, answer !== false)
      return
    }
    this.#asked.delete(digest)
    this.#silentMs = 0
    if (answer === false) this.#lacking.set(digest, cid)
    else if (answer !== true) this.#found(answer)
  }

  ban(code: ErrorCode, problem: string): void {
    if (code === 'BAD_BLOCK' && !this.#hasLeft) this.#swarm.context.settings.onWarning(`${this.#name}: ${problem}`)
    this.#swarm.ban(this.connection.remotePeer.toString(), this.#name, code, problem)
    this.leave()
  }

  drop(code: ErrorCode, problem: string): void {
    if (!this.#hasLeft) this.#swarm.peerErrors.note(this.#name, code, problem)
    this.leave()
  }

  #begin(): void {
    if (this.connection.status !== 'open') this.drop('UNREACHABLE', 'the connection closed')
    if (this.#hasLeft || this.#swarm.content !== undefined) return
    this.#orBan(() => {
      this.#pull = new ManifestPull(this.#swarm.root, (cid) => this.#ask(cid))
      this.#ask(this.#root)
    })
  }

  #found(answer: Uint8Array): void {
    if (!this.#hasRoot) {
      this.#hasRoot = true
      this.#roundTripMs = performance.now() - this.#rootAskedAt
      this.#supply?.open(this.#roundTripMs)
      this.#swarm.met()
    }
    if (this.#pull === undefined) return
    this.#takenBytes += Math.max(answer.length, this.#partialBytes)
    this.#partialBytes = 0
    this.#orBan(() => {
      const manifest = this.#pull?.take(answer)
      if (manifest === undefined) return
      this.#pull = undefined
      this.#swarm.adopt(manifest).catch((error) => this.drop(asTensorSwapError(error).code, messageOf(error)))
    })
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
    this.#remote.want(this, cid, 'block', MAX_PRIORITY)
  }

  #stopAsking(): void {
    for (const digest of this.#asked.keys()) this.#remote.cancel(this, digest)
    this.#asked.clear()
    this.#lacking.clear()
    this.#pull = undefined
  }

  #dropSilent(): void {
    const waited = spelledDuration(this.#swarm.context.settings.timeoutMs / 2)
    this.drop('TIMEOUT', `it took Bitswap wants and sent nothing for ${waited}, which is half the timeout`)
  }
}
