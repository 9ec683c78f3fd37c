import pMap, { pMapSkip } from 'p-map'

/** How many files are opened, checked or synced at once. */
export const FILES_AT_ONCE = 16

/**
 * `pMap` for actions that write, or that use the worker threads. `pMap` rejects while other actions still run, and
 * those would race with the caller's cleanup. This starts no action after the first failure, and throws that failure
 * once the running ones have ended.
 */
export async function pMapDrained<Item, Result>(
  items: Iterable<Item>,
  action: (item: Item, index: number) => Promise<Result>,
  options = { concurrency: FILES_AT_ONCE },
): Promise<Result[]> {
  const errors: unknown[] = []
  const unlessFailed = async (item: Item, index: number): Promise<Result | typeof pMapSkip> => {
    try {
      if (errors.length === 0) return await action(item, index)
    } catch (error) {
      errors.push(error)
    }
    return pMapSkip
  }
  const results = await pMap(items, unlessFailed, options)
  if (errors.length > 0) throw errors[0]
  return results as Result[]
}
