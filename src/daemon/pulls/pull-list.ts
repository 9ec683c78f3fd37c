// The stored list of a daemon's pulls. Eviction deletes what it names, so its form is checked as a request's is.
import { randomBytes } from 'node:crypto'
import { isAbsolute, join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { checkPath } from '../../dag/names.js'
import { messageOf, TensorSwapError } from '../../errors.js'
import { hasValidTimes, isHex, isWellFormed, type PullRecord } from '../../peer/backend/catalog.js'
import { parseOriginName } from '../../peer/backend/inputs.js'
import { RecordFile } from '../../store/record-file.js'
import { RetriedTask } from '../../store/retried-task.js'
import type { Log } from '../log.js'
import { checkFields } from '../request.js'

const OWNER_DIGITS = 8
/** A write takes time for every file, so one that may wait does so for this long, and a millisecond more for each. */
const SOON_MS = 250

function checkPull(record: PullRecord): void {
  checkFields(record, ['repo', 'askedAs', 'commit', 'cache?'])
  const { repo, askedAs, commit, cache, names, files } = record
  for (const name of [repo, askedAs])
    if (parseOriginName(`hf://${name}`).repo !== name) throw new Error('a repo has a name that no model has')
  if (!isHex(commit, 40)) throw new Error('a commit is malformed')
  if (cache !== undefined && !isAbsolute(cache)) throw new Error('a cache has no absolute path')
  for (const name of names) {
    checkFields(name, ['repo', 'ref?'])
    if (!hasValidTimes({ ...name, commit })) throw new Error('a name has no time')
  }
  for (const file of files) {
    checkPath(file.path)
    if (!isWellFormed(file) || !['partial', 'fetched', 'found'].includes(file.state))
      throw new Error('a file is malformed')
  }
}

async function readPulls(file: RecordFile): Promise<{ owner: string; pulls: PullRecord[] }> {
  const { owner, pulls } = (await file.read()) ?? { owner: randomBytes(OWNER_DIGITS / 2).toString('hex'), pulls: [] }
  try {
    if (!Array.isArray(pulls) || !isHex(owner, OWNER_DIGITS)) throw new Error('it lists no pulls')
    for (const record of pulls) checkPull(record ?? {})
    return { owner, pulls }
  } catch (error) {
    const advice = 'move it away, and delete the folder hub beside it'
    throw new TensorSwapError('DAMAGED', `${file.path} is damaged: ${messageOf(error)}; ${advice}`)
  }
}

export class PullList {
  /** A random name for this daemon's partial files. */
  owner = ''
  readonly #file: RecordFile
  readonly #records: () => PullRecord[]
  readonly #storing: RetriedTask
  readonly #stopped = new AbortController()
  #next: Promise<void> | undefined
  #soon: Promise<boolean> | undefined

  constructor(folder: string, records: () => PullRecord[], log: Log) {
    this.#file = new RecordFile(join(folder, 'pulls.json'))
    this.#records = records
    this.#storing = new RetriedTask(
      () => this.store(),
      ({ code, message }) => log('warning', `${message}; it is tried again later`, { code }),
    )
  }

  async read(): Promise<PullRecord[]> {
    const { owner, pulls } = await readPulls(this.#file)
    this.owner = owner
    return pulls
  }

  /** Calls share the write that has yet to begin. */
  store(): Promise<void> {
    this.#next ??= this.#file.store(() => {
      this.#next = undefined
      return { owner: this.owner, pulls: this.#records().filter(({ files }) => files.length > 0) }
    })
    return this.#next
  }

  /** Resolves to whether it is stored. A failure is logged and retried. */
  storeOrRetry(): Promise<boolean> {
    return this.store().then(
      () => true,
      () => this.#storing.run().then(() => false),
    )
  }

  storeSoon(): Promise<boolean> {
    this.#soon ??= (async () => {
      const waitMs = this.#records().reduce((sum, { files }) => sum + files.length, SOON_MS)
      await sleep(waitMs, undefined, { signal: this.#stopped.signal, ref: false }).catch(() => {})
      this.#soon = undefined
      return this.storeOrRetry()
    })()
    return this.#soon
  }

  async stop(): Promise<void> {
    this.#stopped.abort()
    await this.#soon
    if (this.#storing.isOverdue) await this.#storing.run()
    await this.#storing.stop()
    await this.#file.settled()
  }
}
