import type { WorkerPool } from '../net/worker-pool.js'
import type { Fault } from '../store/block-io.js'
import { dropFile, type HeldFile, type Holding, placeCount } from '../store/holding.js'

export interface StockEvents {
  /** Whether these blocks are here may have changed. */
  changed(blocks: Iterable<number>, whyLost: string): void
  /** A file that was served no longer holds its blocks. */
  spoiled(file: HeldFile, reason: string): void
}

/** A save adds and removes several holdings, most of them empty. */
function placedBlocks(holding: Holding): number[] {
  const blocks: number[] = []
  for (let block = 0; block < holding.has.length; block++) if (placeCount(holding, block) > 0) blocks.push(block)
  return blocks
}

/** The blocks of one model that are on this machine's disks. */
export class Stock {
  readonly #pool: WorkerPool
  readonly #events: StockEvents
  readonly #holdings = new Map<number, Holding>()

  constructor(pool: WorkerPool, events: StockEvents) {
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

  servedFrom(block: number): Holding | undefined {
    for (const holding of this.#holdings.values()) if (holding.has[block] && holding.kind !== 'old') return holding
    return undefined
  }

  copiedFrom(block: number): Holding | undefined {
    for (const holding of this.#holdings.values()) if (holding.has[block]) return holding
    return undefined
  }

  /** Stops offering a file that did not give the right bytes. An old file was only ever a guess, and is left be. */
  report({ holdingId, file, reason }: Fault): void {
    const holding = this.#holdings.get(holdingId)
    if (holding === undefined || holding.kind === 'old') return
    const dropped = dropFile(holding, file)
    if (dropped.length === 0) return
    this.#events.spoiled(holding.files[file], reason)
    this.#events.changed(dropped, `its ${holding.files[file].name} has changed since it was shared`)
  }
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
