// The stored list of a daemon's pulls. Eviction deletes what it names, so its form is checked as a request's is.
import { randomBytes } from 'node:crypto'
import { isAbsolute } from 'node:path'
import { checkPath } from '../../dag/names.js'
import { messageOf, TensorSwapError } from '../../errors.js'
import { hasValidTimes, isHex, isWellFormed, type PullRecord } from '../../peer/backend/catalog.js'
import { parseOriginName } from '../../peer/backend/inputs.js'
import type { RecordFile } from '../../store/record-file.js'
import { checkFields } from '../request.js'

const OWNER_DIGITS = 8

export interface PullList {
  /** A random name for this daemon's partial files. */
  owner: string
  pulls: PullRecord[]
}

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

export async function readPulls(file: RecordFile): Promise<PullList> {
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
