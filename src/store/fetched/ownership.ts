// The one place that decides whether a file in a destination is ours to replace or remove.
import type { BigIntStats } from 'node:fs'
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { TensorSwapError } from '../../errors.js'
import { isWeightsFile } from '../../safetensors/file-roles.js'
import type { HashOptions } from '../blocks/hasher.js'
import type { FileLayout } from '../blocks/holding.js'
import { concurrently, FILES_AT_ONCE } from '../concurrently.js'
import { spelledPaths, statsAt } from '../paths.js'
import { msUntilSettled, stampOf } from '../stamp.js'
import { type FolderState, STATE_FOLDER } from './folder-state.js'
import type { StampedPath } from './journal.js'
import { type Inspection, inspect, leadsToWhole, type PlannedFile } from './planned-file.js'
import { blockMap, carriedInto, hasSameBytes, type ModelFile, succeededBy } from './previous.js'
import { findRivals } from './rivals.js'

/** What becomes of everything in a folder when a model is saved there. */
export interface Verdict {
  /** The model's files that are right already, whoever put them there, and the stamp of each. */
  whole: Map<PlannedFile, string>
  /** The paths of the model's files, whole or carried, that no fetch has written. */
  adopted: Set<string>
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

/** One model's arrival in the folder. */
interface Arrival {
  next: FolderState
  overwrite: boolean
  /** The folder's models that it is the next version of. */
  succeeded: Set<FolderState>
  /** The paths that the folder's other models have. */
  othersPaths: Set<string>
}

/**
 * A file is ours if a fetch wrote it and it still has the recorded bytes. One that the record lists with other bytes
 * was edited, and is never deleted. One that was adopted, or that another model has, may be moved aside, and is deleted
 * only with `overwrite`. Any other is the user's, and gives way only to `overwrite`.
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
    return !this.#recorded.get(path)?.file.isAdopted && this.#isUnedited(path)
  }

  async #isUnedited(path: string): Promise<boolean> {
    const recorded = this.#recorded.get(path)
    const stats = recorded && (await statsAt(this.#dir, path))
    return recorded !== undefined && stats !== undefined && this.#isWhole(recorded, stats)
  }

  /** It writes nothing. Call it before the fetch, and again before the switch, since the user may be at work too. */
  async decide(next: FolderState, overwrite: boolean): Promise<Verdict> {
    const verdict: Verdict = {
      whole: new Map(),
      adopted: new Set(),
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
    const succeeded = succeededBy(next, this.#models)
    const othersFiles = this.#models.flatMap((model) => (succeeded.has(model) ? [] : model.files))
    const arrival = { next, overwrite, succeeded, othersPaths: new Set(othersFiles.map(({ path }) => path)) }
    const planned = await concurrently(next.files, FILES_AT_ONCE, (file) => this.#judgePlanned(file, arrival, verdict))
    const inTheWay = planned.filter((found) => found !== undefined)
    const rivals = await this.#judgeOthers(arrival, verdict)
    if (!overwrite && inTheWay.length + rivals.length > 0) throw wouldOverwrite(this.#dir, inTheWay, rivals)

    this.#givenUp ??= new Map([...inTheWay, ...rivals].map(({ path, stamp }) => [path, stamp]))
    const isGivenUp = ({ path, stamp }: StampedPath): boolean =>
      this.#givenUp?.get(path) === stamp && !this.#recorded.has(path)
    for (const found of inTheWay) if (isGivenUp(found)) verdict.replace.push(found)
    for (const rival of rivals) {
      if (isGivenUp(rival) || (await this.#isUnedited(rival.path))) verdict.remove.push(rival)
      else verdict.moveAside.push(rival.path)
    }
    return verdict
  }

  /** Returns what stands at one of the model's names, if that is the user's. */
  async #judgePlanned(file: PlannedFile, arrival: Arrival, verdict: Verdict): Promise<StampedPath | undefined> {
    const { next, overwrite, othersPaths } = arrival
    const wanted = { manifest: next.manifest, file }
    const stats = await statsAt(this.#dir, file.path)
    if (stats === undefined || stats.isDirectory()) return undefined
    const standing = { path: file.path, stamp: stampOf(stats) }
    const recorded = this.#recorded.get(file.path)
    const isSame = recorded && hasSameBytes(recorded, wanted)
    const isUnedited = recorded !== undefined && isSame !== true && (await this.#isWhole(recorded, stats))
    // Hashing is the cost of this step, so a file is not hashed against the new model where the answer is known.
    const isKnownToDiffer = recorded ? isUnedited && isSame === false : !overwrite && Number(stats.size) !== file.size
    const found = isKnownToDiffer ? undefined : await this.#inspect(wanted, stats)
    if (found?.isWhole) {
      if (recorded?.file.isAdopted || !(isSame || isUnedited)) verdict.adopted.add(file.path)
      return void verdict.whole.set(file, found.stamp)
    }

    const path = join(this.#dir, file.path)
    const isLinkToSame = stats.isSymbolicLink() && (await this.#leadsToWhole(wanted))
    if (found !== undefined || isLinkToSame) {
      const blocks = Array.from(file.blocks, (block, leaf) => (isLinkToSame || found?.good[leaf] ? block : -1))
      verdict.reusable.push({ file: { name: file.path, path }, blocks, offsets: file.offsets })
    }
    const mayGo = overwrite || !(recorded?.file.isAdopted || othersPaths.has(file.path))
    if ((isUnedited && mayGo) || isLinkToSame) verdict.replace.push(standing)
    else if (recorded === undefined) return standing
    return undefined
  }

  /** Carries over what is still part of the model, and returns the rest of each earlier model's files. */
  #leftOfEarlier({ next, succeeded }: Arrival, verdict: Verdict): Map<FolderState, PlannedFile[]> {
    const planned = new Map(next.files.map((file) => [file.path, file]))
    const carry = carriedInto(next)
    const left = new Map<FolderState, PlannedFile[]>()
    for (const model of this.#models) {
      const isSucceeded = succeeded.has(model)
      const toNext = blockMap(model.manifest, next.manifest)
      const files: PlannedFile[] = []
      for (const file of model.files) {
        const asked = planned.get(file.path)
        const earlier = { manifest: model.manifest, file }
        if (asked !== undefined && verdict.whole.has(asked)) {
          // Both models list a file that both have, so that the next version of one does not take it from the other.
          if (!isSucceeded && hasSameBytes(earlier, { manifest: next.manifest, file: asked })) files.push(file)
          continue
        }
        const held = { name: file.path, path: join(this.#dir, file.path) }
        verdict.reusable.push({ file: held, blocks: Array.from(file.blocks, toNext), offsets: file.offsets })
        if (asked !== undefined) continue
        const carried = isSucceeded ? carry(earlier) : undefined
        if (carried === undefined) files.push(file)
        else verdict.carried.push(carried)
        if (carried !== undefined && file.isAdopted) verdict.adopted.add(carried.path)
      }
      left.set(model, files)
    }
    return left
  }

  /** Judges the files that were not asked for, and returns the rivals that cannot simply be removed. */
  async #judgeOthers(arrival: Arrival, verdict: Verdict): Promise<StampedPath[]> {
    const { next, succeeded, othersPaths } = arrival
    const left = this.#leftOfEarlier(arrival, verdict)
    const nextFiles = [...next.files, ...verdict.carried]
    const bringsWeights = nextFiles.some(({ path }) => isWeightsFile(path))
    const rivals = new Set(
      await findRivals(this.#dir, { ...next, files: nextFiles }, (file) =>
        this.#leadsToWhole({ manifest: next.manifest, file }),
      ),
    )
    for (const [model, files] of left) {
      const stays = await concurrently(files, FILES_AT_ONCE, async ({ path, isAdopted }) => {
        const stats = await statsAt(this.#dir, path)
        if (stats === undefined) return false
        if (othersPaths.has(path)) return !succeeded.has(model) && !rivals.has(path)
        // Weights give way only to weights, which a fetch of the small files alone does not bring.
        const awaitsWeights = !bringsWeights && isWeightsFile(path)
        const isListed = awaitsWeights || next.manifest.file(path) !== undefined
        if (!awaitsWeights && (!isListed || rivals.has(path)) && (await this.isOurs(path))) {
          verdict.remove.push({ path, stamp: stampOf(stats) })
          rivals.delete(path)
          return false
        }
        if (rivals.has(path)) return false
        const why = isAdopted ? 'TensorSwap did not write it' : 'it was modified'
        if (isListed) verdict.notes.push(`${path} is from the earlier version, and stays so because it was not picked`)
        else verdict.notes.push(`${path} is not in this version, but is kept: ${why}`)
        return isListed
      })
      const successor = succeeded.has(model) ? next.manifest.root.toString() : model.successor
      if (stays.includes(true))
        verdict.others.push({ ...model, successor, files: files.filter((_, index) => stays[index]) })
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
