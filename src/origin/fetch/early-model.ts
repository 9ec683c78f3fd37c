import type { Manifest } from '../../dag/manifest.js'
import { TensorSwapError } from '../../errors.js'
import type { FileMetadata, SaveOptions, SaveResult } from '../../model/api.js'
import { isPicking } from '../../model/listing.js'
import { OpenModel } from '../../model/model.js'
import { priorityOf } from '../../model/options.js'
import { progressCounter } from '../../model/progress.js'
import { INSPECT } from '../../printable.js'
import { digestOf } from '../../store/blocks/hasher.js'
import { type Holding, lacks } from '../../store/blocks/holding.js'
import { changedMeanwhile, onDisk } from '../../store/disk-error.js'
import type { PlannedFile } from '../../store/fetched/planned-file.js'
import { HashPass } from '../../store/partial/hash-pass.js'
import { PartsFolder } from '../../store/partial/parts-folder.js'
import { readModel } from '../../store/source/source.js'
import { arrivedSince } from '../../swarm/arrived.js'
import { emptyByteCounts } from '../../swarm/report.js'
import { hashOf } from '../../team/catalog-entry.js'
import { type Downloaded, type FetchingPeer, fillHolding } from './download.js'
import { EarlyFetch, type EarlyFetchOptions } from './early-fetch.js'
import { FolderCopy } from './folder-copy.js'
import { mismatchOf } from './incoming-file.js'
import { type SavingPeer, saveParts } from './save-parts.js'
import type { Stored } from './version.js'

export interface EarlyOptions extends Omit<EarlyFetchOptions, 'onStored' | 'onSpoiled'> {
  peer: FetchingPeer & SavingPeer
  /** Opens the ordinary model of the stored files, with the options that this one was opened with. */
  openStored(stored: Stored | Downloaded): Promise<OpenModel>
}

/** Adds a property that JSON, logs and spreads leave out. */
function withHidden<Base extends object, Key extends string>(base: Base, key: Key, get: () => string) {
  return Object.defineProperty(base, key, { get }) as Base & Record<Key, string>
}

/** A model that is read from its origin as its calls ask, before its files have been checked or have a root. */
export class EarlyModel extends OpenModel {
  readonly #options: EarlyOptions
  readonly #fetch: EarlyFetch
  /** The same files as an ordinary model, once they are all here. */
  #whole: OpenModel | undefined
  #files: Map<string, FileMetadata> | undefined
  /** The swarm's counts at the last save. */
  #counted = emptyByteCounts()
  #closing: Promise<void> | undefined

  constructor(options: EarlyOptions, ...model: ConstructorParameters<typeof OpenModel>) {
    super(...model)
    this.#options = options
    this.#counted = {
      ...structuredClone(this.swarm.tally),
      origin: this.swarm.tally.origin - options.membership.headBytes,
    }
    this.#fetch = new EarlyFetch({
      ...options,
      onStored: async (stored) => this.#becomeWhole(await options.openStored(stored)),
      onSpoiled: (error) => this.abortCalls(error),
    })
  }

  override [INSPECT](): object {
    return { root: this.knownRoot }
  }

  override get root(): string {
    if (this.#whole !== undefined) return this.#whole.root
    const problem = `${this.#options.version.tree.repo} was opened early, and has no root or CIDs until all of it is held`
    throw new TensorSwapError('NO_ROOT', `${problem}; open it without early, or save it`)
  }

  override get knownRoot(): string | undefined {
    return this.#whole?.root
  }

  override get files(): ReadonlyMap<string, FileMetadata> {
    this.#files ??= new Map(
      [...super.files].map(([path, { size }]) => {
        const cid = (): string => (this.root && this.#whole?.manifest.file(path)?.cid.toString()) as string
        return [path, this.#whole ? { path, size, cid: cid() } : withHidden({ path, size }, 'cid', cid)]
      }),
    )
    return this.#files
  }

  /** Whole files wait for their hashes, as they do without `early`. A pick of tensors reads only those. */
  override async save(
    dir: string,
    options: SaveOptions = {},
    onWarning = this.#options.onWarning,
  ): Promise<SaveResult> {
    const files = await this.planSave(dir, options)
    return this.run(options.signal, async (signal) => {
      if (this.#whole === undefined && isPicking(options))
        return this.#savePick(dir, files, { ...options, signal }, onWarning)
      if (this.#whole === undefined) {
        const { onProgress, overwrite } = options
        const downloaded = await this.#fetch.download({ signal, onProgress, saveTo: { dir, overwrite } })
        await this.#becomeWhole(await this.#options.openStored(downloaded))
      }
      const whole = this.#whole as OpenModel
      return whole.save(dir, { ...options, signal }, onWarning)
    })
  }

  /** Unlike a read, it fails if the files cannot be stored, because they could not be checked then. */
  override fetchAhead(given: AbortSignal): Promise<void> {
    return this.run(given, (signal) => this.#fetch.keepAll(signal))
  }

  override close(): Promise<void> {
    this.#closing ??= (async () => {
      await this.endCalls()
      await this.#fetch.close()
      await Promise.all([super.close(), this.#whole?.close()])
      if (this.#fetch.spoiled !== undefined) throw this.#fetch.spoiled
    })()
    return this.#closing
  }

  async #becomeWhole(model: OpenModel): Promise<void> {
    if (this.#whole !== undefined) return model.close()
    this.#whole = model
    this.#files = undefined
  }

  /** With no root for the model, the folder records the files of the pick as a model of their own. */
  async #savePick(
    dir: string,
    files: PlannedFile[],
    options: SaveOptions & { signal: AbortSignal },
    onWarning: (message: string) => void,
  ): Promise<SaveResult> {
    const { peer, membership } = this.#options
    const { signal, overwrite } = options
    const startedAt = performance.now()
    const onWait = (who: string): void => onWarning(`waiting for ${who}, which is fetching into ${dir}`)
    const waiting = { signal, timeoutMs: peer.settings.timeoutMs, onWait }
    const folder = (await onDisk(`write to ${dir}`, () => PartsFolder.open(dir, waiting))) as PartsFolder
    const copy = new FolderCopy(folder, files, membership.content)
    let manifest: Manifest
    let fetchedBytes: number
    try {
      fetchedBytes = await this.#fetchPick(await copy.open(), files, options)
      await copy.finish()
      await this.#checkWholeFiles(folder, files)
      const parts = files.map(({ path }) => ({ name: path, path: folder.partOf(path) }))
      manifest = (await readModel(dir, parts, { hasher: peer.pool, isVerbatim: true, signal, onWarning })).manifest
      for (const file of files) {
        const found = [...(manifest.file(file.path)?.blocks ?? [])].map((block) => digestOf(manifest.digests, block))
        if (!Buffer.concat(found).equals(copy.expectedOf(file).digests)) throw changedMeanwhile(file.path)
      }
    } finally {
      await copy.close()
    }
    const arrived = { ...arrivedSince(this.#counted, this.swarm.tally), fetchedBytes }
    this.#counted = structuredClone(this.swarm.tally)
    const { root, ...result } = (await saveParts(peer, manifest, { dir, overwrite }, { signal, arrived, onWarning }))
      .result
    const timed = { ...result, seconds: (performance.now() - startedAt) / 1000 }
    return this.#whole ? { root: this.root, ...timed } : withHidden(timed, 'root', () => this.root)
  }

  /** Returns how many bytes of the files were not on this machine. */
  async #fetchPick(
    holding: Holding,
    files: PlannedFile[],
    options: SaveOptions & { signal: AbortSignal },
  ): Promise<number> {
    const { membership } = this.#options
    const { signal, onProgress } = options
    const { lengths } = membership.content.model
    const blocks = files.flatMap((file) => [...file.blocks])
    const totalBytes = files.reduce((sum, { size }) => sum + size, 0)
    const payload = { fetchedBytes: files.reduce((sum, { prefix }) => sum + (prefix?.length ?? 0), 0), peerBytes: 0 }
    const count = progressCounter(totalBytes, (progress) => {
      const { originBytes } = arrivedSince(this.#counted, this.swarm.tally)
      onProgress?.({ ...progress, originBytes, peerBytes: payload.peerBytes })
    })
    count(payload.fetchedBytes)
    const lacking = (): number[] => blocks.filter((block) => lacks(holding, block))
    const took = (block: number): void => count(lengths[block])
    await fillHolding(
      membership,
      { holding, priority: priorityOf(options.priority), lacking },
      { took, payload, signal },
    )
    return payload.fetchedBytes
  }

  /** A file that is saved whole beside a pick takes its own name, so it must have the origin's hash. */
  async #checkWholeFiles(folder: PartsFolder, files: PlannedFile[]): Promise<void> {
    const { peer, version } = this.#options
    const whole = new Set(files.flatMap(({ path, prefix }) => (prefix === undefined ? [path] : [])))
    for (const file of version.picked.filter(({ path }) => whole.has(path))) {
      const hash = hashOf(file)
      const pass =
        hash && new HashPass({ path: folder.partOf(file.path), size: file.size, hash }, () => peer.pool.hashingThread())
      if ((await pass?.finish()) === false) throw mismatchOf(version, file)
    }
  }
}
