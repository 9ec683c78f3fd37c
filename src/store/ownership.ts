// The one place that decides whether a file in a destination is ours to replace or remove.
import type { BigIntStats } from 'node:fs'
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { TensorSwapError } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { type FolderState, STATE_FOLDER } from './folder-state.js'
import type { HashOptions } from './hasher.js'
import type { FileLayout } from './holding.js'
import type { StampedPath } from './journal.js'
import { spelledPaths, statsAt } from './paths.js'
import { type Inspection, inspect, leadsToWhole, type PlannedFile } from './planned-file.js'
import { blockMap, carriedInto, hasSameBytes, type ModelFile, succeeds } from './previous.js'
import { findRivals } from './rivals.js'
import { msUntilSettled, stampOf } from './stamp.js'

/** What becomes of everything in a folder when a model is saved there. */
export interface Verdict {
  /** The model's files that are right already, whoever put them there, and the stamp of each. */
  whole: Map<PlannedFile, string>
  /** Files that a part may replace. Whatever else stands at a part's name is moved aside. */
  replace: StampedPath[]
  remove: StampedPath[]
  /** Files that must make way and are not ours to remove, at names that no part takes. */
  moveAside: string[]
  /** Files that were not asked for this time, but are still part of the model. */
  carried: PlannedFile[]
  /** What stays of the folder's other models. */
  others: FolderState[]
  /** Where blocks of the model may be copied from. Each is hashed as it is, so a wrong guess costs one read. */
  reusable: FileLayout[]
  /** What the user should know of files that stay. */
  notes: string[]
}

/**
 * A file is ours if the folder's record lists it and it still has the recorded bytes. One that is listed and has other
 * bytes was edited, and is never deleted. Any other is the user's, and gives way only to `overwrite`.
 */
export class Ownership {
  readonly #dir: string
  readonly #models: FolderState[]
  readonly #options: HashOptions
  readonly #recorded = new Map<string, ModelFile>()
  /** So that a second decision hashes only what has changed since the first. */
  readonly #inspections = new Map<PlannedFile, Inspection>()
  /** The user's files that `overwrite` was given for, as they were then. Undefined until the first decision is made. */
  #givenUp: Map<string, string> | undefined

  /** `models` are those of the folder's record. */
  constructor(dir: string, models: FolderState[], options: HashOptions) {
    this.#dir = dir
    this.#models = models
    this.#options = options
    for (const { manifest, files } of models)
      for (const file of files) this.#recorded.set(file.path, { manifest, file })
  }

  /** Whether we wrote the file, and it still has those bytes. */
  async isOurs(path: string): Promise<boolean> {
    const recorded = this.#recorded.get(path)
    const stats = recorded && (await statsAt(this.#dir, path))
    return recorded !== undefined && stats !== undefined && this.#isWhole(recorded, stats)
  }

  /** It writes nothing. Call it before the fetch, and again before the switch, since the user may be at work too. */
  async decide(next: FolderState, overwrite: boolean): Promise<Verdict> {
    const verdict: Verdict = {
      whole: new Map(),
      replace: [],
      remove: [],
      moveAside: [],
      carried: [],
      others: [],
      reusable: [],
      notes: [],
    }
    // Most fetches go into a new folder, where one look spares one for each file.
    if ((await readdir(this.#dir)).every((name) => name === STATE_FOLDER) && this.#models.length === 0) {
      this.#givenUp ??= new Map()
      return verdict
    }
    const planned = await concurrently(next.files, FILES_AT_ONCE, (file) =>
      this.#judgePlanned({ manifest: next.manifest, file }, overwrite, verdict),
    )
    const inTheWay = planned.filter((found) => found !== undefined)
    const rivals = await this.#judgeOthers(next, verdict)
    if (!overwrite && inTheWay.length + rivals.length > 0) throw wouldOverwrite(this.#dir, inTheWay, rivals)

    this.#givenUp ??= new Map([...inTheWay, ...rivals].map(({ path, stamp }) => [path, stamp]))
    const isGivenUp = ({ path, stamp }: StampedPath): boolean =>
      this.#givenUp?.get(path) === stamp && !this.#recorded.has(path)
    for (const found of inTheWay) if (isGivenUp(found)) verdict.replace.push(found)
    for (const rival of rivals) {
      if (isGivenUp(rival) || (await this.isOurs(rival.path))) verdict.remove.push(rival)
      else verdict.moveAside.push(rival.path)
    }
    return verdict
  }

  /** Returns what stands at one of the model's names, if that is the user's. */
  async #judgePlanned(wanted: ModelFile, overwrite: boolean, verdict: Verdict): Promise<StampedPath | undefined> {
    const { file } = wanted
    const stats = await statsAt(this.#dir, file.path)
    if (stats === undefined || stats.isDirectory()) return undefined
    const standing = { path: file.path, stamp: stampOf(stats) }
    const recorded = this.#recorded.get(file.path)
    const isSame = recorded && hasSameBytes(recorded, wanted)
    const isOurs = recorded !== undefined && isSame !== true && (await this.#isWhole(recorded, stats))
    // Hashing is the cost of this step, so a file is not hashed against the new model where the answer is known.
    const isKnownToDiffer = recorded ? isOurs && isSame === false : !overwrite && Number(stats.size) !== file.size
    const found = isKnownToDiffer ? undefined : await this.#inspect(wanted, stats)
    if (found?.isWhole) return void verdict.whole.set(file, found.stamp)

    const path = join(this.#dir, file.path)
    const isLinkToSame = stats.isSymbolicLink() && (await this.#leadsToWhole(wanted))
    if (found !== undefined || isLinkToSame) {
      const blocks = Array.from(file.blocks, (block, leaf) => (isLinkToSame || found?.good[leaf] ? block : -1))
      verdict.reusable.push({ file: { name: file.path, path }, blocks, offsets: file.offsets })
    }
    if (isOurs || isLinkToSame) verdict.replace.push(standing)
    else if (recorded === undefined) return standing
    return undefined
  }

  /** Judges the files that were not asked for, and returns the rivals that cannot simply be removed. */
  async #judgeOthers(next: FolderState, verdict: Verdict): Promise<StampedPath[]> {
    const planned = new Map(next.files.map((file) => [file.path, file]))
    const carry = carriedInto(next)
    const left: { model: FolderState; isSucceeded: boolean; files: PlannedFile[] }[] = []
    for (const model of this.#models) {
      const isSucceeded = succeeds(next, model)
      const toNext = blockMap(model.manifest, next.manifest)
      const files: PlannedFile[] = []
      for (const file of model.files) {
        const asked = planned.get(file.path)
        if (asked !== undefined && verdict.whole.has(asked)) continue
        const held = { name: file.path, path: join(this.#dir, file.path) }
        verdict.reusable.push({ file: held, blocks: Array.from(file.blocks, toNext), offsets: file.offsets })
        if (asked !== undefined) continue
        const carried = isSucceeded ? carry({ manifest: model.manifest, file }) : undefined
        if (carried === undefined) files.push(file)
        else verdict.carried.push(carried)
      }
      left.push({ model, isSucceeded, files })
    }

    const rivals = new Set(
      await findRivals(this.#dir, { ...next, files: [...next.files, ...verdict.carried] }, (file) =>
        this.#leadsToWhole({ manifest: next.manifest, file }),
      ),
    )
    for (const { model, isSucceeded, files } of left) {
      const stays = await concurrently(files, FILES_AT_ONCE, async ({ path }) => {
        const stats = await statsAt(this.#dir, path)
        if (stats === undefined) return false
        const isListed = next.manifest.file(path) !== undefined
        if (isSucceeded && (!isListed || rivals.has(path)) && (await this.isOurs(path))) {
          verdict.remove.push({ path, stamp: stampOf(stats) })
          rivals.delete(path)
          return false
        }
        if (rivals.has(path)) return false
        if (!isSucceeded) return true
        if (isListed) verdict.notes.push(`${path} is from the earlier version, and stays so because it was not picked`)
        else verdict.notes.push(`${path} is not in this version, but is kept: it was modified`)
        return isListed
      })
      if (stays.includes(true)) verdict.others.push({ ...model, files: files.filter((_, index) => stays[index]) })
    }

    const stamped = await concurrently([...rivals], FILES_AT_ONCE, async (path) => {
      const stats = await statsAt(this.#dir, path)
      return stats === undefined ? [] : [{ path, stamp: stampOf(stats) }]
    })
    return stamped.flat()
  }

  async #isWhole(expected: ModelFile, stats: BigIntStats): Promise<boolean> {
    if (Number(stats.size) !== expected.file.size) return false
    // The stamp vouches for these bytes until the file is deleted, so the next write must be sure to change it.
    const waitMs = msUntilSettled(stats)
    if (waitMs > 0) await sleep(waitMs)
    return (await this.#inspect(expected, stats))?.isWhole === true
  }

  async #inspect({ manifest, file }: ModelFile, stats: BigIntStats): Promise<Inspection | undefined> {
    const known = this.#inspections.get(file)
    if (known?.stamp === stampOf(stats)) return known
    const found = await inspect(manifest, file, join(this.#dir, file.path), this.#options)
    if (found !== undefined) this.#inspections.set(file, found)
    return found
  }

  #leadsToWhole({ manifest, file }: ModelFile): Promise<boolean> {
    return leadsToWhole(manifest, file, join(this.#dir, file.path), this.#options)
  }
}

function wouldOverwrite(dir: string, inTheWay: StampedPath[], rivals: StampedPath[]): TensorSwapError {
  const named = (found: StampedPath[]): string => spelledPaths(found.map(({ path }) => path))
  const problems = [
    ...(inTheWay.length > 0 ? [`the model would replace ${named(inTheWay)}, which TensorSwap did not write`] : []),
    ...(rivals.length > 0 ? [`a loader would take ${named(rivals)} in place of the model's weights`] : []),
  ]
  const advice = 'move such files away, choose another folder, or pass --overwrite to lose them'
  return new TensorSwapError('WOULD_OVERWRITE', `nothing is changed in ${dir}: ${problems.join(', and ')}; ${advice}`)
}
