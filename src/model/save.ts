import { abortError, throwIfAborted } from '../errors.js'
import { UNORDERED } from '../exchange/rank.js'
import { createHolding, type FileLayout, fileWith, type Holding, lacks, placeCount } from '../store/blocks/holding.js'
import { changedMeanwhile } from '../store/disk-error.js'
import { Download } from '../store/fetched/download.js'
import { readOlder } from '../store/fetched/older.js'
import type { PlannedFile } from '../store/fetched/planned-file.js'
import { baseKeyOf } from '../swarm/bases.js'
import type { Transport } from '../swarm/block-lanes.js'
import type { Content } from '../swarm/content.js'
import { totalReceived } from '../swarm/report.js'
import type { Swarm } from '../swarm/swarm.js'
import { reusableIn, useBase } from '../swarm/use-base.js'
import type { CallOptions, SaveResult } from './api.js'
import { progressCounter } from './progress.js'

export interface SaveRequest extends CallOptions {
  dir: string
  files: PlannedFile[]
  priority: number
  signal: AbortSignal
  /** The path of an older version. */
  base: string | undefined
  overwrite: boolean
  /** In place of the peer's own. */
  onWarning?: ((message: string) => void) | undefined
  borrow(): FileLayout[]
}

/** A saved folder, and the base that it can still send deltas against. */
export interface Saved {
  holding: Holding
  close(): Promise<void>
}

function lacking(holding: Holding): number[] {
  return [...holding.has.keys()].filter((block) => lacks(holding, block))
}

/** Gets the blocks that the holding lacks, and returns how many of the files' bytes came from other peers. */
async function fill(
  swarm: Swarm,
  content: Content,
  download: Download,
  holding: Holding,
  request: SaveRequest,
  totalBytes: number,
): Promise<number> {
  const { fetcher, model, localBlocks } = content
  const { priority, signal } = request
  const bytesOf = (block: number): number => model.lengths[block] * placeCount(holding, block)
  const count = progressCounter(totalBytes, request.onProgress)
  const bytesOfAll = (blocks: number[]): number => blocks.reduce((sum, block) => sum + bytesOf(block), 0)
  const lackedAtFirst = lacking(holding)
  // A caller takes the first count to mean that the disk has been hashed, so it does not wait for a source.
  count(totalBytes - bytesOfAll(lackedAtFirst))
  if (lackedAtFirst.some((block) => localBlocks.copiedFrom(block) === undefined)) await swarm.firstSource(signal)
  throwIfAborted(signal)
  // Another call's fetch may have written some meanwhile.
  const blocks = lacking(holding)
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
export async function save(swarm: Swarm, content: Content, request: SaveRequest): Promise<[SaveResult, Saved]> {
  const { pool, settings } = swarm.context
  const { manifest, model, localBlocks } = content
  const { dir, files, signal } = request
  const startedAt = performance.now()
  const before = structuredClone(swarm.tally)
  const bytes = files.reduce((sum, file) => sum + file.size, 0)

  const [{ home }, onWarning] = [settings, request.onWarning ?? settings.onWarning]
  const named =
    request.base === undefined ? undefined : await readOlder(request.base, { home, onWarning, signal, hasher: pool })
  const baseKey = swarm.isWithheld ? undefined : baseKeyOf(swarm.secret, manifest.root)
  const download = await Download.begin(
    dir,
    { manifest, files, baseKey },
    {
      model,
      hasher: pool,
      overwrite: request.overwrite,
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
    const { whole, unfinished, old, older } = await download.survey()
    const isNeedy = lacking(unfinished).length > 0
    const borrowed = createHolding(
      model,
      'old',
      isNeedy ? [...(named ? reusableIn(named, content) : []), ...request.borrow()] : [],
    )
    const base = named ?? older
    if (isNeedy && base !== undefined) dropBase = await useBase(swarm, content, base)
    holdings = [whole, unfinished, old, borrowed]
    await Promise.all(holdings.map((holding) => localBlocks.add(holding)))
    const fetchedBytes = await fill(swarm, content, download, unfinished, request, bytes)
    await localBlocks.remove(old)
    // A folder's own earlier version is about to be replaced.
    if (named === undefined) await dropBase()
    await pool.flush(unfinished)
    const [spoiled] = lacking(unfinished)
    if (spoiled !== undefined) throw changedMeanwhile(unfinished.files[fileWith(unfinished, spoiled)].name)
    throwIfAborted(signal)
    const saved = await download.commit()
    await localBlocks.add(saved)

    const { received, crossZone } = swarm.tally
    const carried = (transport: Transport): number => received[transport] - before.received[transport]
    const transports: Transport[] = settings.lanes ? ['lane', 'stream', 'bitswap'] : ['stream', 'bitswap']
    const result: SaveResult = {
      root: manifest.root.toString(),
      bytes,
      wireBytes: totalReceived(swarm.tally) - totalReceived(before),
      reusedBytes: files.reduce((sum, file) => sum - (file.prefix?.length ?? 0), bytes - fetchedBytes),
      seconds: (performance.now() - startedAt) / 1000,
      transport: transports.reduce((most, other) => (carried(other) > carried(most) ? other : most)),
      crossZoneBytes: crossZone.receivedBytes - before.crossZone.receivedBytes,
      egressCost: crossZone.receivedCost - before.crossZone.receivedCost,
    }
    swarm.context.bytes.reused += result.reusedBytes
    isBaseKept = true
    const close = (): Promise<void> => dropBase().finally(() => localBlocks.remove(saved))
    return [result, { holding: saved, close }]
  } finally {
    // No thread may still be writing when the parts are closed and the next holder of the lock starts. One thread's
    // failure ends the wait for the others, so they are waited for once more.
    const remove = (holding: Holding): Promise<void> =>
      localBlocks.remove(holding).catch(() => localBlocks.remove(holding))
    await Promise.allSettled([...holdings.map(remove), isBaseKept || dropBase()])
    await download.close()
  }
}
