// Which files of a root an order takes. A catalog entry must say so, since it names this daemon as their holder.
import { type CatalogEntry, entryJson } from '../peer/backend/catalog.js'
import { pathFilter } from '../store/glob.js'
import { isOfAll, isOfFiles, picksOf } from './adds/picks.js'
import type { JobRecord } from './lists.js'
import type { Order } from './messages.js'

/** Tests whether the order takes a file of its root as it is. A pick of tensors writes files of its own. */
export function takenBy(order: Order): (path: string) => boolean {
  if (order.kind === 'share') return () => true
  const filters = picksOf(order).filter(isOfFiles).map(pathFilter)
  return (path) => filters.some((passes) => passes(path))
}

/** Whether the job has, or is getting, that file of its root. With no path, whether it takes all of the root. */
export function takes({ order, entries }: JobRecord, path?: string): boolean {
  if (order.kind === 'share') return true
  if (order.kind === 'hub') {
    // The pick is not in such an order, but it is in the entry that has been made for it.
    if (entries === undefined) return false
    const { lacks = [] }: CatalogEntry = JSON.parse(entryJson(entries[0]))
    return path === undefined ? lacks.length === 0 : !lacks.includes(path)
  }
  if (path !== undefined) return takenBy(order)(path)
  return picksOf(order).some(isOfAll)
}
