// Keeps what a daemon holds in the team's catalog, also where it was added by a ticket, by a path or in part.
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../errors.js'
import { exactly } from '../origin/hub/pick.js'
import type { LocalPeer } from '../peer/peer.js'
import { SignedEntry } from '../session/wire.js'
import { pathFilter } from '../store/glob.js'
import { type CatalogEntry, pathsInRoot } from '../team/catalog-entry.js'
import { rootTag } from '../team/catalog-news.js'
import type { Job } from './job.js'
import type { JobRecord } from './lists.js'
import type { Order } from './messages.js'

/** An add waits this long for a member's entries. Those that come later are still taken. */
const ADD_WAITS_MS = 1000
/** Fewer than a job keeps, so that they never push out the entry that it was added with. */
const MAX_ADOPTED = 12

/** Tests whether the order takes a file of its root as it is. A pick of tensors writes files of its own. */
function takenBy(order: Order): (path: string) => boolean {
  if (order.kind === 'share') return () => true
  return order.tensors === undefined && order.layers === undefined ? pathFilter(order) : () => false
}

/** Whether the job has, or is getting, that file of its root. With no path, whether it takes all of the root. */
export function takes({ order, entries }: JobRecord, path?: string): boolean {
  if (order.kind === 'share') return true
  if (order.kind === 'hub') {
    // The pick is not in such an order, but it is in the entry that has been made for it.
    if (entries === undefined) return false
    const { body } = SignedEntry.decode(Buffer.from(entries[0], 'base64'))
    const { lacks = [] }: CatalogEntry = JSON.parse(Buffer.from(body).toString())
    return path === undefined ? lacks.length === 0 : !lacks.includes(path)
  }
  if (path !== undefined) return takenBy(order)(path)
  return order.tensors === undefined && order.layers === undefined && !order.include?.length && !order.exclude?.length
}

/** The order that fetches what an entry offers. It will replace the jobs of its folder, so it takes their files too. */
export function orderFor({ root, lacks = [] }: CatalogEntry, replaced: JobRecord[]): Order {
  const exclude = exactly(lacks.filter((path) => !replaced.some((record) => takes(record, path))))
  return { kind: 'fetch', model: root, isTeams: true, ...(exclude.length > 0 && { exclude }) }
}

/** The entry as it is true of a holder that has carried out `order`. Undefined if that holder has no file of it. */
export async function entryAsHeld(
  { catalog }: LocalPeer,
  entry: CatalogEntry,
  order: Order,
): Promise<SignedEntry | undefined> {
  const [paths, isTaken] = [pathsInRoot(entry), takenBy(order)]
  const lacks = paths.filter((path) => !isTaken(path))
  if (lacks.length === paths.length) return undefined
  const held = { ...entry, lacks: lacks.length > 0 ? lacks : undefined }
  return catalog.signedOf(held) ?? catalog.sign(held)
}

/** Every add of a repo makes an entry, and of those that say the same, the first of `newestFirst` will do. */
function newestOfEachName(newestFirst: CatalogEntry[]): CatalogEntry[] {
  const names = newestFirst.map(({ repo, commit, refs }) => [repo, commit, ...refs].join(' '))
  return newestFirst.filter((_, index) => names.indexOf(names[index]) === index)
}

/** Gives a daemon's jobs the entries that the team has for their roots, whichever of the two comes first. */
export class EntryFinder {
  readonly #peer: LocalPeer
  readonly #jobs: ReadonlySet<Job>
  readonly #store: () => Promise<void>
  readonly #asking = new Set<Job>()
  #restored = new WeakSet<Job>()

  /** `store` writes the list of jobs. */
  constructor(peer: LocalPeer, jobs: ReadonlySet<Job>, store: () => Promise<void>) {
    this.#peer = peer
    this.#jobs = jobs
    this.#store = store
  }

  /** Call it once the stored jobs have been made. */
  start(): void {
    this.#restored = new WeakSet(this.#jobs)
    this.#peer.catalog.events.on('news', (tags) => {
      const announced = new Set(tags)
      for (const job of this.#jobs) {
        const { root, entries } = job.record
        if (root === undefined || entries !== undefined || this.#asking.has(job)) continue
        if (job.status.state === 'held' && announced.has(rootTag(root))) void this.#find(job)
      }
    })
  }

  /** Call it when a job is held, before the jobs that it replaces are dropped: it takes over their entries. */
  async held(job: Job): Promise<void> {
    const { order, entries } = job.record
    const isRestored = this.#restored.has(job)
    if (isRestored && entries !== undefined) return
    const ticket = order.kind === 'fetch' && !isRestored ? order.model : undefined
    await Promise.race([this.#find(job, ticket), sleep(ADD_WAITS_MS, undefined, { ref: false })])
  }

  async #find(job: Job, ticket?: string): Promise<void> {
    const { root, order, path } = job.record
    if (root === undefined) return
    this.#asking.add(job)
    try {
      const entries = newestOfEachName(await this.#peer.catalog.entriesOf(root, ticket)).slice(0, MAX_ADOPTED)
      const signed = await Promise.all(entries.map((entry) => entryAsHeld(this.#peer, entry, order)))
      if (!this.#jobs.has(job) || job.status.state !== 'held' || job.record.root !== root) return
      const adopted = signed.toReversed().filter((each) => each !== undefined && job.adopt(each))
      if (adopted.length > 0) await Promise.all([job.list(), this.#store()])
    } catch (error) {
      this.#peer.settings.onWarning(`cannot keep the Hub name of ${path}: ${messageOf(error)}`)
    } finally {
      this.#asking.delete(job)
    }
  }
}
