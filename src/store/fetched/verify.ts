import { lstat, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { blockAt, type Manifest } from '../../dag/manifest.js'
import { grouped, TensorSwapError } from '../../errors.js'
import { type Header, parseHeader } from '../../safetensors/header.js'
import { isSafetensors } from '../../safetensors/index-file.js'
import type { HashOptions } from '../blocks/hasher.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { pMapDrained } from '../file-batches.js'
import { type FolderState, journalPath, readState, STATE_FOLDER } from './folder-state.js'
import { type Inspection, inspect, leadsToWhole, type PlannedFile } from './planned-file.js'
import { findShadowingFiles } from './shadowing-files.js'

export interface Damage {
  file: string
  problem: string
  /** The tensors whose bytes are wrong or gone. */
  tensors: string[]
}

function headerOf(manifest: Manifest, file: PlannedFile): Header | undefined {
  if (!isSafetensors(file.path)) return undefined
  return file.prefix === undefined ? manifest.headers().get(file.path) : parseHeader(file.prefix)
}

function damageOf(manifest: Manifest, file: PlannedFile, found: Inspection | undefined): Damage | undefined {
  if (found === undefined) return { file: file.path, problem: 'is missing, or is not a regular file', tensors: [] }
  if (found.isWhole) return undefined
  const isGood = (offset: number, length: number): boolean =>
    length === 0 || !found.good.subarray(blockAt(file, offset), blockAt(file, offset + length - 1) + 1).includes(0)
  const header = headerOf(manifest, file)
  const tensors = [...(header?.tensors ?? [])]
    .filter(([, tensor]) => !isGood((header?.dataStart ?? 0) + tensor.offset, tensor.byteLength))
    .map(([name]) => name)

  const problems: string[] = []
  const extraBytes = found.size - file.size
  if (extraBytes !== 0)
    problems.push(`is ${grouped(Math.abs(extraBytes))} bytes too ${extraBytes < 0 ? 'short' : 'long'}`)
  const badBlocks = found.good.filter((good, leaf) => !good && file.offsets[leaf + 1] <= found.size).length
  if (badBlocks > 0) problems.push(`has ${grouped(badBlocks)} damaged block${badBlocks === 1 ? '' : 's'}`)
  const isHeaderGood = file.prefix === undefined ? isGood(0, header?.dataStart ?? 0) : found.isPrefixGood
  if (!isHeaderGood) problems.push(header === undefined ? 'has changed' : 'has a damaged header')
  return { file: file.path, problem: problems.join(' and '), tensors }
}

/** What a finished `get` left in the folder: the model of this root if it has one, and else the latest. */
export function readFetched(dir: string, root?: string): Promise<FolderState> {
  return onDisk(`read ${dir}`, async () => {
    await stat(dir)
    if (await ifPresent(lstat(journalPath(dir)))) {
      throw new TensorSwapError('DAMAGED', `a get into ${dir} stopped between two versions; run it again`)
    }
    const state = await readState(dir, root)
    if (state !== undefined) return state
    if (await ifPresent(lstat(join(dir, STATE_FOLDER)))) {
      throw new TensorSwapError('DAMAGED', `the get into ${dir} has not finished; run it again`)
    }
    throw new TensorSwapError('NOT_FOUND', `${dir} is not a fetched folder: it has no ${STATE_FOLDER}`)
  })
}

/** Hashes every fetched file. It writes nothing and needs no peer. */
export async function findDamage(
  dir: string,
  { manifest, files }: FolderState,
  options: HashOptions,
): Promise<Damage[]> {
  const damage = await pMapDrained(files, async (file) =>
    damageOf(manifest, file, await inspect(manifest, file, join(dir, file.path), options)),
  )
  return damage.filter((entry) => entry !== undefined)
}

/** The files that are not the model's, but that a loader would take as if they were. */
export async function findShadows(dir: string, state: FolderState, options: HashOptions): Promise<Damage[]> {
  const isWhole = (file: PlannedFile): Promise<boolean> =>
    leadsToWhole(state.manifest, file, join(dir, file.path), options)
  const shadowing = await onDisk(`read ${dir}`, () => findShadowingFiles(dir, state, isWhole))
  const problem = "is not the model's, and a loader would take it in place of the model's weights"
  return shadowing.map((file) => ({ file, problem, tensors: [] }))
}
