import { setTimeout as sleep } from 'node:timers/promises'
import { isWrongContent, TensorSwapError } from '../errors.js'
import type { Fault } from '../store/blocks/block-io.js'
import { blocksIn, fileWith, type HeldFile, type Holding, placeCount } from '../store/blocks/holding.js'
import type { WorkerPool } from '../worker/pool.js'

const FIRST_RETRY_MS = 100
const LAST_RETRY_MS = 2000
/** Peers are told of a file that has been missing for this long, so that they need not wait out their timeouts. */
const TELL_OF_MISSING_MS = 10_000

export interface LocalBlocksEvents {
  /** Whether these blocks are here may have changed. */
  changed(blocks: Iterable<number>, whyLost: string): void
  /** A file that was served no longer holds its blocks. */
  spoiled(file: HeldFile, reason: string): void
  /** A file cannot be read just now. It is offered again once it can. */
  paused(file: HeldFile, reason: string): void
}

/** The blocks that a holding has a place for. A save adds and removes several holdings, and most have none. */
function placedBlocks(holding: Holding): number[] {
  const blocks: number[] = []
  for (let block = 0; block < holding.has.length; block++) if (placeCount(holding, block) > 0) blocks.push(block)
  return blocks
}

/** The blocks of one model that are on this machine's disks. */
export class LocalBlocks {
  readonly #pool: WorkerPool
  readonly #events: LocalBlocksEvents
  readonly #holdings = new Map<number, Holding>()
  /** The files that cannot be read just now, by holding. */
  readonly #paused = new Map<Holding, Set<number>>()

  constructor(pool: WorkerPool, events: LocalBlocksEvents) {
    this.#pool = pool
    this.#events = events
  }

  get wholes(): Holding[] {
    return [...this.#holdings.values()].filter(({ kind }) => kind === 'whole')
  }

  async add(holding: Holding): Promise<void> {
    await this.#pool.addHolding(holding)
    this.#holdings.set(holding.id, holding)
    this.#events.changed(placedBlocks(holding), '')
  }

  /** Resolves once no thread reads or writes the holding's files. */
  async remove(holding: Holding): Promise<void> {
    if (this.#holdings.delete(holding.id)) this.#events.changed(placedBlocks(holding), '')
    await this.#pool.dropHolding(holding.id)
  }

  async clear(): Promise<void> {
    const ids = [...this.#holdings.keys()]
    this.#holdings.clear()
    await Promise.all(ids.map((id) => this.#pool.dropHolding(id)))
  }

  /** These blocks may be wrong, so the unfinished files that have them must take them again. */
  takeBack(blocks: number[]): void {
    for (const { kind, has } of this.#holdings.values())
      if (kind === 'unfinished') for (const block of blocks) Atomics.store(has, block, 0)
    this.#events.changed(blocks, '')
  }

  servedFrom(block: number): Holding | undefined {
    for (const holding of this.#holdings.values())
      if (holding.kind !== 'old' && this.#canRead(holding, block)) return holding
    return undefined
  }

  copiedFrom(block: number): Holding | undefined {
    for (const holding of this.#holdings.values()) if (this.#canRead(holding, block)) return holding
    return undefined
  }

  /**
   * Withdraws a file whose content is wrong, and pauses one that failed in any other way. An `old` holding is ignored,
   * because its files were only guessed to hold the blocks.
   */
  report(fault: Fault): void {
    const holding = this.#holdings.get(fault.holdingId)
    if (holding === undefined || holding.kind === 'old') return
    if (isWrong(fault)) this.#withdraw(holding, fault)
    else if (!this.#paused.get(holding)?.has(fault.file)) void this.#pause(holding, fault)
  }

  #canRead(holding: Holding, block: number): boolean {
    if (holding.has[block] === 0) return false
    return this.#paused.size === 0 || !this.#paused.get(holding)?.has(fileWith(holding, block))
  }

  #withdraw(holding: Holding, { file, reason }: Fault): void {
    const blocks = blocksIn(holding, file)
    if (blocks.length === 0) return
    for (const block of blocks) holding.has[block] = 0
    this.#events.spoiled(holding.files[file], reason)
    this.#events.changed(blocks, `its ${holding.files[file].name} has changed since it was shared`)
  }

  /** Offers none of the file's blocks until the one that failed can be read, or the holding is removed. */
  async #pause(holding: Holding, { file, block, reason }: Fault): Promise<void> {
    const files = this.#paused.get(holding) ?? new Set()
    this.#paused.set(holding, files.add(file))
    const held = holding.files[file]
    this.#events.paused(held, reason)
    this.#events.changed(blocksIn(holding, file), '')
    let tellAt = performance.now() + TELL_OF_MISSING_MS
    for (let retryMs = FIRST_RETRY_MS; ; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      await sleep(retryMs, undefined, { ref: false })
      if (!this.#holdings.has(holding.id)) break
      // What keeps a file from opening may keep a thread from starting too, so that failure only means another try.
      const [found] = await this.#pool.readLeaves(holding, [block]).catch(() => [])
      if (found instanceof Uint8Array) break
      if (found !== undefined && isWrong(found)) {
        this.report(found)
        break
      }
      if (found?.code !== 'NOT_FOUND' || performance.now() < tellAt) continue
      tellAt = Number.POSITIVE_INFINITY
      this.#events.changed(blocksIn(holding, file), `its ${held.name} has gone missing since it was shared`)
    }
    files.delete(file)
    if (files.size === 0) this.#paused.delete(holding)
    if (this.#holdings.has(holding.id)) this.#events.changed(blocksIn(holding, file), '')
  }
}

function isWrong({ code, reason }: Fault): boolean {
  return isWrongContent(new TensorSwapError(code, reason))
}

/** Splits blocks into stretches that each come from one holding, or from none. */
export function byHolding(
  blocks: number[],
  find: (block: number) => Holding | undefined,
): [Holding | undefined, number[]][] {
  const stretches: [Holding | undefined, number[]][] = []
  for (const block of blocks) {
    const holding = find(block)
    const last = stretches.at(-1)
    if (last !== undefined && last[0] === holding) last[1].push(block)
    else stretches.push([holding, [block]])
  }
  return stretches
}
