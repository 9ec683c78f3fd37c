import { setTimeout as sleep } from 'node:timers/promises'
import type { CID } from 'multiformats/cid'
import { blockMap } from '../store/blocks/borrow.js'
import { createHolding, type FileLayout, newModelId, tableOf } from '../store/blocks/holding.js'
import type { BaseVersion } from '../store/fetched/base-version.js'
import type { WorkerPool } from '../worker/pool.js'
import { type Base, baseKeyOf } from './bases.js'
import type { Content } from './content.js'
import type { ModelSessions } from './model-sessions.js'

/** The first wants wait this long to learn who has the base. */
const ANSWER_MS = 1000

/** Where an older version has blocks of this one. */
export function reusableIn({ manifest, layouts }: BaseVersion, content: Content): FileLayout[] {
  const toNew = blockMap(manifest, content.manifest)
  return layouts.map((layout) => ({ ...layout, blocks: Array.from(layout.blocks, toNew) }))
}

export interface BaseOptions {
  pool: WorkerPool
  bases: Set<Base>
  sessions: ModelSessions
  teamSecret(root: CID): Uint8Array | undefined
}

/**
 * Has the swarm ask for deltas against an older version, and make them for others who have it, until the returned
 * function is called. A swarm has one base at a time, and a later one takes the place of an earlier.
 */
export async function useBase(
  options: BaseOptions,
  content: Content,
  older: BaseVersion,
): Promise<() => Promise<void>> {
  const { pool, bases, sessions, teamSecret } = options
  const { manifest, layouts, baseKey } = older
  const team = teamSecret(manifest.root)
  const keys = [baseKey, team && baseKeyOf(team, manifest.root)].filter((key) => key !== undefined)
  if (keys.length === 0) return async () => {}
  const table = tableOf(manifest, newModelId())
  const holding = createHolding(table, 'old', layouts)
  await pool.addModel(table)
  await pool.addHolding(holding)
  const base: Base = { manifest, keys, holding: () => (bases.has(base) ? holding : undefined) }
  const announce = (current: Base | undefined): Promise<void> => {
    content.fetcher.base = current
    return sessions.offerBase(current)
  }
  bases.add(base)
  Atomics.store(content.model.base, 0, holding.id)
  await Promise.race([announce(base), sleep(ANSWER_MS, undefined, { ref: false })])
  sessions.rate()
  base.drop = async () => {
    if (!bases.delete(base)) return
    if (content.fetcher.base === base) void announce(undefined)
    await pool.dropHolding(holding.id)
    await pool.dropModel(table.id)
  }
  return base.drop
}
