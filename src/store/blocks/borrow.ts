import type { FileLayout, Holding } from './holding.js'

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
