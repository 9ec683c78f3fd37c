import { lstat, open, realpath } from 'node:fs/promises'
import { DIGEST_BYTES } from '../../dag/cut.js'
import { isDigestOf } from '../../dag/digest-index.js'
import type { Manifest, ManifestFile } from '../../dag/manifest.js'
import { errnoOf } from '../../errors.js'
import { freshHashes, takeFreshBlocks } from '../blocks/fresh-hashes.js'
import { checkRange, type HashOptions } from '../blocks/hasher.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { stampOf } from '../stamp.js'

/** A file of a fetched folder. It is made of the model's blocks, after a `prefix` if it belongs to a pick. */
export interface PlannedFile {
  path: string
  size: number
  /** The header or index that we wrote for a pick. Undefined for one of the model's own files. */
  prefix?: Uint8Array
  blocks: Uint32Array
  offsets: Float64Array
  /** In a folder's record: a fetch found the file there with the right bytes, so it is still the user's. */
  isAdopted?: boolean
}

export interface Inspection {
  size: number
  stamp: string
  /** Set for each of the planned file's blocks that is in its place. */
  good: Uint8Array
  isPrefixGood: boolean
  isWhole: boolean
}

export function planWhole({ path, size, blocks, offsets }: ManifestFile): PlannedFile {
  return { path, size, blocks, offsets }
}

export function planPicked(manifest: Manifest, path: string, prefix: Uint8Array, blocks: number[]): PlannedFile {
  const offsets = new Float64Array(blocks.length + 1)
  offsets[0] = prefix.length
  for (const [leaf, block] of blocks.entries()) offsets[leaf + 1] = offsets[leaf] + manifest.lengths[block]
  return { path, size: offsets[blocks.length], prefix, blocks: Uint32Array.from(blocks), offsets }
}

async function startsWith(path: string, prefix: Uint8Array): Promise<boolean> {
  const handle = await open(path, 'r')
  try {
    const { buffer, bytesRead } = await handle.read(Buffer.alloc(prefix.length), 0, prefix.length, 0)
    return bytesRead === prefix.length && buffer.equals(prefix)
  } finally {
    await handle.close()
  }
}

/** Whether this process has just written the planned bytes, and hashed them as it did. */
function isFresh({ lengths, digests }: Manifest, { prefix, blocks }: PlannedFile, stamp: string): boolean {
  const fresh = freshHashes(
    stamp,
    blocks.map((block) => lengths[block]),
  )
  if (fresh === undefined || prefix !== undefined) return false
  return blocks.every((block, leaf) => isDigestOf(digests, block, fresh, leaf * DIGEST_BYTES))
}

/** A flag for each of the file's blocks, set if it has the digest that is known for its offset. */
export function matchesOf(
  { digests }: Manifest,
  { blocks, offsets }: Pick<PlannedFile, 'blocks' | 'offsets'>,
  known: Map<number, Uint8Array>,
): Uint8Array {
  return Uint8Array.from(blocks, (block, leaf) => {
    const digest = known.get(offsets[leaf])
    return Number(digest !== undefined && isDigestOf(digests, block, digest))
  })
}

/** Hashes what is at `path` against the plan. Undefined if no regular file is there; a link does not count. */
export function inspect(
  manifest: Manifest,
  file: PlannedFile,
  path: string,
  options: HashOptions,
): Promise<Inspection | undefined> {
  return onDisk(`read ${path}`, async () => {
    const stats = await ifPresent(lstat(path, { bigint: true }))
    if (!stats?.isFile()) return undefined
    const size = Number(stats.size)
    const present = file.blocks.filter((_, leaf) => file.offsets[leaf + 1] <= size)
    const good = new Uint8Array(file.blocks.length)
    const patched = takeFreshBlocks(stampOf(stats))
    if (patched !== undefined) good.set(matchesOf(manifest, file, patched))
    else if (isFresh(manifest, file, stampOf(stats))) good.fill(1)
    else good.set(await checkRange(path, file.offsets[0], manifest, present, options))
    const isPrefixGood = file.prefix === undefined || (await startsWith(path, file.prefix))
    const isWhole = size === file.size && isPrefixGood && !good.includes(0)
    return { size, stamp: stampOf(stats), good, isPrefixGood, isWhole }
  })
}

/** Whether whoever opens `path`, through any link, reads the planned bytes. */
export async function leadsToWhole(
  manifest: Manifest,
  file: PlannedFile,
  path: string,
  options: HashOptions,
): Promise<boolean> {
  const target = await ifPresent(realpath(path)).catch((error) => {
    if (errnoOf(error) !== 'ELOOP') throw error
  })
  if (!target || (await ifPresent(lstat(target)))?.size !== file.size) return false
  return (await inspect(manifest, file, target, options))?.isWhole === true
}
