// The ranks of a Python job ask a daemon for the same blocks at different times, so the daemon keeps what it fetches
// for them in a sparse file.
import { randomUUID } from 'node:crypto'
import { mkdir, rm, truncate, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { abortError, asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { LEVELS, UNORDERED } from '../exchange/rank.js'
import { createHolding } from '../store/blocks/holding.js'
import { onDisk } from '../store/disk-error.js'
import { freeSpace } from '../store/file-system.js'
import type { Home } from '../store/home/home.js'
import type { Content } from '../swarm/content.js'
import type { Swarm } from '../swarm/swarm.js'

/** How long blocks stay after the last rank has closed the model, for one that starts late. */
const LINGER_MS = 300_000

/** What is needed of an open model. */
interface Keepable {
  readonly swarm: Swarm
  close(): Promise<void>
}

interface KeepSettings {
  home: Home
  onWarning(message: string): void
}

const kept = new WeakMap<Swarm, KeptModel>()

/** Workers write each verified block to every unfinished holding, and later reads of it are local. */
async function keepBlocks(content: Content, folder: string, home: Home): Promise<() => Promise<void>> {
  const { manifest, model, localBlocks } = content
  const path = join(folder, randomUUID())
  const offsets = new Float64Array(model.lengths.length + 1)
  for (const [block, length] of model.lengths.entries()) offsets[block + 1] = offsets[block] + length
  const files = [{ path, bytes: offsets[model.lengths.length] }]
  // The ranks can do without, so they do not wait for room that others are using.
  const release = await home.reserve({ name: manifest.root.toString(), files, mayWait: false })
  await onDisk(`write to ${folder}`, async () => {
    await mkdir(folder, { recursive: true, mode: 0o700 })
    const space = await freeSpace(folder)
    if (space !== undefined && space.availableBytes < offsets[model.lengths.length])
      throw new TensorSwapError('DISK_FULL', `${folder} has no room for the model`)
    await writeFile(path, '', { mode: 0o600 })
    // The cap counts a file's length, so the file itself keeps its room from here on.
    await truncate(path, files[0].bytes)
  }).finally(release)
  const file = { name: 'the kept blocks', path, finalPath: path }
  const holding = createHolding(model, 'unfinished', [{ file, blocks: [...model.lengths.keys()], offsets }])
  holding.has.fill(0)
  await localBlocks.add(holding)
  return () => localBlocks.remove(holding).finally(() => rm(path, { force: true }))
}

class KeptModel {
  readonly ready: Promise<(() => Promise<void>) | undefined>
  /** The first rank's model. It stays open for as long as the blocks are kept, so that its swarm does too. */
  readonly #first: Keepable
  readonly #onWarning: (message: string) => void
  #users = 0
  #timer: NodeJS.Timeout | undefined

  constructor(first: Keepable, folder: string, { home, onWarning }: KeepSettings) {
    this.#onWarning = onWarning
    this.#first = first
    this.ready = keepBlocks(first.swarm.content as Content, folder, home).catch((error) => {
      this.#onWarning(`${asTensorSwapError(error).message}, so ranks may fetch a block more than once`)
      return undefined
    })
  }

  use(model: Keepable): () => Promise<void> {
    this.#users++
    clearTimeout(this.#timer)
    return async () => {
      if (--this.#users === 0) {
        const drop = (): void => void this.#drop().catch((error) => this.#onWarning(asTensorSwapError(error).message))
        this.#timer = setTimeout(drop, LINGER_MS).unref()
      }
      if (model !== this.#first) await model.close()
    }
  }

  async #drop(): Promise<void> {
    kept.delete(this.#first.swarm)
    await Promise.resolve((await this.ready)?.()).finally(() => this.#first.close())
  }
}

/** Keeps the model's blocks under `folder` as they come. Resolves to what must be called in place of its `close`. */
export async function keepModel(model: Keepable, folder: string, settings: KeepSettings): Promise<() => Promise<void>> {
  const { swarm } = model
  if (!kept.has(swarm) && swarm.content?.fetcher.holdsAll) return () => model.close()
  const keeper = kept.get(swarm) ?? new KeptModel(model, folder, settings)
  kept.set(swarm, keeper)
  const close = keeper.use(model)
  await keeper.ready
  return close
}

/** Fetches the blocks that this machine lacks, at a low priority. Where they would not be kept, it does nothing. */
export async function fillKept(swarm: Swarm, wanted: () => number[], signal: AbortSignal): Promise<void> {
  if ((await kept.get(swarm)?.ready) === undefined) return
  throwIfAborted(signal)
  const { fetcher, localBlocks } = swarm.content as Content
  const blocks = wanted().filter((block) => localBlocks.copiedFrom(block) === undefined)
  if (blocks.length === 0) return
  const { promise, resolve: done, reject: fail } = Promise.withResolvers<void>()
  const tag = { needsBytes: () => false, take: () => true, done, fail }
  const urgency = { priority: LEVELS.low, deadline: Number.POSITIVE_INFINITY, order: UNORDERED }
  const demand = fetcher.demand({ ...urgency, blocks, bulk: true, tag })
  signal.addEventListener('abort', () => fail(abortError(signal)))
  await promise.finally(() => fetcher.cancel(demand))
}
