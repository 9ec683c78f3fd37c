// A file that a job has, or is fetching, is served from that job, and no pull is made of it.
import { TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import { type CatalogEntry, type OpenFile, type Pull, pathsOffered, type RepoFile } from '../../peer/backend/catalog.js'
import type { Job } from '../job.js'
import type { JobList } from '../job-list.js'
import { takes } from '../orders.js'

interface HeldFile {
  job: Job
  entry: CatalogEntry
}

/** Whether a job has what it was told to hold, or may yet get it. A snapshot that has left the cache does not come back. */
function canSupply({ record, state }: Job): boolean {
  if (state === 'stale' || state === 'failed') return false
  return state !== 'retrying' || record.order.kind !== 'share'
}

export function jobWith(jobs: JobList, entries: CatalogEntry[], path: string): HeldFile | undefined {
  for (const job of jobs.all.toReversed()) {
    const entry = entries.find(({ root }) => root === job.record.root)
    const isInRoot = entry?.files.some((file) => file.path === path && file.held)
    if (entry && isInRoot && canSupply(job) && takes(job.record, path)) return { job, entry }
  }
  return undefined
}

/** Whether an add has a copy of its own of all the pull's files, under all its branches. A folder that `-o` named is the user's to change. */
export function isRepeated({ record }: Pull, { peer, jobs }: { peer: Backend; jobs: JobList }): boolean {
  const isSame = ({ repo, commit, isPulled }: CatalogEntry): boolean =>
    !isPulled && commit === record.commit && repo.toLowerCase() === record.repo.toLowerCase()
  const isKept = (root: string): boolean =>
    jobs.all.some(({ record: { order, ...held }, state }) => {
      return held.root === root && state === 'held' && (order.kind === 'share' ? held.name : !order.dir)
    })
  const entries = peer.repos.listed.filter(isSame)
  // With the Hub down, the pull may be all that knows where a branch leads.
  const isKnown = ({ repo, ref }: Pull['record']['names'][number]): boolean =>
    ref === undefined || entries.some(({ refs }) => refs.includes(ref)) || !!peer.pins.meaningOf(repo, ref).pinned
  return entries.some((entry) => {
    const offered = pathsOffered(entry)
    return isKept(entry.root) && record.files.every(({ path }) => offered.has(path)) && record.names.every(isKnown)
  })
}

/** The job takes on the entry too, so that the name lasts when the member that made it has gone. */
export async function openHeld(
  { peer, jobs }: { peer: Backend; jobs: JobList },
  { job, entry }: HeldFile,
  { path, size }: RepoFile,
): Promise<OpenFile> {
  const signed = entry.isPulled ? undefined : await peer.repos.textOf(entry)
  const isNews = signed && takes(job.record) && job.adopt(signed)
  const news = isNews ? [jobs.storeOrRetry(), job.state === 'held' && job.list()] : []
  const source = job.record.wasHeld ? 'here' : 'team'
  const [{ model }] = await Promise.all([job.read(), ...news])
  if (model.root !== entry.root || model.files.get(path)?.size !== size)
    throw new TensorSwapError('BAD_MANIFEST', `${entry.root} does not have ${path} as the catalog lists it`)
  return { source, model, path, checked: Promise.resolve(), doubted: new AbortController().signal, release: () => {} }
}
