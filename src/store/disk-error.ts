import { errnoOf, messageOf, TensorSwapError } from '../errors.js'

/** Says in plain words why `doing` (such as `write a.bin`) failed. An error of ours passes through. */
export function diskError(error: unknown, doing: string): TensorSwapError {
  if (error instanceof TensorSwapError) return error
  const options = { cause: error }
  switch (errnoOf(error)) {
    case 'ENOSPC':
      return new TensorSwapError(
        'DISK_FULL',
        `cannot ${doing}: the disk is full; free some space and try again`,
        options,
      )
    case 'EDQUOT':
      return new TensorSwapError('DISK_FULL', `cannot ${doing}: the disk quota is used up`, options)
    case 'EFBIG':
      return new TensorSwapError('DISK_FULL', `cannot ${doing}: it is larger than a file may be here`, options)
    case 'EACCES':
    case 'EPERM':
      return new TensorSwapError('PERMISSION_DENIED', `cannot ${doing}: permission denied`, options)
    case 'EROFS':
      return new TensorSwapError('PERMISSION_DENIED', `cannot ${doing}: the file system is read-only`, options)
    case 'EMFILE':
    case 'ENFILE':
      return new TensorSwapError(
        'IO_ERROR',
        `cannot ${doing}: too many files are open (${errnoOf(error)}); try again, or raise the limit with ulimit -n`,
        options,
      )
    case 'ENOENT':
      return new TensorSwapError('NOT_FOUND', `cannot ${doing}: no such file or folder`, options)
    case 'ENOTDIR':
    case 'EEXIST':
      return new TensorSwapError('BAD_PATH', `cannot ${doing}: a file stands where a folder is needed`, options)
    case 'EISDIR':
      return new TensorSwapError('BAD_PATH', `cannot ${doing}: it is a folder`, options)
    default:
      return new TensorSwapError('IO_ERROR', `cannot ${doing}: ${messageOf(error)}`, options)
  }
}

export function changedMeanwhile(path: string): TensorSwapError {
  return new TensorSwapError('SOURCE_CHANGED', `another program changed ${path} during the fetch; run it again`)
}

export async function onDisk<Result>(doing: string, action: () => Promise<Result>): Promise<Result> {
  try {
    return await action()
  } catch (error) {
    throw diskError(error, doing)
  }
}

/** Gives undefined in place of the error that says a path is not there. */
export async function ifPresent<Result>(action: Promise<Result>): Promise<Result | undefined> {
  try {
    return await action
  } catch (error) {
    if (errnoOf(error) === 'ENOENT' || errnoOf(error) === 'ENOTDIR') return undefined
    throw error
  }
}
