// Reads what must be known of a source's files before they are hashed: their sizes, headers, indexes and configs.

import { type FileHandle, open, readFile } from 'node:fs/promises'
import { setTimeout as sleep } from 'node:timers/promises'
import pMap from 'p-map'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { keptHeaderBytes } from '../../dag/kept-blocks.js'
import { grouped, TensorSwapError } from '../../errors.js'
import { type Header, LENGTH_BYTES, parseHeader, parseHeaderSliced } from '../../safetensors/header.js'
import { isIndex, isSafetensors, parseIndex, parseIndexSliced } from '../../safetensors/index-file.js'
import { isLfsPointer, MAX_POINTER_BYTES } from '../../safetensors/load-check.js'
import { MAX_CONFIG_BYTES, parseWeightConfig, type WeightConfig } from '../../safetensors/weight-config.js'
import {
  configsToRead,
  ifWellFormedSliced,
  type ModelFiles,
  type WeightChoice,
  type WeightMap,
} from '../../safetensors/weight-files.js'
import { inSlices } from '../../slices.js'
import { onDisk } from '../disk-error.js'
import { FILES_AT_ONCE } from '../file-batches.js'
import { msUntilSettled, stampOf } from '../stamp.js'
import type { SourceFile } from './source-file.js'

const MAX_INDEX_BYTES = 256 * BLOCK_BYTES

export interface FileHead extends SourceFile {
  size: number
  stamp: string
  /** Undefined for a malformed safetensors file too, which is then cut as a plain file. */
  header?: Header
  /** Set for an index that is well formed. */
  weightMap?: WeightMap
  /** The file's first blocks that belong in the manifest. */
  keep?: Uint8Array
  /** Not set for a safetensors file or an index, whose parsers find that out. */
  isLfsPointer?: boolean
}

export function changedWhileRead(name: string): TensorSwapError {
  return new TensorSwapError('SOURCE_CHANGED', `${name} changed while it was being read; try again once it is written`)
}

async function readStart(handle: FileHandle, length: number, name: string): Promise<Uint8Array> {
  const bytes = new Uint8Array(length)
  for (let done = 0; done < length; ) {
    const { bytesRead } = await handle.read(bytes, done, length - done, done)
    if (bytesRead === 0) throw changedWhileRead(name)
    done += bytesRead
  }
  return bytes
}

/** Reads what a manifest keeps of a file, which is nothing for most. `read` gives so many bytes from the file's start. */
export async function readKept(
  name: string,
  size: number,
  read: (length: number) => Promise<Uint8Array>,
): Promise<Pick<FileHead, 'header' | 'keep'>> {
  if (isIndex(name)) {
    if (size <= MAX_INDEX_BYTES) return { keep: await read(size) }
    throw new TensorSwapError('BAD_INDEX', `${name} is over the limit of ${grouped(MAX_INDEX_BYTES)} bytes`)
  }
  if (!isSafetensors(name)) return {}
  const length = keptHeaderBytes(await read(Math.min(size, LENGTH_BYTES)), size)
  const head = await read(length)
  const header = await inSlices(ifWellFormedSliced(parseHeaderSliced(head, { fileName: name, fileSize: size })))
  const wholeBlocks = Math.min(size, Math.ceil(length / BLOCK_BYTES) * BLOCK_BYTES)
  return { header, keep: header === undefined ? await read(wholeBlocks) : head }
}

async function readFileHead(file: SourceFile): Promise<FileHead> {
  const handle = await open(file.path, 'r')
  try {
    const stats = await handle.stat({ bigint: true })
    const waitMs = msUntilSettled(stats)
    if (waitMs > 0) await sleep(waitMs)
    const fileHead: FileHead = { ...file, size: Number(stats.size), stamp: stampOf(stats) }
    const { name, size } = fileHead
    const read = (length: number): Promise<Uint8Array> => readStart(handle, length, name)
    const { header, keep } = await readKept(name, size, read)
    if (keep === undefined && size <= MAX_POINTER_BYTES) fileHead.isLfsPointer = isLfsPointer(await read(size))
    if (keep !== undefined && isIndex(name))
      fileHead.weightMap = await inSlices(ifWellFormedSliced(parseIndexSliced(keep, name)))
    return { ...fileHead, header, keep }
  } finally {
    await handle.close()
  }
}

export function readFileHeads(files: SourceFile[]): Promise<FileHead[]> {
  return pMap(files, (file) => onDisk(`read ${file.name}`, () => readFileHead(file)), { concurrency: FILES_AT_ONCE })
}

/** Files on this machine, in the form that `chooseWeightFiles` takes. */
export class LocalModelFiles implements ModelFiles {
  readonly paths: string[]
  readonly #files: Map<string, FileHead>

  constructor(files: FileHead[]) {
    this.#files = new Map(files.map((file) => [file.name, file]))
    this.paths = [...this.#files.keys()]
  }

  header(path: string): Header {
    const { header, keep, size } = this.#files.get(path) as FileHead
    return header ?? parseHeader(keep as Uint8Array, { fileName: path, fileSize: size })
  }

  index(path: string): WeightMap {
    const { weightMap, keep } = this.#files.get(path) as FileHead
    return weightMap ?? parseIndex(keep as Uint8Array, path)
  }

  /** The choice, with the configs that it depends on. */
  async withConfigs(choice: WeightChoice): Promise<WeightChoice> {
    const configs = new Map<string, WeightConfig>()
    for (const name of configsToRead(this, choice)) {
      const { path, size } = this.#files.get(name) as FileHead
      if (size <= MAX_CONFIG_BYTES)
        configs.set(name, parseWeightConfig(await onDisk(`read ${name}`, () => readFile(path))))
    }
    return { ...choice, configs }
  }
}
