// Finds one model's blocks in the files of another.
import { DIGEST_BYTES } from '../../dag/cut.js'
import { digestIndexOf } from '../../dag/digest-index.js'
import type { Manifest } from '../../dag/manifest.js'
import type { FileLayout, Holding } from './holding.js'

/** Maps the blocks of one manifest to those of another, or to -1. */
export function blockMap(from: Manifest, to: Manifest): (block: number) => number {
  if (from === to) return (block) => block
  const index = digestIndexOf(to)
  return (block) => index.find(from.digests, block * DIGEST_BYTES) ?? -1
}

/** Where a holding's blocks lie, under the numbers that `toNew` gives them in another table, or -1. */
export function borrowedLayouts(holding: Holding, toNew: (block: number) => number): FileLayout[] {
  const layouts = holding.files.map((file) => ({ file, blocks: [] as number[], offsets: [] as number[] }))
  for (let block = 0; block < holding.has.length; block++) {
    const renumbered = holding.has[block] ? toNew(block) : -1
    if (renumbered < 0) continue
    const place = holding.firstPlace[block]
    layouts[holding.placeFile[place]].blocks.push(renumbered)
    layouts[holding.placeFile[place]].offsets.push(holding.placeOffset[place])
  }
  return layouts.filter(({ blocks }) => blocks.length > 0)
}
