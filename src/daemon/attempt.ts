// One attempt to carry out a job's order: to share a path, or to fetch a model from peers or an origin, and then serve it.
import { once } from 'node:events'
import { join } from 'node:path'
import { throwIfAborted } from '../errors.js'
import type { Model, Progress, SaveResult } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import type { LocateOptions, RepoInCache } from '../peer/backend/catalog.js'
import { checkUnchanged, isFetched, stampsOf, storedManifest } from '../peer/backend/disk.js'
import { isS3Name } from '../peer/backend/inputs.js'
import type { DiskNeed } from '../store/home/disk-need.js'
import { isOfFiles, picksOf, withPicksOf } from './adds/picks.js'
import { isWithin } from './disk/measure.js'
import type { JobRecord } from './lists.js'
import type { Held, ModelStatus, Order } from './messages.js'
import { takenBy } from './orders.js'
import { type DaemonPolicy, mayUseCredentials } from './policy.js'

/** Well within what a client of the Hub mirror waits for its first byte. */
const MAX_READER_WAIT_MS = 3000

type OrderOf<Kind> = Order & { kind: Kind }

/** What the caller of an `add` gives beside the order. None of it is stored. */
export interface AddOptions {
  overwrite?: boolean
  refresh?: boolean
  onResolved?: LocateOptions['onResolved']
  /** Is told what was left out, removed or moved aside. */
  onWarning(message: string): void
}

/** What an attempt works with. */
export interface JobAttempt {
  peer: Backend
  modelsFolder: string
  policy: DaemonPolicy
  /** The attempt keeps these fields of its job up to date. It fills in the record's root and path as it learns them. */
  job: { record: JobRecord; state: ModelStatus['state']; hasOpened: boolean; isChecked: boolean; originBytes: number }
  /** Undefined for a job that a restart or the mirror has made. */
  add: AddOptions | undefined
  newSecret: boolean
  /** Whether the origin is asked what a name means now, whatever the team says. */
  refresh: boolean
  signal: AbortSignal
  /** Runs work that hashes files on disk in the daemon's `CheckQueue`. */
  inTurn<Result>(check: (endTurn: () => void) => Promise<Result>): Promise<Result>
  onProgress(progress: Progress): void
  /** The model may now be read beside the save. */
  onReadable(model: Model): void
  /** The jobs that were made before this one. `ended` settles when the attempt that one is making has. */
  earlier(): { record: JobRecord; state: ModelStatus['state']; ended: Promise<unknown> }[]
  /** Makes this job the latest. */
  requeue(): void
  reserveInHubCache(need: DiskNeed, commit: string): Promise<() => void>
  onReused: NonNullable<LocateOptions['onReused']>
  joinPull: NonNullable<LocateOptions['joinPull']>
}

/** A model that is being served. */
export interface Served {
  held: Held
  /** For a fetched model: the paths of the files that its save found right. */
  savedPaths?: Set<string>
  close(): Promise<void>
}

export function carryOut(attempt: JobAttempt, order: Order): Promise<Served> {
  if (order.kind === 'hub') return holdRepo(attempt, order)
  return order.kind === 'share' ? share(attempt, order) : fetchModel(attempt, order)
}

async function share(attempt: JobAttempt, order: OrderOf<'share'>): Promise<Served> {
  const { peer, job, add, newSecret, signal, onProgress } = attempt
  const { record } = job
  const { path, include, exclude, followLinks } = order
  job.state = 'hashing'
  const options = { include, exclude, followLinks, newSecret, public: order.public, onProgress, signal }
  const heldRoot = add ? undefined : record.root
  const { ticket, root, bytes, close } = await attempt.inTurn(() => peer.share(path, options, add?.onWarning, heldRoot))
  onProgress({ doneBytes: bytes, totalBytes: bytes })
  if (record.root !== undefined && record.root !== root) {
    record.entries = undefined
    peer.settings.onWarning(`${path} has changed, so its earlier ticket is no good; add it again for the new one`)
  }
  record.root = root
  return { held: { ticket, root, bytes, path }, close }
}

/** The jobs that have the same model in the same folder. */
function sameAs({ earlier }: JobAttempt, root: string | undefined, path: string): ReturnType<JobAttempt['earlier']> {
  return earlier().filter(({ record }) => record.root === root && record.path === path)
}

/** A save of a smaller pick that came second would cut the tensors of this one out of the folder again. */
async function afterEarlierPicks(attempt: JobAttempt): Promise<void> {
  const { job, signal } = attempt
  const saving = sameAs(attempt, job.record.root, job.record.path).filter(
    ({ record: { order }, state }) =>
      state === 'fetching' && order.kind !== 'share' && !picksOf(order).every(isOfFiles),
  )
  if (saving.length === 0) return
  throwIfAborted(signal)
  await Promise.race([Promise.allSettled(saving.map(({ ended }) => ended)), once(signal, 'abort')])
  throwIfAborted(signal)
}

async function fetchModel(attempt: JobAttempt, order: OrderOf<'fetch'>): Promise<Served> {
  const { peer, job, add, signal } = attempt
  const { record } = job
  const { path, wasHeld } = record
  const { include, exclude, tensors, layers } = order
  const isUsersFolder = order.dir !== undefined
  job.state = wasHeld ? 'hashing' : 'fetching'
  const stored = await attempt.inTurn(async () => {
    if (wasHeld && isUsersFolder) await checkUnchanged(record, { hasher: peer.pool, signal })
    return storedManifest(path, record.root ?? '')
  })
  // Under the home, a model's files are ours even where a lost or damaged record no longer says so.
  const overwrite = add?.overwrite || (!isUsersFolder && !(await isFetched(path)))
  const text = order.isTeams ? peer.repos.ticketFor(order.model) : order.model
  const model = await peer.openFiles(text, { include, exclude, signal }, stored)
  job.hasOpened = true
  // A block that is read before the save has begun is fetched twice. So readers wait for that, unless there may be a
  // folder to hash first.
  const letRead = (): void => attempt.onReadable(model)
  const waiting = setTimeout(letRead, stored === undefined && !isUsersFolder ? MAX_READER_WAIT_MS : 0)
  // A base is for the first fetch, and may be gone by a restart.
  const base = wasHeld ? undefined : order.base
  const save = (endTurn: () => void): Promise<SaveResult> => {
    // Saving reports no progress until it has hashed what is there.
    const onProgress = (progress: Progress): void => {
      letRead()
      attempt.onProgress(progress)
      if (progress.doneBytes === progress.totalBytes) return
      endTurn()
      job.state = 'fetching'
      job.isChecked = true
    }
    return model.save(path, { tensors, layers, base, overwrite, signal, onProgress }, add?.onWarning, order.also)
  }
  try {
    await afterEarlierPicks(attempt)
    const { root, bytes } = await attempt.inTurn(save)
    const { savedPaths } = model
    if (isUsersFolder) record.stamps = await stampsOf(path, savedPaths)
    const offer = await peer.republish(model, order.public ?? false)
    const close = (): Promise<void> => offer.close().finally(() => model.close())
    return { held: { ticket: offer.ticket, root, bytes, path }, savedPaths: new Set(savedPaths), close }
  } catch (error) {
    await model.close()
    throw error
  } finally {
    clearTimeout(waiting)
  }
}

/** The share or save that follows a download counts the same bytes again, so only its end is reported. */
function downloadProgress({ job, onProgress }: JobAttempt): JobAttempt['onProgress'] {
  let download: Progress | undefined
  return (progress) => {
    if (progress.originBytes !== undefined) {
      download = progress
      job.hasOpened = true
      onProgress(progress)
    } else if (!(download?.originBytes || download?.peerBytes) || progress.doneBytes === progress.totalBytes)
      onProgress({ ...download, ...progress })
  }
}

/** Until it succeeds, each attempt decides afresh between the team and the origin. */
async function holdRepo(given: JobAttempt, asked: OrderOf<'hub'>): Promise<Served> {
  const { job } = given
  const attempt = { ...given, onProgress: downloadProgress(given) }
  job.state = 'fetching'
  const { order, entry, source, path, root, place } = await resolveRepo(attempt, asked)
  Object.assign(job.record, { path, root, place, entries: entry && [entry] })
  const served = await carryOut(attempt, order).finally(() => source.close())
  job.record.order = order
  return served
}

/** An order for a name at an origin as an ordinary one, now that it is known where the files are. */
interface ResolvedRepo {
  order: OrderOf<'share' | 'fetch'>
  path: string
  root: string
  /** Undefined if the order takes no file as it is, or nothing says what the repo holds. */
  entry: string | undefined
  /** Tells apart the picks and names of one snapshot. */
  place?: string
  /** Keeps the files within reach, and is closed once the order has been carried out. */
  source: { close(): Promise<void> }
}

async function closingOnFailure(
  source: ResolvedRepo['source'],
  use: () => Promise<ResolvedRepo>,
): Promise<ResolvedRepo> {
  return use().catch(async (error) => {
    await source.close()
    throw error
  })
}

/** The files of a snapshot that earlier adds share are shared with the new ones, so that one entry offers them all. */
async function widened(attempt: JobAttempt, asked: OrderOf<'hub'>, found: RepoInCache): Promise<RepoInCache> {
  const { peer, signal, earlier } = attempt
  const shared = earlier().flatMap(({ record: { order, name, path }, state }) => {
    const isAlike = name !== undefined && path === found.dir && Boolean(order.public) === Boolean(asked.public)
    return isAlike && state === 'held' ? (order.include ?? []) : []
  })
  const include = [...new Set([...found.include, ...shared])]
  if (include.length === found.include.length) return found
  // This checks them against the Hub's hashes again. If it fails, the earlier adds still serve what they have.
  const wider = await peer.repos.locate(asked.name, { ...accessOf(attempt, asked), signal, include }).catch(() => found)
  if ('root' in wider) return wider.close().then(() => found)
  return wider.dir === found.dir ? { ...wider, originBytes: found.originBytes + wider.originBytes } : found
}

/** What every look-up of the order's name is given. */
function accessOf(attempt: JobAttempt, asked: OrderOf<'hub'>): Partial<LocateOptions> {
  const { name, resolved } = asked
  const { add, job, policy, reserveInHubCache, onReused } = attempt
  const { by, team } = job.record
  // It is decided afresh each time, since a restart may have come with other flags.
  const isAnonymous = by === 'team' && team?.isOwn !== true && !mayUseCredentials(policy, name)
  const reserve = isS3Name(name) ? undefined : reserveInHubCache
  const joinPull = isInPlace(asked) ? attempt.joinPull : undefined
  return { onWarning: add?.onWarning, onResolved: add?.onResolved, resolved, isAnonymous, reserve, joinPull, onReused }
}

/** Whether the files are served where a download puts them, and not copied to a folder. */
function isInPlace(order: OrderOf<'hub'>): boolean {
  return order.dir === undefined && picksOf(order).every(isOfFiles)
}

/** The folder that the files are written to as they arrive, if that spares a copy. */
function saveToOf({ peer, job, add }: JobAttempt, asked: OrderOf<'hub'>): LocateOptions['saveTo'] {
  const { name, dir, also } = asked
  if (dir === undefined) return also && job.record.folder ? { dir: job.record.path, overwrite: true } : undefined
  // The copy that is made beside a download from the Hub reserves no room, so it is left to the save.
  const isCounted = !isS3Name(name) && isWithin(dir, peer.settings.home.path)
  return picksOf(asked).every(isOfFiles) && !isCounted ? { dir, overwrite: add?.overwrite } : undefined
}

async function resolveRepo(attempt: JobAttempt, asked: OrderOf<'hub'>): Promise<ResolvedRepo> {
  const { peer, modelsFolder, job, add, refresh, signal, onProgress } = attempt
  const { name, include, exclude, also, resolved, ...rest } = asked
  const folderFor = (root: string): string => rest.dir ?? join(modelsFolder, job.record.folder ?? root)
  /** `unpicked` are the files of the root that none of the picks takes. */
  const fetchOf = (root: string, named: { model: string }, unpicked: string[] = []): OrderOf<'fetch'> => {
    const [own, ...more] = picksOf(asked).map((pick) => ({ ...pick, exclude: [...(pick.exclude ?? []), ...unpicked] }))
    // Where the root decides the folder, the job that learns its root last is the one that takes the others over.
    if (rest.dir === undefined && job.record.folder === undefined) attempt.requeue()
    Object.assign(job.record, { root, path: folderFor(root) })
    const same = sameAs(attempt, root, folderFor(root)).map(({ record }) => record)
    return withPicksOf({ ...rest, kind: 'fetch', ...named, ...own, also: more }, same)
  }
  const isWhole = picksOf(asked).every(isOfFiles)
  const saveTo = saveToOf(attempt, asked)
  const options = { ...accessOf(attempt, asked), signal, onProgress, include, exclude, also, refresh, saveTo }
  const located = await peer.repos.locate(name, options)
  job.originBytes = located.originBytes
  if ('root' in located) {
    const { root, ticket } = located
    // With no team, a bare root would not lead to the files that have just been downloaded.
    const named = peer.settings.secretFile === undefined ? { model: ticket } : { model: root, isTeams: true }
    return closingOnFailure(located, async () => {
      const order = fetchOf(root, named, located.exclude)
      return { order, root, path: folderFor(root), entry: await located.entryFor(takenBy(order)), source: located }
    })
  }
  const found = isInPlace(asked) ? await widened(attempt, asked, located) : located
  const source = await peer.share(found.dir, { signal, onProgress, include: found.include }, add?.onWarning)
  const { root, ticket } = source
  const entry = isWhole ? await found.entryFor(root) : undefined
  if (!isInPlace(asked)) {
    job.record.snapshots = [...new Set([...(job.record.snapshots ?? []), found.dir])]
    return closingOnFailure(source, async () => {
      return { order: fetchOf(root, { model: ticket }), root, path: folderFor(root), entry, source }
    })
  }
  const order = { kind: 'share', path: found.dir, include: found.include, public: rest.public } as const
  return { order, root, path: found.dir, entry, source, place: [found.dir, root, ...found.refs].join(' ') }
}
