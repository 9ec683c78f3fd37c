// `model.save`, which is also what `tensorswap get` runs. It finds what the folder already has, asks the swarm's
// fetcher for the other blocks, and puts the files in place. Worker threads verify and write the blocks
// (worker/worker-lane.ts).
import { setImmediate as turn } from 'node:timers/promises'
import type { Manifest, ManifestFile } from '../dag/manifest.js'
import { abortError, asTensorSwapError, isBadInput, throwIfAborted } from '../errors.js'
import { UNORDERED } from '../exchange/rank.js'
import { isIndex, isSafetensors } from '../safetensors/index-file.js'
import type { ListedTensor } from '../safetensors/tensor-list.js'
import { createHolding, type FileLayout, fileWith, type Holding, lacks, placeCount } from '../store/blocks/holding.js'
import { changedMeanwhile } from '../store/disk-error.js'
import { readBaseVersion } from '../store/fetched/base-version.js'
import { FolderDownload } from '../store/fetched/folder-download.js'
import { planPick } from '../store/fetched/pick.js'
import { type PlannedFile, planWhole } from '../store/fetched/planned-file.js'
import type { Home } from '../store/home/home.js'
import { type Arrived, arrivedSince } from '../swarm/arrived.js'
import { baseKeyOf } from '../swarm/bases.js'
import type { Transport } from '../swarm/block-lanes.js'
import type { Content } from '../swarm/content.js'
import { totalReceived } from '../swarm/report.js'
import type { Swarm } from '../swarm/swarm.js'
import { reusableIn } from '../swarm/use-base.js'
import type { WorkerPool } from '../worker/pool.js'
import type { CallOptions, FileFilter, SaveResult, TensorPick } from './api.js'
import { isPicking, Listing } from './listing.js'
import { progressCounter } from './progress.js'

/** What a save needs of the peer. */
export interface SaveResources {
  pool: WorkerPool
  /** The peer's running totals. */
  bytes: { reused: number }
  settings: { home: Home; timeoutMs: number; lanes: boolean }
}

export interface SaveRequest extends CallOptions {
  dir: string
  files: PlannedFile[]
  /** What came before the save, when the files were downloaded from an origin. */
  arrived: Arrived
  priority: number
  signal: AbortSignal
  /** The path of an older version. */
  base: string | undefined
  overwrite: boolean
  onWarning(message: string): void
  /** Where other models on this machine hold blocks that this one may copy. */
  borrow(): FileLayout[]
}

/** A folder that has been saved. Its blocks are served, also as deltas against its base, until it is closed. */
export interface SavedFolder {
  holding: Holding
  close(): Promise<void>
}

export type ModelPick = FileFilter & TensorPick
type ReadConfig = (file: ManifestFile) => Promise<Uint8Array>

/** What a pick takes: files as they are, and tensors that are cut out of others. */
interface Taken {
  files: ManifestFile[]
  tensors: ListedTensor[]
}

export async function takenFrom(listing: Listing, pick: TensorPick, read: ReadConfig): Promise<Taken> {
  if (!isPicking(pick)) return { files: listing.files, tensors: [] }
  await listing.readConfigs(read, true)
  await listing.prepare()
  const beside = listing.files.filter(({ path }) => listing.hasInclude && !isSafetensors(path) && !isIndex(path))
  return { files: beside, tensors: listing.pickToSave(pick) }
}

/** An earlier pick that takes nothing was refused when it was made, and is no fault of this save's. */
export async function takenByEarlier(manifest: Manifest, picks: ModelPick[], read: ReadConfig): Promise<Taken[]> {
  const taken: Taken[] = []
  for (const pick of picks) {
    try {
      taken.push(await takenFrom(new Listing(manifest, pick), pick, read))
    } catch (error) {
      if (!isBadInput(asTensorSwapError(error))) throw error
    }
  }
  return taken
}

/** No tensor is cut out of a file that is saved whole. */
export function planTaken(manifest: Manifest, taken: Taken[]): PlannedFile[] {
  const files = new Map(taken.flatMap(({ files }) => files.map((file) => [file.path, file])))
  const cut = taken.flatMap(({ tensors }) => tensors.filter(({ file }) => !files.has(file)))
  const tensors = new Map(cut.map((tensor) => [`${tensor.file}\0${tensor.nameInFile}`, tensor]))
  return [...planPick(manifest, [...tensors.values()]), ...[...files.values()].map(planWhole)]
}

function lackingBlocks(holding: Holding): number[] {
  const blocks: number[] = []
  for (let block = 0; block < holding.has.length; block++) if (lacks(holding, block)) blocks.push(block)
  return blocks
}

/** Fetches the blocks that the holding lacks, and returns how many of the files' bytes came from other peers. */
async function fetchLacking(
  swarm: Swarm,
  content: Content,
  download: FolderDownload,
  holding: Holding,
  request: SaveRequest,
  totalBytes: number,
): Promise<number> {
  const { fetcher, model, localBlocks } = content
  const { priority, signal, onProgress } = request
  const bytesOf = (block: number): number => model.lengths[block] * placeCount(holding, block)
  const { originBytes, peerBytes } = request.arrived
  const sources = originBytes + peerBytes > 0 && { originBytes, peerBytes }
  const count = progressCounter(totalBytes, onProgress && ((progress) => onProgress({ ...progress, ...sources })))
  const bytesOfAll = (blocks: number[]): number => blocks.reduce((sum, block) => sum + bytesOf(block), 0)
  const lackedAtFirst = lackingBlocks(holding)
  // Callers take the first progress report to mean that the disk has been checked, so it comes before the wait for a
  // source.
  count(totalBytes - bytesOfAll(lackedAtFirst))
  if (lackedAtFirst.some((block) => localBlocks.copiedFrom(block) === undefined)) await swarm.firstSource(signal)
  throwIfAborted(signal)
  // Another call's fetch may have written some meanwhile.
  const blocks = lackingBlocks(holding)
  if (blocks.length < lackedAtFirst.length) count(bytesOfAll(lackedAtFirst) - bytesOfAll(blocks))

  let fetchedBytes = 0
  const { promise, resolve, reject } = Promise.withResolvers<void>()
  const take = (block: number, _: unknown, isLocal: boolean): boolean => {
    if (Atomics.load(holding.has, block) === 0) return false
    download.wrote(holding, block)
    if (!isLocal) fetchedBytes += bytesOf(block)
    count(bytesOf(block))
    return true
  }
  const tag = { holding, take, done: resolve, fail: reject }
  const demand = fetcher.demand({
    blocks,
    priority,
    deadline: Number.POSITIVE_INFINITY,
    order: UNORDERED,
    bulk: true,
    tag,
  })
  signal.addEventListener('abort', () => reject(abortError(signal)))
  await promise.finally(() => fetcher.cancel(demand))
  return fetchedBytes
}

/** Puts files of the model in a folder, serving their blocks meanwhile. They go on being served until closed. */
export async function save(
  swarm: Swarm,
  content: Content,
  request: SaveRequest,
  resources: SaveResources,
): Promise<[SaveResult, SavedFolder]> {
  const { pool, settings } = resources
  const { manifest, model, localBlocks } = content
  const { dir, files, signal, onWarning } = request
  const startedAt = performance.now()
  const before = structuredClone(swarm.tally)
  const bytes = files.reduce((sum, file) => sum + file.size, 0)

  const { home } = settings
  const givenBase =
    request.base === undefined
      ? undefined
      : await readBaseVersion(request.base, { home, onWarning, signal, hasher: pool })
  const baseKey = swarm.isWithheld ? undefined : baseKeyOf(swarm.secret, manifest.root)
  const download = await FolderDownload.begin(
    dir,
    { manifest, files, baseKey },
    {
      model,
      hasher: pool,
      overwrite: request.overwrite,
      reserve: (parts) => home.reserve({ name: manifest.root.toString(), files: parts, signal }),
      signal,
      timeoutMs: settings.timeoutMs,
      onWarning,
      onWait: (holder) => onWarning(`waiting for ${holder}, which is fetching into ${dir}`),
    },
  )
  let isBaseKept = false
  let holdings: Holding[] = []
  let dropBase = async (): Promise<void> => {}
  try {
    // `whole` is the files that are already right, and `unfinished` the partial files that workers write blocks to.
    // The fetcher copies what it can from `old`, the files to be replaced, and from `borrowed`, those of other models.
    const { whole, unfinished, old, older } = await download.prepare()
    const isIncomplete = lackingBlocks(unfinished).length > 0
    const borrowed = createHolding(
      model,
      'old',
      isIncomplete ? [...(givenBase ? reusableIn(givenBase, content) : []), ...request.borrow()] : [],
    )
    const base = givenBase ?? older
    if (isIncomplete && base !== undefined) dropBase = await swarm.useBase(content, base)
    holdings = [whole, unfinished, old, borrowed]
    await Promise.all(holdings.map((holding) => localBlocks.add(holding)))
    // The step above and the one below each pass over every block, so others are answered in between.
    await turn()
    const fetchedBytes = await fetchLacking(swarm, content, download, unfinished, request, bytes)

    await localBlocks.remove(old)
    // If the base is the folder's own earlier version, the commit below replaces it.
    if (givenBase === undefined) await dropBase()
    await pool.flush(unfinished)
    const [spoiled] = lackingBlocks(unfinished)
    if (spoiled !== undefined) throw changedMeanwhile(unfinished.files[fileWith(unfinished, spoiled)].name)
    throwIfAborted(signal)
    const saved = await download.commit()
    await localBlocks.add(saved)

    const { received, ...arrived } = arrivedSince(before, swarm.tally, request.arrived)
    const foundBytes = files.reduce((sum, file) => sum - (file.prefix?.length ?? 0), bytes - fetchedBytes)
    const transports: Transport[] = settings.lanes ? ['lane', 'stream', 'bitswap'] : ['stream', 'bitswap']
    const result: SaveResult = {
      root: manifest.root.toString(),
      bytes,
      wireBytes: totalReceived({ received }),
      originBytes: arrived.originBytes,
      reusedBytes: Math.max(0, foundBytes - arrived.fetchedBytes),
      seconds: (performance.now() - startedAt) / 1000,
      transport: transports.reduce((most, other) => (received[other] > received[most] ? other : most)),
      crossZoneBytes: arrived.crossZoneBytes,
      egressCost: arrived.egressCost,
    }
    resources.bytes.reused += result.reusedBytes
    isBaseKept = true
    const close = (): Promise<void> => dropBase().finally(() => localBlocks.remove(saved))
    return [result, { holding: saved, close }]
  } finally {
    // No worker may still be writing when the partial files are closed and the folder's lock is released. `remove`
    // rejects as soon as one worker fails, so a second call waits for the others.
    const remove = (holding: Holding): Promise<void> =>
      localBlocks.remove(holding).catch(() => localBlocks.remove(holding))
    await Promise.allSettled([...holdings.map(remove), isBaseKept || dropBase()])
    await download.close()
  }
}
