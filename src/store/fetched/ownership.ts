// The one place that decides whether a file in a destination is ours to replace or remove.
import type { BigIntStats } from 'node:fs'
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { TensorSwapError } from '../../errors.js'
import { isWeightsFile } from '../../safetensors/file-roles.js'
import { blockMap } from '../blocks/borrow.js'
import type { HashOptions } from '../blocks/hasher.js'
import type { FileLayout } from '../blocks/holding.js'
import { pMapDrained } from '../file-batches.js'
import { spelledPaths, statsAt } from '../paths.js'
import { msUntilSettled, stampOf } from '../stamp.js'
import { type FolderState, STATE_FOLDER } from './folder-state.js'
import type { StampedPath } from './journal.js'
import { type Inspection, inspect, leadsToWhole, type PlannedFile } from './planned-file.js'
import { findShadowingFiles } from './shadowing-files.js'
import { carriedInto, hasSameBytes, type ModelFile, succeededBy } from './succession.js'

/** What is to become of each file in a folder when a model is saved there. */
export interface SwitchPlan {
  /** The model's files that are right already, whoever put them there, and the stamp of each. */
  whole: Map<PlannedFile, string>
  /** The paths of the model's files, whole or carried, that were found in place and not written by a fetch. */
  adopted: Set<string>
  /** Files that a fetched file may replace. Whatever else stands at its name is moved aside. */
  replace: StampedPath[]
  remove: StampedPath[]
  /** Files that must make way and are not ours to remove, at names that no fetched file takes. */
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

/** The model that is being saved, and how it relates to those already in the folder. */
interface IncomingModel {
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
  /** Kept so that a second decision hashes only what has changed since the first. */
  readonly #inspections = new Map<PlannedFile, Inspection>()
  /** The user's files that `overwrite` was given for, as they were then. Undefined until the first decision is made. */
  #overwritable: Map<string, string> | undefined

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
  async decide(next: FolderState, overwrite: boolean): Promise<SwitchPlan> {
    const plan: SwitchPlan = {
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
    // Most fetches go into a new folder, where one listing spares a `stat` of each file.
    if ((await readdir(this.#dir)).every((name) => name === STATE_FOLDER) && this.#models.length === 0) {
      this.#overwritable ??= new Map()
      return plan
    }
    const succeeded = succeededBy(next, this.#models)
    const othersFiles = this.#models.flatMap((model) => (succeeded.has(model) ? [] : model.files))
    const incoming = { next, overwrite, succeeded, othersPaths: new Set(othersFiles.map(({ path }) => path)) }
    const planned = await pMapDrained(next.files, (file) => this.#decideWanted(file, incoming, plan))
    const inTheWay = planned.filter((found) => found !== undefined)
    const shadowing = await this.#decideUnwanted(incoming, plan)
    if (!overwrite && inTheWay.length + shadowing.length > 0) throw wouldOverwrite(this.#dir, inTheWay, shadowing)

    this.#overwritable ??= new Map([...inTheWay, ...shadowing].map(({ path, stamp }) => [path, stamp]))
    const isOverwritable = ({ path, stamp }: StampedPath): boolean =>
      this.#overwritable?.get(path) === stamp && !this.#recorded.has(path)
    for (const found of inTheWay) if (isOverwritable(found)) plan.replace.push(found)
    for (const found of shadowing) {
      if (isOverwritable(found) || (await this.#isUnedited(found.path))) plan.remove.push(found)
      else plan.moveAside.push(found.path)
    }
    return plan
  }

  /** Decides on one of the model's names. Returns the file that stands there, if that is the user's. */
  async #decideWanted(file: PlannedFile, incoming: IncomingModel, plan: SwitchPlan): Promise<StampedPath | undefined> {
    const { next, overwrite, othersPaths } = incoming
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
      if (recorded?.file.isAdopted || !(isSame || isUnedited)) plan.adopted.add(file.path)
      return void plan.whole.set(file, found.stamp)
    }

    const path = join(this.#dir, file.path)
    const isLinkToSame = stats.isSymbolicLink() && (await this.#leadsToWhole(wanted))
    if (found !== undefined || isLinkToSame) {
      const blocks = Array.from(file.blocks, (block, leaf) => (isLinkToSame || found?.good[leaf] ? block : -1))
      plan.reusable.push({ file: { name: file.path, path }, blocks, offsets: file.offsets })
    }
    const mayGo = overwrite || !(recorded?.file.isAdopted || othersPaths.has(file.path))
    if ((isUnedited && mayGo) || isLinkToSame) plan.replace.push(standing)
    else if (recorded === undefined) return standing
    return undefined
  }

  /** Carries over what is still part of the model, and returns the rest of each earlier model's files. */
  #remainsOfEarlierModels({ next, succeeded }: IncomingModel, plan: SwitchPlan): Map<FolderState, PlannedFile[]> {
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
        if (asked !== undefined && plan.whole.has(asked)) {
          // Both models list a file that both have, so that the next version of one does not take it from the other.
          if (!isSucceeded && hasSameBytes(earlier, { manifest: next.manifest, file: asked })) files.push(file)
          continue
        }
        const held = { name: file.path, path: join(this.#dir, file.path) }
        plan.reusable.push({ file: held, blocks: Array.from(file.blocks, toNext), offsets: file.offsets })
        if (asked !== undefined) continue
        const carried = isSucceeded ? carry(earlier) : undefined
        if (carried === undefined) files.push(file)
        else plan.carried.push(carried)
        if (carried !== undefined && file.isAdopted) plan.adopted.add(carried.path)
      }
      left.set(model, files)
    }
    return left
  }

  /** Decides on the files that were not asked for, and returns those that shadow the weights and cannot simply be removed. */
  async #decideUnwanted(incoming: IncomingModel, plan: SwitchPlan): Promise<StampedPath[]> {
    const { next, succeeded, othersPaths } = incoming
    const left = this.#remainsOfEarlierModels(incoming, plan)
    const nextFiles = [...next.files, ...plan.carried]
    const bringsWeights = nextFiles.some(({ path }) => isWeightsFile(path))
    const shadowing = new Set(
      await findShadowingFiles(this.#dir, { ...next, files: nextFiles }, (file) =>
        this.#leadsToWhole({ manifest: next.manifest, file }),
      ),
    )
    for (const [model, files] of left) {
      const stays = await pMapDrained(files, async ({ path, isAdopted }) => {
        const stats = await statsAt(this.#dir, path)
        if (stats === undefined) return false
        if (othersPaths.has(path)) return !succeeded.has(model) && !shadowing.has(path)
        // Old weights are removed only when new ones come, so a fetch of the small files alone leaves them.
        const awaitsWeights = !bringsWeights && isWeightsFile(path)
        const isListed = awaitsWeights || next.manifest.file(path) !== undefined
        if (!awaitsWeights && (!isListed || shadowing.has(path)) && (await this.isOurs(path))) {
          plan.remove.push({ path, stamp: stampOf(stats) })
          shadowing.delete(path)
          return false
        }
        if (shadowing.has(path)) return false
        const why = isAdopted ? 'TensorSwap did not write it' : 'it was modified'
        if (isListed) plan.notes.push(`${path} is from the earlier version, and stays so because it was not picked`)
        else plan.notes.push(`${path} is not in this version, but is kept: ${why}`)
        return isListed
      })
      const successor = succeeded.has(model) ? next.manifest.root.toString() : model.successor
      if (stays.includes(true))
        plan.others.push({ ...model, successor, files: files.filter((_, index) => stays[index]) })
    }

    const stamped = await pMapDrained([...shadowing], async (path) => {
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

export function wouldOverwrite(
  dir: string,
  inTheWay: { path: string }[],
  shadowing: { path: string }[],
): TensorSwapError {
  const named = (found: { path: string }[]): string => spelledPaths(found.map(({ path }) => path))
  const problems = [
    ...(inTheWay.length > 0 ? [`the model would replace ${named(inTheWay)}, which TensorSwap did not write`] : []),
    ...(shadowing.length > 0 ? [`a loader would take ${named(shadowing)} in place of the model's weights`] : []),
  ]
  const advice = 'move such files away, choose another folder, or pass --overwrite to lose them'
  return new TensorSwapError('WOULD_OVERWRITE', `nothing is changed in ${dir}: ${problems.join(', and ')}; ${advice}`)
}
