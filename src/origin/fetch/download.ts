// Gets every picked file of a version into its store, from the origin and from the members that fetch it too.
import { resolve } from 'node:path'
import { abortError, asTensorSwapError, messageOf, throwIfAborted } from '../../errors.js'
import type { Demand } from '../../exchange/demand.js'
import { BASIS } from '../../exchange/origin/vouchers.js'
import { LEVELS, UNORDERED } from '../../exchange/rank.js'
import type { CallOptions } from '../../model/api.js'
import { progressCounter } from '../../model/progress.js'
import type { Holding } from '../../store/blocks/holding.js'
import { planWhole } from '../../store/fetched/planned-file.js'
import { pMapDrained } from '../../store/file-batches.js'
import type { DiskNeed, NeededFile } from '../../store/home/disk-need.js'
import type { Home } from '../../store/home/home.js'
import { checkNothingInTheWay, PartsFolder } from '../../store/partial/parts-folder.js'
import { statsAt } from '../../store/paths.js'
import { type Arrived, arrivedSince, NOTHING_ARRIVED } from '../../swarm/arrived.js'
import type { Sink } from '../../swarm/fetcher.js'
import type { WorkerPool } from '../../worker/pool.js'
import { FolderCopy } from './folder-copy.js'
import { Keeper } from './keeper.js'
import { type JoiningPeer, type JoinOptions, Membership } from './membership.js'
import { lackingIn, needOf } from './need.js'
import type { OpenStore, SaveTo, Stage, Stored, Version } from './version.js'

/** What a download needs of the local peer. */
export interface FetchingPeer extends JoiningPeer {
  pool: WorkerPool
  settings: JoiningPeer['settings'] & { home: Home; timeoutMs: number; onWarning(message: string): void }
}

export interface DownloadOptions extends CallOptions, Pick<JoinOptions, 'isSupplied' | 'isWary'> {
  signal: AbortSignal
  saveTo?: SaveTo
  stage?: Stage
  /** Asks for room for the files of that commit, in place of the home's `reserve`. */
  reserve?(need: DiskNeed, commit: string): Promise<() => void>
  onWarning(message: string): void
}

type Payload = Pick<Arrived, 'fetchedBytes' | 'peerBytes'>

export interface Downloaded extends Stored {
  arrived: Arrived
}

/**
 * Keeps one demand for all that a holding lacks, until that is nothing or, with `until`, until that settles. A block that is doubted is lacking again, so the
 * demand is then made anew.
 */
export async function fillHolding(
  { content: { fetcher, model }, provisional }: Membership,
  wanted: Pick<Sink, 'isHeldBack'> & { holding: Holding; priority: number; lacking(): number[] },
  events: { payload: Payload; took?(block: number): void; until?: Promise<void>; signal: AbortSignal },
): Promise<void> {
  const { holding, isHeldBack, priority, lacking } = wanted
  const { payload, took, until, signal } = events
  const { promise, resolve: done, reject } = Promise.withResolvers<void>()
  const take: Sink['take'] = (block, _, isLocal) => {
    if (Atomics.load(holding.has, block) === 0) return false
    const bytes = isLocal ? 0 : model.lengths[block]
    payload.fetchedBytes += bytes
    if (provisional.vouchers.basisOf(block) !== BASIS.read) payload.peerBytes += bytes
    took?.(block)
    return true
  }
  const tag = { holding, isHeldBack, take, fail: reject, done: until ? () => {} : done }
  let demand: Demand<Sink> | undefined
  const ask = (): void => {
    const earlier = demand
    const deadline = Number.POSITIVE_INFINITY
    demand = fetcher.demand({ blocks: lacking(), priority, deadline, order: UNORDERED, bulk: true, tag })
    if (earlier !== undefined) fetcher.cancel(earlier)
  }
  const onAbort = (): void => reject(abortError(signal))
  throwIfAborted(signal)
  ask()
  until?.then(done, reject)
  provisional.events.on('doubted', ask)
  signal.addEventListener('abort', onAbort)
  await promise.finally(() => {
    provisional.events.off('doubted', ask)
    signal.removeEventListener('abort', onAbort)
    fetcher.cancel(demand as Demand<Sink>)
  })
}

/** The copy only saves time, so it is left out if the folder is locked or read-only, and for files that are there. */
async function openCopy(dir: string, store: OpenStore, { content }: Membership): Promise<FolderCopy | undefined> {
  const isThere = await pMapDrained(store.lacking, async ({ path }) => (await statsAt(dir, path)) !== undefined)
  const files = store.lacking.flatMap(({ path }, index) => (isThere[index] ? [] : (content.manifest.file(path) ?? [])))
  if (files.length === 0) return undefined
  const folder = await PartsFolder.open(dir, undefined).catch(() => undefined)
  return folder && new FolderCopy(folder, files.map(planWhole), content)
}

async function fetchLacking(
  peer: FetchingPeer,
  version: Version,
  store: OpenStore,
  options: DownloadOptions,
): Promise<Downloaded> {
  const { signal, saveTo, onWarning, isSupplied, isWary, onProgress } = options
  const membership = await Membership.join(peer, version, { needed: store.lacking, signal, isSupplied, isWary })
  const { swarm, content } = membership
  const before = structuredClone(swarm.tally)
  const payload = { fetchedBytes: 0, peerBytes: 0 }
  const originBytes = (): number => membership.headBytes + swarm.tally.origin - before.origin
  const sizeOf = (files: { size: number }[]): number => files.reduce((sum, { size }) => sum + size, 0)
  const count = progressCounter(sizeOf(version.picked), (progress) =>
    onProgress?.({ ...progress, originBytes: originBytes(), peerBytes: payload.peerBytes }),
  )
  const { pool, settings } = peer
  const keeper = new Keeper({ pool, home: settings.home, version, store, content, signal, onWarning, onBytes: count })
  let copy: FolderCopy | undefined
  try {
    count(sizeOf(version.picked) - sizeOf(store.lacking))
    const startCopy = async (): Promise<void> => {
      if (saveTo === undefined || resolve(saveTo.dir) === store.folder) return
      copy = await openCopy(saveTo.dir, store, membership)
      await copy?.open()
    }
    await pMapDrained([() => keeper.open(), startCopy, () => membership.announce()], (start) => start())
    const holding = keeper.holding as Holding
    payload.fetchedBytes += await membership.provisional.writeHeads(holding)
    const wanted = { holding, isHeldBack: true, priority: LEVELS.normal, lacking: () => keeper.lackingBlocks }
    await fillHolding(membership, wanted, {
      payload,
      until: keeper.allKept,
      signal: AbortSignal.any([signal, membership.misled]),
    })
    const [stored] = await Promise.all([keeper.finish(), copy?.finish()])
    await copy?.close()
    const arrived = { ...arrivedSince(before, swarm.tally), ...payload, originBytes: originBytes() }
    void membership
      .linger()
      .then(() => keeper.close().finally(() => membership.leave()))
      .catch((error) => asTensorSwapError(error).code === 'CLOSED' || settings.onWarning(messageOf(error)))
    return { ...stored, arrived }
  } catch (error) {
    await Promise.allSettled([copy?.close(), keeper.close()])
    await membership.leave()
    if (!membership.misled.aborted) throw error
    onWarning(`${messageOf(membership.misled.reason)}, so the download starts again without it`)
    return download(peer, version, { ...options, isWary: true })
  }
}

export async function download(peer: FetchingPeer, version: Version, options: DownloadOptions): Promise<Downloaded> {
  const { signal, stage, saveTo } = options
  if (saveTo !== undefined && !saveTo.overwrite) await checkNothingInTheWay(saveTo.dir, version.picked)
  const reserve = (files: NeededFile[]): Promise<() => void> =>
    (options.reserve ?? peer.settings.home.reserve)(needOf(version, files, signal), version.tree.commit)
  const store = (await version.store.open({ signal, mayWait: true, stage, reserve })) as OpenStore
  try {
    if (store.lacking.length === 0) return { ...(await store.finish()), arrived: NOTHING_ARRIVED }
    const release = await reserve(lackingIn(store))
    return await fetchLacking(peer, version, store, options).finally(release)
  } finally {
    await store.close()
  }
}
