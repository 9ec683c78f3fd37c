// What must hold of files, failures and rounds. Nothing here uses the product's code to judge it.
import { lstatSync, readdirSync, readFileSync, readlinkSync } from 'node:fs'
import { join } from 'node:path'

/** The codes that any fault, or a busy machine, may cause, and those that need one kind of fault. */
const ALWAYS = /^(UNREACHABLE|TIMEOUT|REFUSED|DROPPED|COORDINATOR_LOST|ROUND_OUTCOME_UNKNOWN|NO_QUORUM|WORKER_LOST)$/
const CAUSES = {
  DISK_FULL: ['disk'],
  BAD_BLOCK: ['lie', 'tamper'],
  BAD_CHECKSUM: ['vouch'],
  BAD_MANIFEST: ['lie'],
  IO_ERROR: ['emfile'],
  SOURCE_CHANGED: ['tamper', 'change'],
}

/** Undefined if a file or a process goes while it is being read. */
export function ifPresent(read) {
  try {
    return read()
  } catch (error) {
    if (!['ENOENT', 'ENOTDIR', 'ESRCH', 'EINVAL'].includes(error.code)) throw error
  }
}

/** Everything but folders, through no link. */
export function filesUnder(dir) {
  return readdirSync(dir, { withFileTypes: true }).flatMap((entry) =>
    entry.isDirectory() ? filesUnder(join(dir, entry.name)).map((path) => `${entry.name}/${path}`) : entry.name,
  )
}

export function checkFailure(name, { event, code, message } = {}, { faults }, status = 1) {
  if (status !== 1 || event !== 'error') throw new Error(`${name} ended with ${status} and no named error`)
  if (!ALWAYS.test(code) && !faults.some(({ kind }) => CAUSES[code]?.includes(kind)))
    throw new Error(`${name} failed with ${code}, which no fault explains: ${message}`)
}

/** `model` maps each path to its bytes. */
export function checkWhole(dir, model) {
  for (const [path, bytes] of model) {
    if (!ifPresent(() => readFileSync(join(dir, path)))?.equals(bytes))
      throw new Error(`wrong bytes: ${join(dir, path)} is missing or unlike its source`)
  }
}

/** Which of the models a folder holds in full. A mix of two is as wrong as any other bytes. */
export function versionIn(dir, models) {
  const holds = ([path, bytes]) => ifPresent(() => readFileSync(join(dir, path)))?.equals(bytes)
  const version = models.findIndex((model) => [...model].every(holds))
  if (version < 0) throw new Error(`wrong bytes: ${dir} holds no whole version`)
  return version
}

/** Each of `results` has the `version` that a member fetched, and the `root` that it reported. */
export function checkOneRootEach(results) {
  for (const a of results) {
    const b = results.find(({ version, root }) => (version === a.version) !== (root === a.root))
    if (b) throw new Error(`wrong root: ${a.root} for version ${a.version}, and ${b.root} for version ${b.version}`)
  }
}

/** Each of the user's files must be where the user put it, or have been moved aside. Gives the places of those that were. */
export function checkKept(dir, files) {
  const aside = join(dir, '.tensorswap/moved-aside')
  return [...files].flatMap(([path, bytes]) => {
    const holds = (place) => ifPresent(() => readFileSync(place))?.equals(bytes)
    // A file only ever moves from the first place to the second, so one that moves meanwhile is found.
    if (holds(join(dir, path))) return []
    const place = (ifPresent(() => readdirSync(aside)) ?? []).map((name) => join(aside, name, path)).find(holds)
    if (place === undefined) throw new Error(`lost: the user's ${join(dir, path)}`)
    return place
  })
}

/** No fault changes a source, so whoever serves one may withdraw nothing. */
export function checkNothingWithdrawn(name, output) {
  const [line] = /^.*no longer offered.*$/m.exec(output) ?? []
  if (line !== undefined) throw new Error(`${name} withdrew a file that is unchanged: ${line}`)
}

/** Gives a function that tells whether a file is new or changed since it was last asked about. */
function changes() {
  const stamps = new Map()
  return (path) => {
    const stats = lstatSync(path, { bigint: true, throwIfNoEntry: false })
    const [before, now] = [stamps.get(path), stats && `${stats.ino} ${stats.ctimeNs} ${stats.size}`]
    stamps.set(path, now)
    return now !== before
  }
}

/** Gives a check that each file under a final name is whole, as one of the models has it. */
export function watchNames(dir, models) {
  const hasChanged = changes()
  const paths = new Set(models.flatMap((model) => [...model.keys()]))
  return () => {
    for (const path of paths) {
      const bytes = hasChanged(join(dir, path)) && ifPresent(() => readFileSync(join(dir, path)))
      if (bytes && !models.some((model) => model.get(path)?.equals(bytes)))
        throw new Error(`wrong bytes: ${join(dir, path)} has its final name, and is partial or wrong`)
    }
  }
}

/** Gives a check that `current` leads to a whole model, and never to an earlier one. It returns the model's step. */
export function watchCurrent(dir, models) {
  const hasChanged = changes()
  const target = () => ifPresent(() => readlinkSync(join(dir, 'current')))
  let last = { number: 0, step: -1 }
  return () => {
    const link = target()
    if (link === undefined && last.number > 0) throw new Error(`${dir}/current has gone`)
    if (link === undefined) return -1
    const [path, number] = [join(dir, link), Number(link.split('/').at(-1))]
    let step
    try {
      step = Number(readFileSync(join(path, 'step')))
      checkWhole(
        path,
        new Map([...models[step]].filter(([name]) => hasChanged(join(path, name)) || number !== last.number)),
      )
    } catch (error) {
      // A version may be pruned once the link has moved on.
      if (target() === link) throw error
      return last.step
    }
    if (number < last.number || step < last.step)
      throw new Error(`${dir}/current went back from version ${last.number} to ${number}`)
    last = { number, step }
    return step
  }
}

/** What docs/formats/storage.md says that a finished `get` leaves. */
export function fetchedFiles(dir, model, root) {
  return [...model.keys(), '.tensorswap/state.json', `.tensorswap/${root}.car`].map((path) => `${dir}/${path}`)
}

/** `allowed` holds paths and patterns. */
export function checkNothingElse(dir, allowed) {
  const isAllowed = (path) => allowed.some((each) => (each instanceof RegExp ? each.test(path) : each === path))
  const left = filesUnder(dir).filter((path) => !isAllowed(path))
  if (left.length > 0) throw new Error(`left behind in ${dir}: ${left.join(', ')}`)
}

export const HOME_FILES = /^home\/(identity\.json|secrets\/[0-9a-f]+\.json|hashes\/[0-9a-f]+)$/

/** `reports` are the `round` events of all workers. A group that starts afresh has another `lineage`. */
export function checkRounds(reports) {
  const first = new Map()
  for (const { id, lineage, round, expectedRound, contributors, digest, state, error, tolerance } of reports) {
    const outcome = `the bits ${digest} and the state ${state} from ${contributors}`
    const key = `${lineage} ${round}`
    if (!first.has(key)) first.set(key, outcome)
    if (first.get(key) !== outcome) throw new Error(`round ${round} gave both ${first.get(key)} and ${outcome}`)
    if (round !== expectedRound) throw new Error(`${id} committed round ${round} in place of ${expectedRound}`)
    if (!contributors.includes(id)) throw new Error(`${id} committed round ${round} without counting in it`)
    if (typeof error !== 'number' || error > tolerance)
      throw new Error(`wrong sum: round ${round} is ${error} off at ${id}`)
  }
}
