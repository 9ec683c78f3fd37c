import { mkdir } from 'node:fs/promises'
import { TensorSwapError } from '../errors.js'
import { ifPresent, onDisk } from './disk-error.js'
import { removeTemporaries } from './durable.js'
import { FolderLock } from './lock.js'

/**
 * How long to wait for another holder. Two processes that start together each see the other at first, and a holder in
 * another container is known to be dead only once its heartbeat has stopped.
 */
const LOCK_WAIT_MS = { alive: 300, unsure: 12_000 }

/** Makes and locks a folder for the life of a process. It fails soon if another has it, with `busy` as the message. */
export async function lockForSoleUse(
  path: string,
  signal: AbortSignal,
  busy: (holder: string) => string,
): Promise<FolderLock> {
  const lock = new FolderLock(path)
  const givenUp = new AbortController()
  let timer: NodeJS.Timeout | undefined
  const onWait = (holder: string, isSurelyAlive: boolean): void => {
    const error = new TensorSwapError('FOLDER_BUSY', busy(holder))
    timer ??= setTimeout(() => givenUp.abort(error), LOCK_WAIT_MS[isSurelyAlive ? 'alive' : 'unsure'])
  }
  await onDisk(`write to ${path}`, async () => {
    const acquire = async (): Promise<true> => {
      await mkdir(path, { recursive: true, mode: 0o700 })
      await lock.acquire({ signal: AbortSignal.any([signal, givenUp.signal]), timeoutMs: LOCK_WAIT_MS.unsure, onWait })
      return true
    }
    // A holder that leaves takes its folder with it, if nothing is in it.
    if (!(await ifPresent(acquire()))) await acquire()
    await removeTemporaries(path).catch(async (error) => {
      await lock.release()
      throw error
    })
  }).finally(() => clearTimeout(timer))
  return lock
}
