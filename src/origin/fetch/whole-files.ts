import { stat } from 'node:fs/promises'
import { join } from 'node:path'
import { blockLengths } from '../../dag/cut.js'
import type { ManifestFile } from '../../dag/manifest.js'
import type { FileLayout } from '../../store/blocks/holding.js'
import { onDisk } from '../../store/disk-error.js'
import { pMapDrained } from '../../store/file-batches.js'
import { readFileHeads } from '../../store/source/file-heads.js'
import { hashFiles } from '../../store/source/source.js'
import type { SourceFile } from '../../store/source/source-file.js'
import { stampOf } from '../../store/stamp.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'

/** Where the blocks of these files lie, now that they have their names in `dir`. */
export function layoutsIn(dir: string, files: ManifestFile[]): Promise<FileLayout[]> {
  return onDisk(`read ${dir}`, () =>
    pMapDrained(files, async ({ path: name, blocks, offsets }) => {
      const path = join(dir, name)
      return { file: { name, path, stamp: stampOf(await stat(path, { bigint: true })) }, blocks, offsets }
    }),
  )
}

/** Gives a provisional swarm the hashes of files that are right already, and returns where their blocks lie. */
export async function vouchForWhole(
  provisional: Provisional,
  files: SourceFile[],
  options: Parameters<typeof hashFiles>[1],
): Promise<FileLayout[]> {
  const { manifest, vouchers } = provisional
  const heads = await readFileHeads(files.filter(({ name }) => manifest.file(name) !== undefined))
  return (await hashFiles(heads, options)).flatMap(({ path: name, parts, digests }, index) => {
    const { offsets, ...cut } = manifest.file(name) as ManifestFile
    const [blocks, lengths] = [[...cut.blocks], blockLengths(parts)]
    const isSameCut =
      lengths.length === blocks.length && blocks.every((each, at) => manifest.lengths[each] === lengths[at])
    if (!isSameCut || provisional.apply(vouchers.found(blocks, digests)).length < blocks.length) return []
    provisional.finishFile(name, blocks, true)
    return [{ file: { name, path: heads[index].path, stamp: heads[index].stamp }, blocks, offsets }]
  })
}
