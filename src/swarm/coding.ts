import { baseBlocksOf, formatsOf } from '../codec/block-map.js'
import type { Manifest } from '../dag/manifest.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import { decodeRuns, encodeRuns } from '../exchange/runs.js'
import { hostOf, isLoopbackHost } from '../host/address.js'
import type { Host } from '../host/host.js'
import { CODING_FEATURE } from '../host/names.js'
import { addon } from '../kernels/addon.js'
import type { Session } from '../session/admission.js'
import type { Handlers } from '../session/message-stream.js'
import { MAX_PROOFS } from '../session/secrets.js'
import { atOnce, inSlices, type Sliced } from '../slices.js'
import type { CodingPlan } from '../worker/messages.js'
import type { WorkerPool } from '../worker/pool.js'
import { type Base, proofsOf, provenBase } from './bases.js'
import type { ByteCounts } from './report.js'
import { CodingMessage } from './wire.js'

/** How much a receiver wants floats to be coded. */
const STANCE = { busy: 0, willing: 1, insisting: 2 }
/** Past this many failures the base is not what its manifest says, and trying further deltas costs more than it saves. */
const MAX_FAILED_DELTAS = 64
const LOOK_FOR_BASE_EVERY_MS = 250
/**
 * Below this rate, which is 500 Mbit/s, coding takes about a tenth of a core. Workers that are busy then are starting up or
 * waiting for a disk or a shared core, and plain blocks would only fill the link.
 */
const SLOW_LINK_BYTES_PER_MS = 62_500
const SAMPLE_RATE_MS = 500

/** The tables of a model with more blocks are made in slices, and its blocks travel plain until they are there. */
const MAX_AT_ONCE_BLOCKS = 20_000

interface Table<Value> {
  value?: Value
}

function tableOf<Value>(manifest: Manifest, work: Sliced<Value>): Table<Value> {
  if (manifest.blockCount <= MAX_AT_ONCE_BLOCKS) return { value: atOnce(work) }
  const table: Table<Value> = {}
  void inSlices(work).then((value) => {
    table.value = value
  })
  return table
}

/** Each of these tables takes a pass over every tensor, so they are made at the first need and kept for all sessions. */
const formatsByModel = new WeakMap<Manifest, Table<Uint8Array>>()
const baseBlocksByModel = new WeakMap<Manifest, WeakMap<Manifest, Table<Int32Array>>>()

function cached<Key extends object, Value>(cache: WeakMap<Key, Value>, key: Key, make: () => Value): Value {
  if (!cache.has(key)) cache.set(key, make())
  return cache.get(key) as Value
}

/** What coding needs of the local peer. */
export interface CodingPeer {
  readonly settings: { readonly compress: 'auto' | 'on' | 'off' }
  readonly host: Pick<Host, 'addresses'>
  readonly pool: WorkerPool
  readonly memory: MemoryBudget
  readonly bytes: Pick<ByteCounts, 'sent' | 'received'>
}

const rateSamples = new WeakMap<CodingPeer['bytes'], { at: number; sent: number; received: number; isFast: boolean }>()

/** Whether the peer's workers have no time to spare, at a rate at which coding could be the cause. */
export function isTooBusyToCode(
  { pool, bytes }: { pool: { isBusy: boolean }; bytes: CodingPeer['bytes'] },
  now: number,
): boolean {
  const [sent, received] = [bytes.sent, bytes.received.lane + bytes.received.stream]
  const sample = cached(rateSamples, bytes, () => ({ at: now, sent, received, isFast: false }))
  if (now - sample.at >= SAMPLE_RATE_MS) {
    const isFast = Math.max(sent - sample.sent, received - sample.received) > SLOW_LINK_BYTES_PER_MS * (now - sample.at)
    Object.assign(sample, { at: now, sent, received, isFast })
  }
  return pool.isBusy && sample.isFast
}

export function codingFeatures(compress: CodingPeer['settings']['compress']): string[] {
  return addon === undefined || compress === 'off' ? [] : [CODING_FEATURE]
}

/** How one session's blocks are coded, in both directions. */
export class Coding {
  /** Whether the other side can send deltas against the base that this side has offered. */
  otherHasBase = false
  /** The owner of the session registers these with its stream. */
  readonly handlers: Handlers<CodingMessage> = {
    coding: (stance) => {
      this.#otherStance = stance
    },
    base: ({ proofs }) => {
      this.#proofs = proofs.slice(0, MAX_PROOFS)
      this.#lookForBase(true)
    },
    hasBase: (hasBase) => {
      this.otherHasBase = hasBase
      this.#baseChanged()
      this.#onAnswer()
    },
    noDelta: ({ runs }) => {
      const blocks = this.#shared?.blocks
      if (blocks !== undefined) for (const block of decodeRuns(runs, blocks.length)) blocks[block] = -1
    },
  }
  #onAnswer = (): void => {}
  readonly #session: Session
  readonly #peer: CodingPeer
  readonly #modelId: number
  readonly #bases: ReadonlySet<Base>
  readonly #baseChanged: () => void
  readonly #isAgreed: boolean
  /** Whether both ends are on one host with no upload limit, so that coding would only cost time. */
  readonly #isLocal: boolean
  #ownStance = STANCE.willing
  #otherStance = STANCE.willing
  /** The blocks whose deltas have failed here. */
  readonly #failed = new Set<number>()
  #proofs: Uint8Array[] = []
  #lookedAt = Number.NEGATIVE_INFINITY
  /** The base that the other side has, and for each of the model's blocks, the base's block in its place. */
  #shared: { base: Base; blocks?: Int32Array | undefined } | undefined

  /** `baseChanged` is called when the other side has said whether it has the base. */
  constructor(
    session: Session,
    peer: CodingPeer,
    { modelId, bases }: { modelId: number; bases: ReadonlySet<Base> },
    baseChanged: () => void,
  ) {
    const { remoteIp, features } = session
    this.#session = session
    this.#peer = peer
    this.#modelId = modelId
    this.#bases = bases
    this.#baseChanged = baseChanged
    this.#isAgreed = features.has(CODING_FEATURE)
    const isSameHost = isLoopbackHost(remoteIp) || peer.host.addresses.some((address) => hostOf(address) === remoteIp)
    this.#isLocal = isSameHost && peer.pool.uploadPacer === undefined
    this.tick(false, false)
  }

  /**
   * Coding pays only while both ends' workers have time to spare, so each end tells the other when its own are busy.
   * `mayAsk` is whether the other side may soon ask for blocks, which makes coded ones worth keeping.
   */
  tick(isFetching: boolean, mayAsk: boolean): void {
    if (!this.#isAgreed) return
    const { settings, pool, memory } = this.#peer
    pool.codedKeeper.update(this, this.#modelId, mayAsk && (this.#isForced || !this.#isLocal), memory)
    const isBusy = isFetching && isTooBusyToCode(this.#peer, performance.now())
    const stance = settings.compress === 'on' ? STANCE.insisting : isBusy ? STANCE.busy : STANCE.willing
    if (stance !== this.#ownStance) this.#session.stream.send(CodingMessage, { coding: stance })
    this.#ownStance = stance
    this.#lookForBase(false)
  }

  /** Says which base this side can apply deltas to, if any. Resolves once the other side has said whether it has it. */
  offer(base: Base | undefined): Promise<void> {
    const { stream, localId, remoteId } = this.#session
    this.#failed.clear()
    this.otherHasBase = false
    this.#onAnswer()
    if (!this.#isAgreed || !stream.isOpen) return Promise.resolve()
    stream.send(CodingMessage, { base: { proofs: base ? proofsOf(base, localId, remoteId) : [] } })
    return new Promise((resolve) => {
      this.#onAnswer = resolve
    })
  }

  /** Asks that these blocks be sent without a delta. Returns false if that has been asked before for one of them. */
  deltasFailed(blocks: number[]): boolean {
    const { stream } = this.#session
    if (blocks.some((block) => this.#failed.has(block))) return false
    for (const block of blocks) this.#failed.add(block)
    stream.send(
      CodingMessage,
      this.#failed.size > MAX_FAILED_DELTAS ? { base: { proofs: [] } } : { noDelta: { runs: encodeRuns(blocks) } },
    )
    return true
  }

  /** Ends the wait for an answer to `offer`, and the keeping of coded blocks for the other side. */
  close(): void {
    this.#peer.pool.codedKeeper.update(this, this.#modelId, false, this.#peer.memory)
    this.#onAnswer()
  }

  /** How the next blocks should be sent. Undefined for plain. */
  planFor(manifest: Manifest): CodingPlan | undefined {
    if (!this.#isAgreed) return undefined
    const isWelcome = !this.#isLocal && this.#otherStance === STANCE.willing
    const floats = this.#isForced || (isWelcome && !isTooBusyToCode(this.#peer, performance.now()))
    const [shared, holding] = [this.#shared, this.#shared?.base.holding()]
    let base: CodingPlan['base']
    if (shared !== undefined && holding !== undefined) {
      shared.blocks ??= sharedBaseBlocks(manifest, shared.base.manifest)
      base = shared.blocks && { holdingId: holding.id, blocks: shared.blocks }
    }
    if (!floats && base === undefined) return undefined
    const formats = cached(formatsByModel, manifest, () => tableOf(manifest, formatsOf(manifest))).value
    return formats && { floats, base, formats }
  }

  get #isForced(): boolean {
    return this.#peer.settings.compress === 'on' || this.#otherStance === STANCE.insisting
  }

  /** The other side's base may appear here later, as when this peer fetches against it too, and it may go again. */
  #lookForBase(mustAnswer: boolean): void {
    const { stream, localId, remoteId } = this.#session
    const now = performance.now()
    const isDue =
      this.#proofs.length > 0 && !this.#shared?.base.holding() && now - this.#lookedAt >= LOOK_FOR_BASE_EVERY_MS
    if (!mustAnswer && !isDue) return
    this.#lookedAt = now
    const base = provenBase(this.#bases, this.#proofs, remoteId, localId)
    if (mustAnswer || base !== this.#shared?.base) stream.send(CodingMessage, { hasBase: base !== undefined })
    this.#shared = base && { base }
  }
}

/** Each session gets its own copy of the table, from which it removes the deltas that have failed. */
function sharedBaseBlocks(manifest: Manifest, base: Manifest): Int32Array | undefined {
  const byBase = cached(baseBlocksByModel, manifest, () => new WeakMap<Manifest, Table<Int32Array>>())
  const { value } = cached(byBase, base, () => tableOf(manifest, baseBlocksOf(manifest, base)))
  if (value === undefined) return undefined
  const blocks = new Int32Array(new SharedArrayBuffer(4 * manifest.blockCount))
  blocks.set(value)
  return blocks
}
