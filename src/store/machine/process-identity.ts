import { readFileSync, readlinkSync } from 'node:fs'
import { hostname } from 'node:os'
import { errnoOf } from '../../errors.js'

/** What a lock or a record stores about a process, to tell later whether it still runs. */
export interface ProcessIdentity {
  host?: string
  pid?: number
  /** The boot and the pid namespace in which the pid is valid. */
  space?: string
  /** Its start time, which tells it from a later process with the same pid. */
  started?: string
}

let knownSpace: string | undefined

/** It is kept once it has been read, so that a passing lack of descriptors cannot change the answer later. */
function processSpace(): string {
  try {
    knownSpace ??= `${readFileSync('/proc/sys/kernel/random/boot_id', 'utf8').trim()} ${readlinkSync('/proc/self/ns/pid')}`
    return knownSpace
  } catch {
    return hostname()
  }
}

/** Undefined if the process is gone or a zombie, and empty if it runs but the system does not say since when. */
function startOf(pid: number): string | undefined {
  try {
    const fields = readFileSync(`/proc/${pid}/stat`, 'utf8')
      .replace(/^.*\) /s, '')
      .split(' ')
    return fields[0] === 'Z' ? undefined : fields[19]
  } catch {
    try {
      process.kill(pid, 0)
      return ''
    } catch (error) {
      return errnoOf(error) === 'EPERM' ? '' : undefined
    }
  }
}

export function identityOf(pid: number): ProcessIdentity {
  return { host: hostname(), pid, space: processSpace(), started: startOf(pid) }
}

/** Undefined if it cannot be seen from here, as on another host or in another container. */
export function isRunning({ pid, space, started }: ProcessIdentity): boolean | undefined {
  if (space !== processSpace() || !Number.isInteger(pid)) return undefined
  const now = startOf(pid as number)
  // Either side may have failed to read the start time, and a live process must not be taken for dead then.
  return now !== undefined && (now === '' || started === '' || now === started)
}
