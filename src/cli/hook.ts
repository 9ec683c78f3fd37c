import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { readFile, rm } from 'node:fs/promises'
import { setTimeout as sleep } from 'node:timers/promises'
import { errnoOf, messageOf } from '../errors.js'
import type { Version } from '../index.js'
import { recordPath } from '../peer/backend/disk.js'
import { diskError, ifPresent, onDisk } from '../store/disk-error.js'
import { identityOf, isRunning, type ProcessIdentity } from '../store/machine/process-identity.js'
import { FORMAT, parseRecord } from '../store/record.js'
import type { Run } from './output.js'

const RECHECK_MS = 100
/** Room for a record, which is taken before the program starts so that a full disk cannot leave it unrecorded. */
const RECORD_BYTES = 1024
const NOT_STARTED: Record<string, string | undefined> = {
  ENOENT: 'was not found (it is one program, with no shell)',
  EACCES: 'is not executable (a script needs chmod +x)',
}

/** Runs `follow --exec` programs. Each is recorded in the folder while it lasts, since it outlives a follower that is killed. */
export class Hook {
  readonly #path: string
  readonly #run: Run
  #orphan: (ProcessIdentity & { version?: number }) | undefined

  constructor(dir: string, run: Run) {
    this.#path = recordPath(dir, 'exec.json')
    this.#run = run
  }

  /** Call it once the folder is locked. Resolves to the version that an earlier follower's program still has. */
  async inherit(): Promise<number | undefined> {
    const text = await onDisk(`read ${this.#path}`, () => ifPresent(readFile(this.#path, 'utf8')))
    const record = text && /^\{.*\} *\n$/.test(text) ? parseRecord(text, this.#path) : {}
    if (isRunning(record)) this.#orphan = record
    else await this.#forget()
    return this.#orphan?.version
  }

  /** Waits, unless interrupted, for an earlier follower's program to end. */
  async outlastOrphan(): Promise<void> {
    const [orphan, { output, signal }] = [this.#orphan, this.#run]
    if (orphan === undefined) return
    output.warn(`waiting for process ${orphan.pid}, an earlier follower's --exec for version ${orphan.version}`)
    while (!signal.aborted && isRunning(orphan)) await sleep(RECHECK_MS)
    if (!signal.aborted) await this.#forget()
  }

  /** Resolves to whether the program succeeded. Its output goes to standard error, which leaves ours to results. */
  async run(program: string, { path, version }: Version): Promise<boolean> {
    const { output, signal } = this.#run
    this.#record('', 'w')
    const child = spawn(program, [path, String(version)], { stdio: ['ignore', 2, 2], env: usersEnvironment() })
    if (child.pid) this.#record(JSON.stringify({ format: FORMAT, ...identityOf(child.pid), version }), 'r+')
    const stop = (): void => void child.kill('SIGTERM')
    signal.addEventListener('abort', stop)
    const problem = await once(child, 'exit').then(
      ([code, killer]) => (code === 0 ? undefined : killer ? `was ended by ${killer}` : `exited with ${code}`),
      (error) => NOT_STARTED[errnoOf(error) ?? ''] ?? messageOf(error),
    )
    signal.removeEventListener('abort', stop)
    // A record that stays names a process that has gone, and so misleads nobody.
    await this.#forget().catch((error) => output.warn(messageOf(error)))
    if (problem !== undefined) output.warn(`--exec failed for version ${version}: ${program} ${problem}`)
    output.result({ event: 'exec', version, ok: problem === undefined })
    return problem === undefined
  }

  /** Writes the record at once. It needs no sync, because a power cut ends the program too. */
  #record(text: string, flag: 'w' | 'r+'): void {
    try {
      writeFileSync(this.#path, `${text.padEnd(RECORD_BYTES - 1)}\n`, { flag })
    } catch (error) {
      throw diskError(error, `write ${this.#path}`)
    }
  }

  #forget(): Promise<void> {
    return onDisk(`remove ${this.#path}`, () => rm(this.#path, { force: true }))
  }
}

/** The wheel's launcher keeps NODE_OPTIONS from its own Node. The user's program may be what they are meant for. */
function usersEnvironment(): NodeJS.ProcessEnv {
  const { WITHHELD_NODE_OPTIONS, ...env } = process.env
  return WITHHELD_NODE_OPTIONS === undefined ? env : { ...env, NODE_OPTIONS: WITHHELD_NODE_OPTIONS }
}
