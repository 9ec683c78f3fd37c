// A second add of a model takes the first one's picks along, so that the job which replaces it loses nothing.
import { isDeepStrictEqual } from 'node:util'
import { TensorSwapError } from '../../errors.js'
import type { JobRecord } from '../lists.js'
import type { ModelPick, Order } from '../messages.js'

type PickingOrder = Order & { kind: 'fetch' | 'hub' }

function pickOf({ include, exclude, tensors, layers }: ModelPick): ModelPick {
  const unique = (globs: ModelPick['include']): string[] | undefined =>
    globs?.length ? [...new Set(globs)] : undefined
  return { include: unique(include), exclude: unique(exclude), tensors, layers }
}

export function isOfFiles({ tensors, layers }: ModelPick): boolean {
  return tensors === undefined && layers === undefined
}

export function isOfAll(pick: ModelPick): boolean {
  return isOfFiles(pick) && !pick.include?.length && !pick.exclude?.length
}

/** The order's own pick, and then those that it has taken along. */
export function picksOf(order: PickingOrder): ModelPick[] {
  return [order, ...(order.also ?? [])].map(pickOf)
}

/** `earlier` are the jobs of the same model that the order's job is to replace. */
export function withPicksOf<Picking extends PickingOrder>(order: Picking, earlier: JobRecord[]): Picking {
  // The default pick of a repo leaves out duplicate weights, so only a root has a pick that covers all others.
  if (order.kind === 'fetch' && isOfAll(order)) return { ...order, also: undefined }
  const picks: ModelPick[] = []
  const isNew = (pick: ModelPick): boolean => !picks.some((other) => isDeepStrictEqual(pick, other))
  for (const pick of picksOf(order)) if (isNew(pick)) picks.push(pick)
  for (const { order: other, name, root } of earlier) {
    const more = other.kind === 'share' ? [] : picksOf(other).filter(isNew)
    if (more.length > 0 && order.public && !other.public && !isOfAll(order)) {
      const problem = `other files of ${name ?? root} were added there without --public, and would become public too`
      throw new TensorSwapError('BAD_ARGUMENT', `${problem}; rm it first, or choose another folder with -o`)
    }
    picks.push(...more)
  }
  return { ...order, also: picks.length > 1 ? picks.slice(1) : undefined }
}
