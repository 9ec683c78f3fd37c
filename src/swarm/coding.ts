import { baseBlocksOf, formatsOf } from '../codec/block-map.js'
import type { Manifest } from '../dag/manifest.js'
import { decodeRuns, encodeRuns } from '../exchange/runs.js'
import { hostOf, isLoopbackHost } from '../host/address.js'
import { CODING_FEATURE } from '../host/names.js'
import { addon } from '../kernels/addon.js'
import type { Context } from '../peer/context.js'
import type { Settings } from '../peer/settings.js'
import type { Session } from '../session/admission.js'
import { MAX_PROOFS } from '../session/secrets.js'
import type { Message } from '../session/wire.js'
import type { CodingPlan } from '../worker/messages.js'
import { type Base, proofsOf, provenBase } from './bases.js'

/** What a receiver says of float coding. */
const STANCE = { busy: 0, willing: 1, insisting: 2 }
/** Past this many failures the base is not what its manifest says, and trying it on costs more than it saves. */
const MAX_FAILED_DELTAS = 64
const LOOK_FOR_BASE_EVERY_MS = 250

/** Both take a pass over every tensor, so they are made at the first need and kept for all sessions. */
const formatsByModel = new WeakMap<Manifest, Uint8Array>()
const baseBlocksByModel = new WeakMap<Manifest, WeakMap<Manifest, Int32Array>>()

function kept<Key extends object, Value>(cache: WeakMap<Key, Value>, key: Key, make: () => Value): Value {
  if (!cache.has(key)) cache.set(key, make())
  return cache.get(key) as Value
}

export function codingFeatures({ compress }: Settings): string[] {
  return addon === undefined || compress === 'off' ? [] : [CODING_FEATURE]
}

/** How one session's blocks are coded, in both directions. */
export class Coding {
  /** Whether the other side can send deltas against the base that this side has offered. */
  otherHasBase = false
  #onAnswer = (): void => {}
  readonly #session: Session
  readonly #context: Context
  readonly #isAgreed: boolean
  /** Whether there is no link between the two, so that coding can only cost. */
  readonly #isLinkless: boolean
  #ownStance = STANCE.willing
  #otherStance = STANCE.willing
  /** The blocks whose deltas have failed here. */
  readonly #failed = new Set<number>()
  #proofs: Uint8Array[] = []
  #lookedAt = Number.NEGATIVE_INFINITY
  /** The base that the other side has, and our block of it for each of the model's. */
  #shared: { base: Base; blocks?: Int32Array } | undefined

  constructor(session: Session, context: Context) {
    const { remoteIp, features } = session
    this.#session = session
    this.#context = context
    this.#isAgreed = features.has(CODING_FEATURE)
    const isSameHost =
      isLoopbackHost(remoteIp) || context.host.addresses.some((address) => hostOf(address) === remoteIp)
    this.#isLinkless = isSameHost && context.pool.uploadPacer === undefined
    this.tick(false)
  }

  /** Coding pays while both ends' workers wait for the link, so each end says when its own do not. */
  tick(isFetching: boolean): void {
    if (!this.#isAgreed) return
    const { settings, pool } = this.#context
    const stance =
      settings.compress === 'on' ? STANCE.insisting : isFetching && pool.isBusy ? STANCE.busy : STANCE.willing
    if (stance !== this.#ownStance) this.#session.stream.send({ coding: stance })
    this.#ownStance = stance
    this.#lookForBase(false)
  }

  /** Says which base this side can apply deltas to, if any. Resolves once the other side has said whether it has it. */
  offer(base: Base | undefined): Promise<void> {
    const { stream, localId, remoteId } = this.#session
    this.#failed.clear()
    this.otherHasBase = false
    if (!this.#isAgreed) return Promise.resolve()
    stream.send({ base: { proofs: base ? proofsOf(base, localId, remoteId) : [] } })
    return new Promise((resolve) => {
      this.#onAnswer = resolve
    })
  }

  /** Has these blocks come without a delta next time. Returns false if the other side has been told so before. */
  deltasFailed(blocks: number[]): boolean {
    const { stream } = this.#session
    if (blocks.some((block) => this.#failed.has(block))) return false
    for (const block of blocks) this.#failed.add(block)
    stream.send(
      this.#failed.size > MAX_FAILED_DELTAS ? { base: { proofs: [] } } : { noDelta: { runs: encodeRuns(blocks) } },
    )
    return true
  }

  /** Give it every message. Returns whether that was one of its own. */
  receive({ coding, base, hasBase, noDelta }: Message): boolean {
    if (coding !== undefined) this.#otherStance = coding
    else if (hasBase !== undefined) {
      this.otherHasBase = hasBase
      this.#onAnswer()
    } else if (base !== undefined) {
      this.#proofs = base.proofs.slice(0, MAX_PROOFS)
      this.#lookForBase(true)
    } else if (noDelta === undefined) return false
    else if (this.#shared?.blocks !== undefined) {
      const { blocks } = this.#shared
      for (const block of decodeRuns(noDelta.runs, blocks.length)) blocks[block] = -1
    }
    return true
  }

  /** How the next blocks should be sent. Undefined for plain. */
  planFor(manifest: Manifest): CodingPlan | undefined {
    if (!this.#isAgreed) return undefined
    const { settings, pool } = this.#context
    const isForced = settings.compress === 'on' || this.#otherStance === STANCE.insisting
    const floats = isForced || (!this.#isLinkless && this.#otherStance === STANCE.willing && !pool.isBusy)
    const [shared, holding] = [this.#shared, this.#shared?.base.holding()]
    let base: CodingPlan['base']
    if (shared !== undefined && holding !== undefined) {
      shared.blocks ??= sharedBaseBlocks(manifest, shared.base.manifest)
      base = { holdingId: holding.id, blocks: shared.blocks }
    }
    if (!floats && base === undefined) return undefined
    return { floats, base, formats: kept(formatsByModel, manifest, () => formatsOf(manifest)) }
  }

  /** It may come later, as when this peer is about to fetch against it too, and it may go. */
  #lookForBase(mustAnswer: boolean): void {
    const { stream, localId, remoteId } = this.#session
    const now = performance.now()
    const isDue =
      this.#proofs.length > 0 && !this.#shared?.base.holding() && now - this.#lookedAt >= LOOK_FOR_BASE_EVERY_MS
    if (!mustAnswer && !isDue) return
    this.#lookedAt = now
    const base = provenBase(this.#context.bases, this.#proofs, remoteId, localId)
    if (mustAnswer || base !== this.#shared?.base) stream.send({ hasBase: base !== undefined })
    this.#shared = base && { base }
  }
}

/** Each session has its own copy, in which it strikes out the deltas that have failed. */
function sharedBaseBlocks(manifest: Manifest, base: Manifest): Int32Array {
  const byBase = kept(baseBlocksByModel, manifest, () => new WeakMap<Manifest, Int32Array>())
  const blocks = new Int32Array(new SharedArrayBuffer(4 * manifest.blockCount))
  blocks.set(kept(byBase, base, () => baseBlocksOf(manifest, base)))
  return blocks
}
