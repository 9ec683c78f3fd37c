import { createHash } from 'node:crypto'
import { readFile } from 'node:fs/promises'
import { join } from 'node:path'
import { decodeCar } from '../dag/car.js'
import type { Manifest } from '../dag/manifest.js'
import { checkPath } from '../dag/names.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { decodeRuns, encodeRuns } from '../exchange/runs.js'
import { ifPresent, onDisk } from './disk-error.js'
import { type PlannedFile, planPicked, planWhole } from './planned-file.js'
import { FORMAT, parseRecord } from './record.js'

export const STATE_FOLDER = '.tensorswap'

export const statePath = (dir: string): string => join(dir, STATE_FOLDER, 'state.json')
export const journalPath = (dir: string): string => join(dir, STATE_FOLDER, 'journal.json')
export const partsFolder = (dir: string): string => join(dir, STATE_FOLDER, 'parts')
export const manifestPath = (dir: string, root: string): string => join(dir, STATE_FOLDER, `${root}.car`)

export function partPath(dir: string, path: string): string {
  return join(partsFolder(dir), createHash('sha256').update(path).digest('hex').slice(0, 32))
}

interface FileRecord {
  path: string
  /** For a file of a pick: its own first bytes, then the runs of the model's blocks that follow. Both in base64. */
  prefix?: string
  blocks?: string
}

export interface StateRecord {
  format: number
  root: string
  files: FileRecord[]
  /** In base64. */
  baseKey?: string
}

/** What a folder held when a `get` last finished there. */
export interface FolderState {
  manifest: Manifest
  files: PlannedFile[]
  /** It shows other peers that this folder's version may be used as the base of a delta. */
  baseKey?: Uint8Array
}

export function recordOf({ manifest, files, baseKey }: FolderState): StateRecord {
  const base64 = (bytes: Uint8Array): string => Buffer.from(bytes).toString('base64')
  return {
    format: FORMAT,
    root: manifest.root.toString(),
    baseKey: baseKey && base64(baseKey),
    files: files.map(({ path, prefix, blocks }) =>
      prefix === undefined ? { path } : { path, prefix: base64(prefix), blocks: base64(encodeRuns([...blocks])) },
    ),
  }
}

/** The manifest of this root, if a `get` into the folder has stored it. */
export async function readManifest(dir: string, root: string): Promise<Manifest | undefined> {
  if (!/^[a-z0-9]{1,200}$/i.test(root))
    throw new TensorSwapError('DAMAGED', `${statePath(dir)} is damaged: it has no root`)
  const path = manifestPath(dir, root)
  const bytes = await onDisk(`read ${path}`, () => ifPresent(readFile(path)))
  if (bytes === undefined) return undefined
  try {
    const manifest = decodeCar(bytes)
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

/** Undefined if no `get` has finished in the folder. `known` spares reading a manifest that is already in memory. */
export async function readState(dir: string, known?: Manifest): Promise<FolderState | undefined> {
  const path = statePath(dir)
  const text = await onDisk(`read ${path}`, () => ifPresent(readFile(path, 'utf8')))
  if (text === undefined) return undefined
  const { root, files, baseKey } = parseRecord(text, path) as unknown as StateRecord
  const manifest =
    known?.root.toString() === root ? known : await readManifest(dir, typeof root === 'string' ? root : '')
  if (manifest === undefined) throw new TensorSwapError('DAMAGED', `${manifestPath(dir, root)} is missing`)
  try {
    const key = baseKey === undefined ? undefined : fromBase64(baseKey)
    return { manifest, files: files.map((file) => plannedFrom(manifest, file)), baseKey: key }
  } catch (error) {
    throw new TensorSwapError('DAMAGED', `${path} is damaged: ${messageOf(error)}`, { cause: error })
  }
}
