import { setTimeout as sleep } from 'node:timers/promises'
import { createHolding, type FileLayout, newModelId, tableOf } from '../store/blocks/holding.js'
import type { OlderVersion } from '../store/fetched/older.js'
import { blockMap } from '../store/fetched/previous.js'
import { type Base, baseKeyOf } from './bases.js'
import type { Content } from './content.js'
import type { Swarm } from './swarm.js'

/** The first wants wait this long to learn who has the base. */
const ANSWER_MS = 1000

/** Where an older version has blocks of this one. */
export function reusableIn({ manifest, layouts }: OlderVersion, content: Content): FileLayout[] {
  const toNew = blockMap(manifest, content.manifest)
  return layouts.map((layout) => ({ ...layout, blocks: Array.from(layout.blocks, toNew) }))
}

/**
 * Has the swarm ask for deltas against an older version, and make them for others who have it, until the returned
 * function is called. A swarm has one base at a time, and a later one takes the place of an earlier.
 */
export async function useBase(swarm: Swarm, content: Content, older: OlderVersion): Promise<() => Promise<void>> {
  const { pool, bases, teamSecret } = swarm.context
  const { manifest, layouts, baseKey } = older
  const team = teamSecret(manifest.root)
  const keys = [baseKey, team && baseKeyOf(team, manifest.root)].filter((key) => key !== undefined)
  if (keys.length === 0) return async () => {}
  const table = tableOf(manifest, newModelId())
  const holding = createHolding(table, 'old', layouts)
  await pool.addModel(table)
  await pool.addHolding(holding)
  const base: Base = { manifest, keys, holding: () => (bases.has(base) ? holding : undefined) }
  const announce = (current: Base | undefined): Promise<unknown> => {
    content.fetcher.base = current
    return Promise.all(
      [...swarm.neighbours].map(({ coding, session }) => Promise.race([coding.offer(current), session.stream.gone])),
    )
  }
  bases.add(base)
  Atomics.store(content.model.base, 0, holding.id)
  await Promise.race([announce(base), sleep(ANSWER_MS, undefined, { ref: false })])
  for (const neighbour of swarm.neighbours) neighbour.rate()
  base.drop = async () => {
    if (!bases.delete(base)) return
    if (content.fetcher.base === base) void announce(undefined)
    await pool.dropHolding(holding.id)
    await pool.dropModel(table.id)
  }
  return base.drop
}
