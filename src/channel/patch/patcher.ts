import { rm } from 'node:fs/promises'
import { join } from 'node:path'
import type { CallOptions } from '../../model/api.js'
import { STATE_FOLDER } from '../../store/fetched/folder-state.js'
import { PATCHING, SPARE } from '../folder.js'
import type { FollowerFolder } from '../follower-folder.js'
import type { ChannelMesh } from '../mesh.js'
import type { VersionRecord } from '../record.js'
import { ChangeList, type ListedChanges } from './change-list.js'
import type { Patch } from './patch.js'
import { PatchedParts, type PatchingPeer } from './patched-parts.js'
import { RetiredFiles } from './retired-files.js'

export interface PatcherOptions extends Pick<CallOptions, 'onProgress'> {
  /** Keep the last patch, for `changesOf`. */
  listsChanges?: boolean
}

/** What a patch has done for a version's fetch. */
export interface HeadStart {
  wireBytes: number
  /** Whether so little is left that the followers need not take turns to fetch it. */
  isRestSmall: boolean
}

/**
 * Applies each patch against a follower's newest version while the publisher is still making it. Whatever goes wrong
 * here only leaves more to the fetch that follows, and that fetch reports any trouble that lasts.
 */
export class Patcher {
  /** Whether a patch is being applied, or its files put away. No fetch may start meanwhile. */
  isBusy = false
  readonly #peer: PatchingPeer
  readonly #folder: FollowerFolder
  readonly #retired: RetiredFiles
  readonly #options: PatcherOptions
  readonly #onIdle: () => void
  readonly #closing = new AbortController()
  readonly #tried = new WeakSet<Patch>()
  #parts: PatchedParts | undefined
  #changeList: ChangeList | undefined
  #work: Promise<void> | undefined
  /** Whether the last version came as a patch, so that the next one is likely to. */
  #isInUse = false
  #fetches = 0

  constructor(peer: PatchingPeer, folder: FollowerFolder, options: PatcherOptions, onIdle: () => void) {
    this.#options = options
    this.#peer = peer
    this.#folder = folder
    this.#retired = new RetiredFiles(join(folder.dir, STATE_FOLDER, SPARE))
    this.#onIdle = onIdle
    folder.retire = async (...file) => (this.#isInUse ? this.#retired.keep(...file) : undefined)
    this.#begin(() => this.#clear())
  }

  /** The version that the files which are ready belong to, if the patch has said so. */
  get result(): VersionRecord | undefined {
    return this.#parts?.patch.result
  }

  /** Starts on a patch, or puts away the files of one that has come to nothing. Call it only between fetches. */
  review({ patches, latest }: ChannelMesh): void {
    if (this.isBusy) return
    const { versions, unfinished = 0 } = this.#folder
    const base = versions.at(-1)
    if (base === undefined || latest === undefined) return
    const fits = (patch: Patch): boolean =>
      patch.heading.base.number === base.number &&
      patch.heading.base.root.equals(base.root) &&
      (patch.result === undefined ? !patch.isOver : patch.result.number >= latest.number)
    // A fetch that was cut short has parts of its own.
    const next =
      unfinished > base.number ? undefined : patches.newest.find((each) => fits(each) && !this.#tried.has(each))
    const last = this.#parts?.patch
    const isLost = last !== undefined && (last.isAbandoned || (!last.result && latest.number <= base.number))
    if (isLost || (last && next)) this.#begin(() => this.#putAway())
    else if (next !== undefined) this.#start(next, this.#folder.pathOf(base.number))
  }

  /** Gives what has been patched to the fetch of this version. Call it before every fetch. */
  async handOver({ number }: VersionRecord): Promise<HeadStart | undefined> {
    await this.#work
    const parts = this.#parts
    let headStart: HeadStart | undefined
    if (parts !== undefined && !parts.isEmpty && (parts.patch.result?.number ?? number) === number) {
      const { wireBytes, pieces } = parts.patch
      const moved = { wireBytes, isRestSmall: pieces.at(-1)?.body.end?.isRestSmall ?? false }
      headStart = await parts.moveTo(this.#folder.pathOf(number)).then(
        () => moved,
        () => undefined,
      )
    }
    this.#isInUse = headStart !== undefined
    this.#fetches++
    await this.#keepChangesOf(this.#isInUse && this.#options.listsChanges ? parts : undefined)
    await this.#clear().catch(() => {})
    return headStart
  }

  /** Gets ready for the next patch, unless versions have been coming in other ways. Call it after pruning. */
  async expect(files: ReadonlyMap<string, { size: number }>): Promise<void> {
    if (this.#isInUse || this.#fetches === 1)
      await this.#retired.expect([...files].map(([name, { size }]) => ({ name, size })))
  }

  /** Undefined unless this is the version that was fetched last, and it came as a patch. */
  async changesOf(number: number): Promise<ListedChanges | undefined> {
    const list = this.#changeList
    return list?.patch.result?.number === number ? list.list(this.#folder.pathOf(number)) : undefined
  }

  async close(): Promise<void> {
    this.#closing.abort()
    this.#isInUse = false
    await this.#work
    await this.#keepChangesOf(undefined)
    await this.#clear().catch(() => {})
  }

  get #partsFolder(): string {
    return join(this.#folder.dir, STATE_FOLDER, PATCHING)
  }

  #start(patch: Patch, basePath: string): void {
    this.#tried.add(patch)
    const parts = new PatchedParts(this.#peer, patch, this.#partsFolder, this.#retired)
    this.#parts = parts
    this.#begin(() => parts.fill(basePath, this.#closing.signal, this.#options.onProgress).catch(() => this.#clear()))
  }

  #begin(work: () => Promise<void>): void {
    this.isBusy = true
    this.#work = Promise.allSettled([work()]).then(() => {
      this.isBusy = false
      this.#onIdle()
    })
  }

  async #keepChangesOf(parts: PatchedParts | undefined): Promise<void> {
    const [old, folder] = [this.#changeList, join(this.#folder.dir, STATE_FOLDER)]
    this.#changeList = parts?.base && new ChangeList(this.#peer.pool, parts.patch, parts.base, parts.digests, folder)
    // The next holder of the folder removes temporary files.
    await old?.close().catch(() => {})
  }

  async #putAway(): Promise<void> {
    const parts = this.#parts
    this.#parts = undefined
    await parts?.close()
  }

  async #clear(): Promise<void> {
    await this.#putAway()
    await rm(this.#partsFolder, { recursive: true, force: true })
    await this.#retired.blanks.clear()
    await this.#retired.clear()
  }
}
