// Shares the whole files of a pull under a root, and lists that in the catalog. The root changes as files are added.
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf, throwIfAborted } from '../../errors.js'
import type { OpenModel } from '../../model/model.js'
import { onDisk } from '../../store/disk-error.js'
import { pMapDrained } from '../../store/file-batches.js'
import { changedWhileRead } from '../../store/source/file-heads.js'
import { readModel } from '../../store/source/source.js'
import { offerFiles } from '../../swarm/offer.js'
import { type CatalogEntry, type RepoCard, type RepoFile, repoKey } from '../../team/catalog-entry.js'
import type { PullFolder, WholeFile } from './pull-folder.js'
import type { RepoName } from './repo-finder.js'
import { type PullingPeer, Users } from './transfer.js'

/** An earlier root is served for this long after its last session. A member may have looked it up and not dialled yet. */
const EARLIER_ROOT_MS = 30_000
/** Making a root takes time for every file, so a pull of very many rests a millisecond for each, up to this. */
const MAX_REST_MS = 2000

/** The files that a pull had whole at one time, as a model. */
export interface Edition {
  model: OpenModel
  files: Map<string, WholeFile>
  users: Users
  /** When it was last in use, on the clock of `performance.now()`. */
  usedAt: number
  close(): Promise<void>
}

/** What is to be shared. */
export interface Shared {
  repo: string
  commit: string
  listing: RepoFile[]
  card: RepoCard | undefined
  names: RepoName[]
  whole: RepoFile[]
}

/** An entry has one time for all its refs, so each name has an entry of its own. */
function entriesOf(
  { repo: real, commit, listing, card, names }: Shared,
  { model, files: held }: Edition,
): CatalogEntry[] {
  const files = listing.map((file) => ({ ...file, held: held.has(file.path) }))
  const hasRef = (repo: string): boolean => names.some((name) => name.ref && repoKey(name.repo) === repoKey(repo))
  return names
    .filter(({ repo, ref }) => ref !== undefined || !hasRef(repo))
    .map(({ repo, ref, resolvedAt, order }) => ({
      repo,
      commit,
      refs: ref === undefined ? [] : [ref],
      resolvedAt,
      order,
      root: model.root,
      files,
      card: repoKey(repo) === repoKey(real) ? card : { ...card, id: real },
      isPulled: true,
    }))
}

export class PullShare {
  current: Edition | undefined
  readonly #peer: PullingPeer
  readonly #folder: PullFolder
  readonly #signal: AbortSignal
  readonly #shared: () => Shared
  readonly #earlier = new Set<Edition>()
  #listed: { key: string; withdraw(): void } | undefined
  #last: Promise<unknown> = Promise.resolve()
  #next: Promise<void> | undefined

  constructor(peer: PullingPeer, folder: PullFolder, signal: AbortSignal, shared: () => Shared) {
    this.#peer = peer
    this.#folder = folder
    this.#signal = signal
    this.#shared = shared
  }

  get editions(): Edition[] {
    return [...this.#earlier, ...(this.current ? [this.current] : [])]
  }

  /** Brings the root and the entries up to date with the disk. Calls that overlap share a turn. */
  update(): Promise<void> {
    if (this.#next !== undefined) return this.#next
    const next = this.#last.then(() => {
      this.#next = undefined
      return this.#update()
    })
    const rest = (): Promise<void> => sleep(Math.min(MAX_REST_MS, this.current?.files.size ?? 0))
    this.#next = next
    this.#last = next.then(rest, rest)
    return next
  }

  /** Call it about once a second. */
  tick(now: number): void {
    for (const edition of this.#earlier) {
      const { model, users } = edition
      // The same root is served on by the current edition, and this one may keep a replaced file open.
      const isRenewed = model.root === this.current?.model.root
      if (users.count > 0 || (model.swarm.sessionCount > 0 && !isRenewed)) edition.usedAt = now
      else if (isRenewed || now - edition.usedAt > EARLIER_ROOT_MS) {
        this.#earlier.delete(edition)
        edition.close().catch((error) => this.#peer.settings.onWarning(messageOf(error)))
      }
    }
  }

  /** Call it once the signal has aborted. */
  async close(): Promise<void> {
    this.#listed?.withdraw()
    await this.#last
    await Promise.allSettled(this.editions.map((edition) => edition.close()))
  }

  async #update(): Promise<void> {
    throwIfAborted(this.#signal)
    const shared = this.#shared()
    const earlier = this.current
    const found = await pMapDrained(shared.whole, (file) => this.#folder.find(file, earlier?.files.get(file.path)))
    const files = new Map(shared.whole.flatMap(({ path }, at) => (found[at] ? [[path, found[at]] as const] : [])))
    const isSame =
      files.size === earlier?.files.size && [...files].every(([path, at]) => earlier.files.get(path) === at)
    if (!isSame) {
      this.current = files.size === 0 ? undefined : await this.#share(shared.repo, files)
      if (earlier !== undefined) this.#earlier.add(Object.assign(earlier, { usedAt: performance.now() }))
    }
    await this.#list(shared)
  }

  async #share(repo: string, files: Map<string, WholeFile>): Promise<Edition> {
    const { pool, settings, swarms, models } = this.#peer
    const signal = this.#signal
    const listed = [...files].map(([name, { path }]) => ({ name, path }))
    const options = { hasher: pool, home: settings.home, isVerbatim: true, signal, onWarning: settings.onWarning }
    const { manifest, layouts } = await onDisk(`read ${this.#folder.blobs}`, () => readModel(repo, listed, options))
    const changed = layouts.find(({ file }) => file.stamp !== files.get(file.name)?.stamp)
    if (changed !== undefined) throw changedWhileRead(changed.file.name)
    const { root } = manifest
    const secret = swarms.localSecret(root)
    const offer = await offerFiles(swarms, manifest, layouts, [secret])
    const model = await models
      .open({ root, secret, peers: [] }, { signal }, manifest)
      .catch((error) => offer.close().then(() => Promise.reject(error)))
    return { model, files, users: new Users(), usedAt: 0, close: () => model.close().finally(offer.close) }
  }

  /** The new entries are listed before the old ones are withdrawn, so no look-up finds neither. */
  async #list(shared: Shared): Promise<void> {
    const { catalog } = this.#peer
    const { current } = this
    const key = JSON.stringify([current?.model.root, shared.names, shared.card, shared.listing.length])
    if (key === this.#listed?.key) return
    const entries = current && shared.listing.length > 0 ? entriesOf(shared, current) : []
    const undo = await Promise.all(entries.map(async (entry) => catalog.list(await catalog.sign(entry))))
    const withdraw = (): void => {
      for (const unlist of undo.splice(0)) unlist?.()
    }
    this.#listed?.withdraw()
    this.#listed = { key, withdraw }
    if (this.#signal.aborted) withdraw()
  }
}
