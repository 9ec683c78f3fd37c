import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { abortError, asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import { MAX_TICK_MS } from '../exchange/scheduler.js'
import type { Door, Session } from '../net/admission.js'
import { LANES_FEATURE } from '../net/names.js'
import { deriveKey } from '../net/secrets.js'
import type { ManifestPart } from '../net/wire.js'
import { type HeldFile, tableOf } from '../store/holding.js'
import { cacheName } from '../store/source.js'
import { Contacts } from './contacts.js'
import type { Context } from './context.js'
import { Departures } from './departures.js'
import { Fetcher, type Supplier } from './fetcher.js'
import { Gossip } from './gossip.js'
import { ManifestRequest } from './manifest-transfer.js'
import { type Content, Neighbour, type Neighbourhood } from './neighbour.js'
import { Stock } from './stock.js'
import { spelledDuration, Troubles } from './troubles.js'

const TICK_MS = 100
/** A peer's new session may come before its old one is known to be dead. Past this many, the oldest goes. */
const MAX_SESSIONS_PER_PEER = 4
/** After so many lanes to one peer have broken or gone silent, its blocks take the stream. */
const MAX_LANE_FAILURES = 2
const TELL_OF_WAIT_MS = 3000

let lastModelId = 0

interface Waiter {
  waitedMs: number
  settle(error?: TensorSwapError): void
}

/** Everyone that this peer exchanges one model with, under one secret. */
export class Swarm implements Door, Neighbourhood {
  readonly context: Context
  readonly root: CID
  readonly keys: Uint8Array[]
  readonly modelId = ++lastModelId
  readonly troubles = new Troubles()
  readonly contacts: Contacts
  readonly neighbours = new Set<Neighbour>()
  readonly gossip: Gossip
  readonly departures = new Departures(this.neighbours)
  content: Content | undefined
  readonly #banned = new Set<string>()
  readonly #laneFailures = new Map<string, number>()
  readonly #waiters = new Set<Waiter>()
  readonly #timer: NodeJS.Timeout
  #tickedAt = performance.now()
  #adopting: Promise<Content> | undefined
  #request: ManifestRequest | undefined
  /** The most of the manifest that any peer has sent. Only going past it is progress. */
  #manifestBytes = 0
  #hasMetAnyone = false
  #isClosed = false

  constructor(context: Context, root: CID, secret: Uint8Array) {
    this.context = context
    this.root = root
    this.keys = [deriveKey(secret, 'proof', root.bytes)]
    this.contacts = new Contacts({
      context,
      door: this,
      troubles: this.troubles,
      isBanned: (id) => this.#banned.has(id),
      isConnected: (id) => [...this.neighbours].some(({ session }) => session.remoteId === id),
      join: (session) => this.join(session),
    })
    this.gossip = new Gossip(this.neighbours, this.contacts)
    this.#timer = setInterval(() => this.#tick(), TICK_MS)
  }

  featuresFor(peerId: string): string[] {
    const mayUseLanes = this.context.settings.lanes && (this.#laneFailures.get(peerId) ?? 0) < MAX_LANE_FAILURES
    return mayUseLanes ? [LANES_FEATURE] : []
  }

  /** Resolves when the session has ended. */
  join(session: Session): Promise<void> {
    if (this.#isClosed || this.#banned.has(session.remoteId)) {
      session.stream.close('not wanted')
      return Promise.resolve()
    }
    const same = [...this.neighbours].filter((other) => other.session.remoteId === session.remoteId)
    if (same.length >= MAX_SESSIONS_PER_PEER) same[0].leave('a newer session has taken its place')
    const neighbour = new Neighbour(session, this)
    this.neighbours.add(neighbour)
    if (this.content !== undefined) neighbour.start(this.content)
    neighbour.listen()
    return session.stream.gone
  }

  /** Takes the manifest from this machine or from a peer, whichever has it first. */
  adopt(manifest: Manifest): Promise<Content> {
    this.#adopting ??= this.#makeContent(manifest)
    return this.#adopting
  }

  /** Resolves once the manifest is here and some peer has been met. */
  firstSource(signal: AbortSignal | undefined): Promise<void> {
    throwIfAborted(signal)
    if (this.content !== undefined && this.#hasMetAnyone) return Promise.resolve()
    return new Promise((resolve, reject) => {
      const onAbort = (): void => waiter.settle(abortError(signal as AbortSignal))
      const waiter: Waiter = {
        waitedMs: 0,
        settle: (error) => {
          this.#waiters.delete(waiter)
          signal?.removeEventListener('abort', onAbort)
          if (error === undefined) resolve()
          else reject(error)
        },
      }
      this.#waiters.add(waiter)
      signal?.addEventListener('abort', onAbort)
    })
  }

  async close(): Promise<void> {
    this.#isClosed = true
    clearInterval(this.#timer)
    this.contacts.close()
    const closed = new TensorSwapError('CLOSED', 'the model has been closed')
    for (const waiter of this.#waiters) waiter.settle(closed)
    this.content?.fetcher.failAll(closed)
    const leaving = [...this.neighbours].map((neighbour) => {
      neighbour.leave('it no longer has the model open')
      return neighbour.session.stream.gone
    })
    await Promise.all([...leaving, this.content?.stock.clear(), this.context.pool.dropModel(this.modelId)])
  }

  met(): void {
    this.#hasMetAnyone = true
    this.#advance()
  }

  manifestPart(neighbour: Neighbour, part: ManifestPart): void {
    if (this.#request?.stream !== neighbour.session.stream) return
    try {
      const manifest = this.#request.take(part)
      if (manifest === undefined) return
      this.#request = undefined
      this.adopt(manifest).catch((error) => {
        for (const waiter of this.#waiters) waiter.settle(asTensorSwapError(error))
      })
    } catch (error) {
      const { code, message } = asTensorSwapError(error)
      this.#ban(neighbour, code, message)
    }
  }

  sentBadBlock(neighbour: Neighbour, block: number): void {
    const problem = `it sent a block of ${this.#fileOf(block)} that failed its hash, and was dropped`
    this.context.settings.onWarning(`${neighbour.name}: ${problem}`)
    this.#ban(neighbour, 'BAD_BLOCK', problem, block)
  }

  laneBroke({ session: { remoteId } }: Neighbour): void {
    this.#laneFailures.set(remoteId, (this.#laneFailures.get(remoteId) ?? 0) + 1)
  }

  left(neighbour: Neighbour): void {
    this.neighbours.delete(neighbour)
    this.gossip.left(neighbour)
    this.departures.left(neighbour)
    if (this.#request?.stream === neighbour.session.stream) this.#request = undefined
    this.#advance()
  }

  #ban(neighbour: Neighbour, code: ErrorCode, problem: string, badBlock?: number): void {
    const { remoteId } = neighbour.session
    this.#banned.add(remoteId)
    neighbour.drop(code, problem, badBlock)
    for (const other of this.neighbours) if (other.session.remoteId === remoteId) other.leave('the session was dropped')
  }

  async #makeContent(manifest: Manifest): Promise<Content> {
    const { context } = this
    const model = tableOf(manifest, this.modelId)
    await context.pool.addModel(model)
    const stock = new Stock(context.pool, {
      changed: (blocks, whyLost) => this.#restock(content, [...blocks], whyLost),
      spoiled: (file, reason) => this.#spoiled(file, reason),
    })
    const fetcher = new Fetcher({
      context,
      model,
      stock,
      written: (blocks) => this.#restock(content, blocks, ''),
      explainStuck: (block, supplier) => this.#explainStuck(block, supplier),
    })
    const content: Content = { manifest, model, stock, fetcher, offered: new Uint8Array(manifest.blockCount) }
    this.content = content
    this.#request = undefined
    for (const neighbour of this.neighbours) neighbour.start(content)
    this.#advance()
    return content
  }

  #restock({ stock, fetcher, offered }: Content, blocks: number[], whyLost: string): void {
    const [gained, lost]: number[][] = [[], []]
    for (const block of blocks) {
      const isServed = Number(stock.servedFrom(block) !== undefined)
      if (isServed !== offered[block]) (isServed ? gained : lost).push(block)
      offered[block] = isServed
    }
    fetcher.restock(blocks)
    for (const neighbour of this.neighbours) {
      neighbour.retract(lost, whyLost)
      neighbour.announce(gained)
    }
  }

  #spoiled(file: HeldFile, reason: string): void {
    const { home, onWarning } = this.context.settings
    onWarning(
      `${file.name} ${reason} since it was hashed, and is no longer offered from ${file.path}; share it again for a new ticket`,
    )
    // Its bytes may have changed under the same stamp, so that the cache would vouch for them again.
    home.forgetDigests(cacheName(file)).catch((error) => onWarning(asTensorSwapError(error).message))
  }

  /** Asks for the manifest if nobody is sending it, and wakes those who waited for it. */
  #advance(): void {
    if (this.content !== undefined) {
      if (this.#hasMetAnyone) for (const waiter of this.#waiters) waiter.settle()
    } else if (this.#request === undefined && this.#adopting === undefined) {
      const from = [...this.neighbours].find(({ hasManifest, session }) => hasManifest && session.stream.isOpen)
      if (from !== undefined) this.#request = new ManifestRequest(from.session.stream, this.root)
    }
  }

  #tick(): void {
    const now = performance.now()
    const elapsedMs = Math.min(now - this.#tickedAt, MAX_TICK_MS)
    this.#tickedAt = now
    for (const neighbour of this.neighbours) neighbour.tick(now, elapsedMs)
    if (this.#waiters.size > 0 || this.content?.fetcher.scheduler.demands.size)
      this.contacts.widen(this.neighbours.size)
    const isHopeless = this.neighbours.size === 0 && this.contacts.areHopeless
    this.#tickWaiters(elapsedMs, isHopeless)
    if (this.content === undefined) return
    const { fetcher } = this.content
    this.departures.review(this.content)
    fetcher.scheduler.tick(now)
    if (isHopeless) fetcher.scheduler.giveUpOnLost()
    fetcher.pollSoon()
  }

  #tickWaiters(elapsedMs: number, isHopeless: boolean): void {
    const { timeoutMs, waitMs } = this.context.settings
    const request = this.#request
    if (request !== undefined && request.tick(elapsedMs) > timeoutMs / 2) {
      const sender = [...this.neighbours].find(({ session }) => session.stream === request.stream)
      sender?.drop('TIMEOUT', 'it did not send the manifest')
    }
    const hasProgressed = (request?.receivedBytes ?? 0) > this.#manifestBytes
    if (hasProgressed) this.#manifestBytes = request?.receivedBytes ?? 0
    const limitMs = this.#hasMetAnyone ? Math.max(waitMs, timeoutMs) : waitMs
    for (const waiter of this.#waiters) {
      waiter.waitedMs = hasProgressed ? 0 : waiter.waitedMs + elapsedMs
      if (isHopeless) waiter.settle(this.troubles.explain(`no source for ${this.root}`, 'UNREACHABLE'))
      else if (waiter.waitedMs >= limitMs) {
        const hint = this.contacts.size === 0 ? '; no peer is known, so name one with --peer' : ''
        waiter.settle(
          this.troubles.explain(`no source for ${this.root} within ${spelledDuration(limitMs)}${hint}`, 'UNREACHABLE'),
        )
      } else if (waiter.waitedMs >= TELL_OF_WAIT_MS && !this.#hasMetAnyone) {
        const { message } = this.troubles.explain(
          `waiting up to ${spelledDuration(limitMs)} for a source`,
          'UNREACHABLE',
        )
        this.context.warnOnce(`waiting for ${this.root}`, message)
      }
    }
  }

  #fileOf(block: number): string | undefined {
    return this.content?.manifest.files.find((file) => file.blocks.includes(block))?.path
  }

  #explainStuck(block: number, supplier: Supplier | undefined): TensorSwapError {
    const file = this.#fileOf(block)
    if (supplier === undefined)
      return this.troubles.explain(`no peer that can be reached has the rest of ${file}`, 'UNREACHABLE')
    const waited = spelledDuration(this.context.settings.timeoutMs)
    return this.troubles.explain(`waited ${waited} for a block of ${file} from ${supplier.name}`, 'TIMEOUT')
  }
}
