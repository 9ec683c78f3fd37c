// The errors of a worker that is not, or is no longer, a member.
import { TensorSwapError } from '../errors.js'

export function notSynced(): TensorSwapError {
  const message = 'the group had begun when this worker joined, so it must call syncState before allReduce'
  return new TensorSwapError('BAD_ARGUMENT', message)
}

export function left(): TensorSwapError {
  return new TensorSwapError('CLOSED', 'this worker has left the group')
}

export function dropped(reason: string): TensorSwapError {
  return new TensorSwapError('DROPPED', `this worker was dropped from the group; join and sync again: ${reason}`)
}

export function misfit(code: 'SHAPE_MISMATCH' | 'CLOSED', reason: string): TensorSwapError {
  return new TensorSwapError(code, `this worker does not fit the group that it joined, and has left it: ${reason}`)
}
