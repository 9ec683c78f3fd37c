// The errors of a worker that is not, or is no longer, a member.
import { TensorSwapError } from '../errors.js'
import type { Drop } from './record/record.js'
import type { Place } from './sites/site.js'

export function notSynced(): TensorSwapError {
  const message =
    'the group had begun when this worker joined, so it must call syncState before allReduce or any other round'
  return new TensorSwapError('BAD_ARGUMENT', message)
}

export function left(): TensorSwapError {
  return new TensorSwapError('CLOSED', 'this worker has left the group')
}

export function coordinatorLost(reason: string): TensorSwapError {
  return new TensorSwapError('COORDINATOR_LOST', `the group's coordinator was lost: ${reason}`)
}

/** The error of a seat whose site a record has taken out. */
export function removed(drop: Drop | undefined, { shards }: Place): TensorSwapError {
  const reason = drop?.reason ?? "the group's record no longer lists it"
  if (drop?.isMisfit) return misfit('CLOSED', reason)
  if (drop?.code) return new TensorSwapError(drop.code, reason)
  return dropped(reason, shards === 1 ? 'this worker' : "this worker's site")
}

export function dropped(reason: string, subject = 'this worker'): TensorSwapError {
  return new TensorSwapError('DROPPED', `${subject} was dropped from the group; join and sync again: ${reason}`)
}

export function misfit(code: 'SHAPE_MISMATCH' | 'CLOSED', reason: string): TensorSwapError {
  return new TensorSwapError(code, `this worker does not fit the group that it joined, and has left it: ${reason}`)
}
