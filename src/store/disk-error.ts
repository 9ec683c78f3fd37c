import { type ErrorCode, errnoOf, messageOf, TensorSwapError } from '../errors.js'

/** The code and the plain words for each of the system's errors that has any. */
const CAUSES: Partial<Record<string, [ErrorCode, string]>> = {
  ENOSPC: ['DISK_FULL', 'the disk is full; free some space and try again'],
  EDQUOT: ['DISK_FULL', 'the disk quota is used up'],
  EFBIG: ['DISK_FULL', 'it is larger than a file may be here'],
  EACCES: ['PERMISSION_DENIED', 'permission denied'],
  EPERM: ['PERMISSION_DENIED', 'permission denied'],
  EROFS: ['PERMISSION_DENIED', 'the file system is read-only'],
  EMFILE: ['IO_ERROR', 'too many files are open (EMFILE); try again, or raise the limit with ulimit -n'],
  ENFILE: ['IO_ERROR', 'too many files are open (ENFILE); try again, or raise the limit with ulimit -n'],
  ENOENT: ['NOT_FOUND', 'no such file or folder'],
  ENOTDIR: ['BAD_PATH', 'a file stands where a folder is needed'],
  EEXIST: ['BAD_PATH', 'a file stands where a folder is needed'],
  EISDIR: ['BAD_PATH', 'it is a folder'],
}

/** Says in plain words why `doing` (such as `write a.bin`) failed. An error of ours passes through. */
export function diskError(error: unknown, doing: string): TensorSwapError {
  if (error instanceof TensorSwapError) return error
  const [code, cause] = CAUSES[errnoOf(error) ?? ''] ?? ['IO_ERROR', messageOf(error)]
  return new TensorSwapError(code, `cannot ${doing}: ${cause}`, { cause: error })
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
