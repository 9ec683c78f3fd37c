import { createHash } from 'node:crypto'
import { readFile } from 'node:fs/promises'
import { join } from 'node:path'
import { decodeCar } from '../../dag/car.js'
import type { Manifest } from '../../dag/manifest.js'
import { checkPath } from '../../dag/names.js'
import { isWrongContent, messageOf, TensorSwapError } from '../../errors.js'
import { decodeRuns, encodeRuns } from '../../exchange/runs.js'
import { inSlices } from '../../slices.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { FORMAT, parseRecord, readRecordText } from '../record.js'
import { type PlannedFile, planPicked, planWhole } from './planned-file.js'

export const STATE_FOLDER = '.tensorswap'

export const statePath = (dir: string): string => join(dir, STATE_FOLDER, 'state.json')
export const journalPath = (dir: string): string => join(dir, STATE_FOLDER, 'journal.json')
export const partsFolder = (dir: string): string => join(dir, STATE_FOLDER, 'parts')
export const asideFolder = (dir: string): string => join(dir, STATE_FOLDER, 'moved-aside')
export const manifestPath = (dir: string, root: string): string => join(dir, STATE_FOLDER, `${root}.car`)

export function partPath(dir: string, path: string): string {
  return join(partsFolder(dir), createHash('sha256').update(path).digest('hex').slice(0, 32))
}

interface FileRecord {
  path: string
  /** For a file of a pick: its own first bytes, then the runs of the model's blocks that follow. Both in base64. */
  prefix?: string
  blocks?: string
  adopted?: true
}

interface ModelRecord {
  root: string
  files: FileRecord[]
  /** In base64. */
  baseKey?: string
  successor?: string
}

export interface StateRecord extends ModelRecord {
  format: number
  /** What is left of the models that earlier fetches put in the folder, the latest first. */
  others?: ModelRecord[]
}

/** The files of one model that a finished `get` left in a folder. */
export interface FolderState {
  manifest: Manifest
  files: PlannedFile[]
  /** It shows other peers that this folder's version may be used as the base of a delta. */
  baseKey?: Uint8Array
  /** The root of a later version that was fetched in part. It is stored because the two may no longer share a path. */
  successor?: string
}

function modelRecordOf({ manifest, files, baseKey, successor }: FolderState): ModelRecord {
  const base64 = (bytes: Uint8Array): string => Buffer.from(bytes).toString('base64')
  return {
    root: manifest.root.toString(),
    baseKey: baseKey && base64(baseKey),
    successor,
    files: files.map(({ path, prefix, blocks, isAdopted }) => ({
      path,
      ...(prefix !== undefined && { prefix: base64(prefix), blocks: base64(encodeRuns([...blocks])) }),
      ...(isAdopted && { adopted: true }),
    })),
  }
}

export function recordOf(latest: FolderState, others: FolderState[] = []): StateRecord {
  const { root, baseKey, files } = modelRecordOf(latest)
  return { format: FORMAT, root, baseKey, files, others: others.length > 0 ? others.map(modelRecordOf) : undefined }
}

/** The manifest of this root, if a `get` into the folder has stored it. */
export async function readManifest(dir: string, root: string): Promise<Manifest | undefined> {
  if (!/^[a-z0-9]{1,200}$/i.test(root))
    throw new TensorSwapError('DAMAGED', `${statePath(dir)} is damaged: it has no root`)
  const path = manifestPath(dir, root)
  const bytes = await onDisk(`read ${path}`, () => ifPresent(readFile(path)))
  if (bytes === undefined) return undefined
  try {
    const manifest = await inSlices(decodeCar(bytes))
    if (manifest.root.toString() !== root) throw new Error(`it holds ${manifest.root}`)
    return manifest
  } catch (error) {
    throw new TensorSwapError('DAMAGED', `${path} is damaged: ${messageOf(error)}`, { cause: error })
  }
}

/** `Buffer.from` would take `{"length": 1e9}` as an array, and fill it. */
function fromBase64(text: unknown): Buffer {
  if (typeof text !== 'string') throw new Error('a field that should be base64 is not text')
  return Buffer.from(text, 'base64')
}

function plannedFrom(manifest: Manifest, { path, prefix, blocks }: FileRecord): PlannedFile {
  checkPath(path)
  if (prefix !== undefined) {
    const runs = fromBase64(blocks ?? '')
    const leaves = manifest.files.reduce((sum, file) => sum + file.blocks.length, 0)
    return planPicked(manifest, path, fromBase64(prefix), decodeRuns(runs, manifest.blockCount, leaves))
  }
  const file = manifest.file(path)
  if (file === undefined) throw new Error(`${path} is not in the manifest`)
  return planWhole(file)
}

/** The folder's models as they are stored, the latest first. */
async function readRecords(dir: string): Promise<ModelRecord[]> {
  const path = statePath(dir)
  const text = await onDisk(`read ${path}`, () => readRecordText(path))
  if (text === undefined) return []
  const record = parseRecord(text, path) as unknown as StateRecord
  const others = record.others ?? []
  if (Array.isArray(others) && others.every((other) => typeof other?.root === 'string')) return [record, ...others]
  throw new TensorSwapError('DAMAGED', `${path} is damaged: its list of other models is malformed`)
}

async function stateFrom(dir: string, record: ModelRecord, known?: Manifest): Promise<FolderState> {
  const { root, files, baseKey, successor } = record
  const manifest =
    known?.root.toString() === root ? known : await readManifest(dir, typeof root === 'string' ? root : '')
  if (manifest === undefined) throw new TensorSwapError('DAMAGED', `${manifestPath(dir, root)} is missing`)
  try {
    const key = baseKey === undefined ? undefined : fromBase64(baseKey)
    const planned = files.map((file) => ({ ...plannedFrom(manifest, file), ...(file.adopted && { isAdopted: true }) }))
    return { manifest, files: planned, baseKey: key, successor }
  } catch (error) {
    throw new TensorSwapError('DAMAGED', `${statePath(dir)} is damaged: ${messageOf(error)}`, { cause: error })
  }
}

/** The folder's model of this root if it has one, and else its latest. Undefined if no `get` has finished there. */
export async function readState(dir: string, root?: string): Promise<FolderState | undefined> {
  const records = await readRecords(dir)
  const record = records.find((each) => each.root === root) ?? records.at(0)
  return record && stateFrom(dir, record)
}

/**
 * All of the folder's models, the latest first, but for those whose record is damaged. `known` spares reading a
 * manifest that is already in memory.
 */
export async function readStates(
  dir: string,
  known: Manifest | undefined,
  onDamaged: (message: string) => void,
): Promise<FolderState[]> {
  const skipDamaged = (error: unknown): never[] => {
    if (!isWrongContent(error)) throw error
    onDamaged(messageOf(error))
    return []
  }
  const states: FolderState[] = []
  for (const record of await readRecords(dir).catch(skipDamaged))
    states.push(...(await stateFrom(dir, record, known).then((state) => [state], skipDamaged)))
  return states
}
