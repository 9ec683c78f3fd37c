// Reads the safetensors headers and index files of a listing, which is all that it takes to cut its files into blocks.
import pMap from 'p-map'
import { buildProvisional, type ProvisionalFile, type ProvisionalManifest } from '../../dag/provisional.js'
import { throwIfAborted } from '../../errors.js'
import { isIndex, isSafetensors } from '../../safetensors/index-file.js'
import { inSlices } from '../../slices.js'
import { readKept } from '../../store/source/file-heads.js'
import { type RepoFile, versionOf } from '../../team/catalog-entry.js'
import type { OriginReader } from '../reader.js'

/** Most headers end within this, so one request is enough for them. */
const FIRST_READ_BYTES = 16 * 1024
const HEADS_AT_ONCE = 16
const UNPICKED_SILENCE_MS = 3000
/** To meet members with other picks, a member also cuts the files that it has not picked, unless there are too many. */
const MAX_UNPICKED_FILES = 10_000
const MAX_UNPICKED_HEADS = 256
const MAX_UNPICKED_BYTES = 256 * 2 ** 30

export interface HeadsRequest {
  reader: OriginReader
  needed: RepoFile[]
  /** The rest of the listing, if others may want to share a swarm for it. */
  others: RepoFile[]
  signal: AbortSignal
  /** Payload has come from the origin. */
  heard(bytes: number): void
}

function hasHead({ path }: RepoFile): boolean {
  return isSafetensors(path) || isIndex(path)
}

async function readHead(file: RepoFile, { reader, signal, heard }: HeadsRequest): Promise<ProvisionalFile> {
  const { path, size } = file
  let start: Uint8Array = new Uint8Array()
  const read = async (length: number): Promise<Uint8Array> => {
    if (length <= start.length) return start.subarray(0, length)
    const longer = new Uint8Array(Math.min(size, Math.max(length, FIRST_READ_BYTES)))
    longer.set(start)
    let filled = start.length
    for await (const chunk of reader.read(file, filled, longer.length, signal)) {
      longer.set(chunk, filled)
      filled += chunk.length
      heard(chunk.length)
    }
    start = longer
    return start.subarray(0, length)
  }
  const { keep = new Uint8Array() } = await readKept(path, size, read)
  return { path, size, version: versionOf(file), head: keep }
}

async function readHeads(files: RepoFile[], request: HeadsRequest): Promise<ProvisionalFile[]> {
  const ended = new AbortController()
  const signal = AbortSignal.any([request.signal, ended.signal])
  const reading = pMap(files, (file) => readHead(file, { ...request, signal }), { concurrency: HEADS_AT_ONCE })
  return reading.finally(() => ended.abort())
}

/** A file that was not picked may be one that this member cannot read, which is no reason to fail or to wait long. */
async function readOthers(request: HeadsRequest): Promise<ProvisionalFile[]> {
  const silent = new AbortController()
  const timer = setTimeout(() => silent.abort(), UNPICKED_SILENCE_MS)
  const heard = (bytes: number): void => {
    timer.refresh()
    request.heard(bytes)
  }
  const signal = AbortSignal.any([request.signal, silent.signal])
  return readHeads(request.others, { ...request, signal, heard })
    .catch(() => [])
    .finally(() => clearTimeout(timer))
}

export function areFew(files: RepoFile[]): boolean {
  return (
    files.length <= MAX_UNPICKED_FILES &&
    files.filter(hasHead).length <= MAX_UNPICKED_HEADS &&
    files.reduce((sum, { size }) => sum + size, 0) <= MAX_UNPICKED_BYTES
  )
}

export async function readProvisional(request: HeadsRequest): Promise<ProvisionalManifest> {
  const { needed, others, signal } = request
  const own = await readHeads(needed, request)
  const rest = areFew(others) ? await readOthers(request) : []
  throwIfAborted(signal)
  return inSlices(buildProvisional([...own, ...rest]))
}
