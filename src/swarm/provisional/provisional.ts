import { EventEmitter } from 'node:events'
import type { ProvisionalManifest } from '../../dag/provisional.js'
import { TensorSwapError } from '../../errors.js'
import type { Inventory } from '../../exchange/inventory.js'
import type { Neighbour } from '../../exchange/neighbour.js'
import type { ClaimsBody } from '../../exchange/origin/claim.js'
import { type Verdict, Vouchers } from '../../exchange/origin/vouchers.js'
import { decodeRuns } from '../../exchange/runs.js'
import type { MessageStream } from '../../session/message-stream.js'
import { type Holding, lacks, type ModelTable } from '../../store/blocks/holding.js'
import { pMapDrained } from '../../store/file-batches.js'
import type { Delivery } from '../../worker/messages.js'
import type { Fetcher, FetchingPeer } from '../fetcher.js'
import type { LocalBlocks } from '../local-blocks.js'
import type { Vouch } from '../wire.js'
import { OriginSource, type OriginSourceOptions } from './origin-source.js'
import { readVouch, VoucherLinks } from './voucher-links.js'

/** A member with no route outlasts the loss of all its sessions for this long, in which they may be made again. */
const REDIAL_MS = 5000

/** What the swarm around it provides. */
export interface ProvisionalHooks extends Pick<OriginSourceOptions, 'localId' | 'hasTeam' | 'company' | 'heard'> {
  ban(id: string, name: string, problem: string): void
}

export interface ProvisionalOptions extends ProvisionalHooks {
  peer: FetchingPeer
  manifest: ProvisionalManifest
  model: ModelTable
  fetcher: Fetcher
  localBlocks: LocalBlocks
  inventory: Inventory
}

/** Stores the swarm's blocks in files, and checks those. */
interface BlockKeeper {
  settle(): Promise<void>
}

export interface ProvisionalEvents {
  /** A caller has asked for blocks. */
  demand: []
  /** These blocks have been written to every unfinished holding that lacked them, but for the failures. */
  written: [blocks: number[], failures: Delivery['failures']]
  /** These blocks may be wrong, and have been taken out of every unfinished holding. */
  doubted: [blocks: number[]]
}

/** What a swarm does besides while its blocks' hashes are still being learned, from the origin and from its neighbours. */
export class Provisional {
  readonly manifest: ProvisionalManifest
  readonly vouchers: Vouchers
  readonly origin: OriginSource
  readonly events = new EventEmitter<ProvisionalEvents>().setMaxListeners(0)
  /** Set for each block that has reached a caller. */
  readonly handedOver: Uint8Array
  hasMetOthers = false
  readonly #options: ProvisionalOptions
  readonly #links: VoucherLinks
  #doubting: Promise<unknown> = Promise.resolve()
  readonly #keepers = new Set<BlockKeeper>()
  #accompaniedAt = performance.now()

  constructor(options: ProvisionalOptions) {
    const { peer, manifest, fetcher, inventory } = options
    this.manifest = manifest
    this.vouchers = new Vouchers(manifest.digests, manifest.headBlocks)
    this.handedOver = new Uint8Array(manifest.blockCount)
    this.#options = options
    this.#links = new VoucherLinks(this.vouchers, inventory)
    this.origin = new OriginSource({
      ...options,
      allowance: peer.allowance,
      company: () => {
        const { pendingPeers, knownPeers } = options.company()
        return { pendingPeers: pendingPeers + this.#links.pendingCount, knownPeers }
      },
      send: (to, claims) => this.#links.sendClaims(to, claims),
      write: (blocks, payload) => this.#writeFromOrigin(blocks, payload),
      failed: (error) => {
        // No other member can read a version that is gone, either.
        if (error.code === 'SOURCE_CHANGED') fetcher.failAll(error)
        else this.#failIfAlone()
      },
    })
    this.origin.planner.isKeeping = false
  }

  /** Resolves once no worker can still be writing a block that has been doubted. */
  get settled(): Promise<unknown> {
    return this.#doubting
  }

  /** A member claims blocks only while something stores them, since others wait for what it claims. */
  addKeeper(keeper: BlockKeeper): void {
    this.origin.planner.isKeeping = this.#keepers.add(keeper).size > 0
  }

  removeKeeper(keeper: BlockKeeper): void {
    this.#keepers.delete(keeper)
    this.origin.planner.isKeeping = this.#keepers.size > 0
  }

  /** Resolves once every file that is full has been checked, whichever call stores it. */
  async checksEnded(): Promise<void> {
    await Promise.all([...this.#keepers].map((keeper) => keeper.settle()))
  }

  /** Writes the heads that the holding lacks, which have come with the manifest. Returns how many bytes that was. */
  async writeHeads(holding: Holding): Promise<number> {
    const { peer, manifest, model, fetcher } = this.#options
    const blocks = manifest.headBlocks.filter((block) => lacks(holding, block))
    await pMapDrained(blocks, async (block) => {
      // A view would take all of the manifest with it to the worker.
      const delivery = await peer.pool.deliverBatch(model.id, [block], new Uint8Array(manifest.heldLeaf(block) ?? []))
      if (delivery !== undefined) fetcher.deliver(this.origin.planner.source, delivery)
    })
    return blocks.reduce((sum, block) => sum + model.lengths[block], 0)
  }

  /** Asks for no block until `work` has ended, since that may find them on this machine, or make a place for them. */
  async pausedFor(work: Promise<unknown>): Promise<void> {
    const { fetcher } = this.#options
    fetcher.pauses++
    await work.finally(() => fetcher.pauses--)
    fetcher.pollSoon()
    this.origin.pollSoon()
  }

  demanded(isFirst: boolean): void {
    if (isFirst) this.origin.retry()
    this.events.emit('demand')
    this.origin.pollSoon()
  }

  tick(): void {
    this.#failIfAlone()
    this.origin.pollSoon()
  }

  addNeighbour(neighbour: Neighbour, stream: MessageStream, name: string): void {
    this.#links.add(neighbour, stream, name)
  }

  /** Call it when the neighbour has been started, and when its `have` has come. */
  meet(neighbour: Neighbour): void {
    if (!this.#links.open(neighbour)) return
    this.hasMetOthers = true
    this.origin.planner.addNeighbour(neighbour, performance.now())
    this.origin.pollSoon()
  }

  removeNeighbour(neighbour: Neighbour): void {
    this.#links.remove(neighbour)
    this.origin.planner.removeNeighbour(neighbour)
    this.origin.pollSoon()
  }

  sendHave(to: Neighbour, runs: Uint8Array): void {
    this.#links.vouch(to, decodeRuns(runs, this.manifest.blockCount))
  }

  /** Returns the blocks that the neighbour has under the hashes that are believed here. */
  receiveVouch(from: Neighbour, vouch: Vouch): number[] {
    const blocks = readVouch(vouch, this.manifest.blockCount)
    this.origin.pollSoon()
    return this.apply(this.vouchers.vouched(from.peerId, vouch.basis, blocks, vouch.digests))
  }

  receiveClaims(from: Neighbour, claims: ClaimsBody): void {
    this.origin.planner.receive(from, claims, performance.now())
    this.origin.pollSoon()
  }

  /** Acts on a verdict's doubts, and returns the blocks that it accepts. */
  apply({ accepted, doubted }: Verdict): number[] {
    this.doubt(doubted)
    return accepted
  }

  /** Forgets that these blocks are anywhere, here or with a neighbour. */
  doubt(blocks: number[]): void {
    if (blocks.length === 0) return
    const { peer, fetcher, localBlocks } = this.#options
    const takeBack = (): void => {
      localBlocks.takeBack(blocks)
      this.events.emit('doubted', blocks)
    }
    for (const { source } of this.#links.neighbours) if (source) fetcher.scheduler.lost(source as never, blocks)
    this.origin.planner.distrust(blocks)
    takeBack()
    // A worker may have verified one of them just before its hash was cleared, and be writing it now.
    this.#doubting = Promise.allSettled([this.#doubting, peer.pool.catchUp()]).then(takeBack)
  }

  /** A file is whole here, and `isChecked` if it has matched the origin's hash. */
  finishFile(path: string, blocks: number[], isChecked: boolean): void {
    for (const id of this.vouchers.finished(blocks, isChecked)) {
      const problem = `it vouched for wrong bytes of ${path}, and was dropped`
      this.#options.ban(id, this.#links.nameOf(id) ?? id, problem)
    }
    // A neighbour that has doubts about the file, and no route to the origin, waits for this word.
    if (isChecked) for (const neighbour of this.#links.neighbours) this.#links.vouch(neighbour, blocks)
  }

  close(): void {
    this.origin.close()
  }

  #failIfAlone(): void {
    const { failure } = this.origin
    const isAlone = this.#links.neighbours.length === 0 && this.#options.company().pendingPeers === 0
    if (!isAlone) this.#accompaniedAt = performance.now()
    const isFinal = isAlone && (!this.hasMetOthers || performance.now() - this.#accompaniedAt > REDIAL_MS)
    if (failure !== undefined && isFinal) this.#options.fetcher.failAll(failure)
  }

  async #writeFromOrigin(blocks: number[], payload: Uint8Array): Promise<Delivery | undefined> {
    const { peer, manifest, model } = this.#options
    const lengths = Uint32Array.from(blocks, (block) => manifest.lengths[block])
    const digests = await peer.pool.hashBatch(lengths, payload)
    if (this.apply(this.vouchers.read(blocks, digests)).length < blocks.length) {
      const { path } = manifest.files[manifest.fileIndexOf(blocks[0])]
      throw new TensorSwapError('BAD_CHECKSUM', `the origin has given two different contents for a part of ${path}`)
    }
    await this.#doubting
    return peer.pool.deliverBatch(model.id, blocks, payload)
  }
}
