import { randomBytes } from 'node:crypto'
import { open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import type { ElementChanges } from '../../codec/delta-changes.js'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { blockAt, type Manifest, type ManifestFile } from '../../dag/manifest.js'
import { forEachSliced, inSlices } from '../../slices.js'
import { batches } from '../../store/blocks/block-io.js'
import { TEMPORARY_SUFFIX } from '../../store/durable.js'
import { readManifest } from '../../store/fetched/folder-state.js'
import { matchesOf } from '../../store/fetched/planned-file.js'
import { pMapDrained } from '../../store/file-batches.js'
import type { PatchedBlock } from '../wire.js'
import type { Patch } from './patch.js'
import type { PatchedDigests, PatchingPeer } from './patched-parts.js'

/** The changes to this much of a tensor are decoded, and later moved to a device, at once. */
const RUN_BYTES = 64 * BLOCK_BYTES
const ALIGNMENT = 4

/** Where a tensor starts in a version's files. */
interface TensorPlace {
  file: string
  offset: number
}

/** Some changes to a tensor. The list's file has `count` 32-bit positions at `at`, and then as many values. */
interface ChangeRun {
  /** The byte of the tensor from which positions count, in elements of `width` bytes. */
  start: number
  width: number
  count: number
  at: number
}

/** What makes some of a version's tensors out of those of the version with the root `base`. */
export interface ListedChanges {
  base: string
  path: string
  tensors: (TensorPlace & { from: TensorPlace; runs: ChangeRun[] })[]
}

interface TensorLeaves extends TensorPlace {
  name: string
  within: ManifestFile
  first: number
  end: number
}

function* tensorsOf(manifest: Manifest): Generator<TensorLeaves> {
  for (const [file, { dataStart, tensors }] of manifest.headers()) {
    const within = manifest.file(file) as ManifestFile
    for (const [name, { offset: own, byteLength }] of tensors) {
      const offset = dataStart + own
      if (byteLength === 0) continue
      yield {
        name,
        file,
        offset,
        within,
        first: blockAt(within, offset),
        end: blockAt(within, offset + byteLength - 1) + 1,
      }
    }
  }
}

/** A patch that has been applied, kept for a consumer that changes its own tensors by the same deltas. */
export class ChangeList {
  readonly patch: Patch
  readonly #pool: PatchingPeer['pool']
  readonly #base: Manifest
  readonly #digests: PatchedDigests
  readonly #path: string
  #listed: Promise<ListedChanges | undefined> | undefined

  /** It holds the patch until `close`. */
  constructor(pool: PatchingPeer['pool'], patch: Patch, base: Manifest, digests: PatchedDigests, folder: string) {
    this.patch = patch.hold()
    this.#pool = pool
    this.#base = base
    this.#digests = digests
    this.#path = join(folder, `changes.${randomBytes(6).toString('hex')}${TEMPORARY_SUFFIX}`)
  }

  /** `dir` is the version's folder. Undefined after any failure, since the consumer can always copy whole tensors. */
  list(dir: string): Promise<ListedChanges | undefined> {
    this.#listed ??= this.#write(dir).catch(() => rm(this.#path, { force: true }).then(() => undefined))
    return this.#listed
  }

  async close(): Promise<void> {
    await Promise.allSettled([this.#listed])
    this.patch.release()
    await rm(this.#path, { force: true })
  }

  async #write(dir: string): Promise<ListedChanges | undefined> {
    const manifest = await readManifest(dir, String(this.patch.result?.root))
    if (manifest === undefined) return undefined
    const patched = await this.#patchedTensors(manifest)
    const jobs = patched.flatMap(({ blocks, listed }) => {
      const lengths = blocks.map(({ length }) => length)
      let next = 0
      return [...batches(lengths, RUN_BYTES)].map(([first, end, bytes]) => {
        next += bytes
        return { runs: listed.runs, start: next - bytes, blocks: blocks.slice(first, end) }
      })
    })
    const [spool, file] = [await this.patch.descriptor(), await open(this.#path, 'wx', 0o600)]
    let size = 0
    const store = async ({ width, positions, values }: ElementChanges): Promise<Omit<ChangeRun, 'start'>> => {
      const [at, bytes] = [size, positions.byteLength + values.length]
      size += Math.ceil(bytes / ALIGNMENT) * ALIGNMENT
      const { bytesWritten } = await file.writev([positions, values], at)
      if (bytesWritten < bytes) throw new Error('the disk is full')
      return { width, count: positions.length, at }
    }
    await pMapDrained(
      jobs.filter(({ blocks }) => blocks.some(({ deltaLength }) => deltaLength > 0)),
      async ({ runs, start, blocks }) =>
        runs.push({ start, ...(await store(await this.#pool.listChanges(spool, blocks))) }),
      { concurrency: this.#pool.maxThreads },
    ).finally(() => file.close())
    return { base: this.#base.root.toString(), path: this.#path, tensors: patched.map(({ listed }) => listed) }
  }

  /** The tensors whose every block the patch has made, with the right hash, from one tensor of the base. */
  async #patchedTensors(
    manifest: Manifest,
  ): Promise<{ blocks: PatchedBlock[]; listed: ListedChanges['tensors'][0] }[]> {
    const { pieces } = this.patch
    const byFile = new Map<string, { good: Uint8Array; blocks: PatchedBlock[] }>()
    for (const [index, { path }] of pieces[0].body.files.entries()) {
      const file = manifest.file(path)
      if (file !== undefined) byFile.set(path, { good: matchesOf(manifest, file, this.#digests[index]), blocks: [] })
    }
    for (const { body } of pieces.filter(({ body }) => body.blocks.length > 0)) {
      const { path } = pieces[0].body.files[body.file]
      const [{ blocks = [] } = {}, first] = [
        byFile.get(path),
        blockAt(manifest.file(path) as ManifestFile, body.offset),
      ]
      for (const [index, block] of body.blocks.entries()) blocks[first + index] = block
    }
    for (const each of [manifest, this.#base]) await inSlices(each.parse())
    const inBase = new Map<string, TensorLeaves[]>()
    await inSlices(
      forEachSliced(tensorsOf(this.#base), (old) => inBase.set(old.name, [...(inBase.get(old.name) ?? []), old])),
    )
    const patched: { blocks: PatchedBlock[]; listed: ListedChanges['tensors'][0] }[] = []
    const visit = ({ name, file, offset, first, end }: TensorLeaves): void => {
      const made = byFile.get(file)
      if (made === undefined || made.good.subarray(first, end).includes(0)) return
      const blocks = made.blocks.slice(first, end)
      const isSource = (old: TensorLeaves): boolean =>
        old.end - old.first === end - first &&
        blocks.every(({ baseBlock }, at) => baseBlock === old.within.blocks[old.first + at])
      const old = inBase.get(name)?.find(isSource)
      if (old !== undefined)
        patched.push({ blocks, listed: { file, offset, from: { file: old.file, offset: old.offset }, runs: [] } })
    }
    await inSlices(forEachSliced(tensorsOf(manifest), visit))
    return patched
  }
}
