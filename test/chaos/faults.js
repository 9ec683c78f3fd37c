import {
  appendFileSync,
  closeSync,
  openSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
  writeSync,
} from 'node:fs'
import { join } from 'node:path'
import { seededBytes } from '../support/random.js'
import { ifPresent } from './oracles.js'
import { diceOf, ORIGIN_FAULTS } from './plan.js'
import { run } from './stage.js'

/** So much between two looks is more than pings and handshakes. */
const FLOWING_BYTES = 8192
const FLIP_EVERY_BYTES = 200_000
/** The user saves over this file of the model: a new file in a first fetch, and an edit in an upgrade. */
export const CONTESTED = 'tuned.safetensors'
/** Where a host's Hub cache has the model, on its disk. */
export const REPO_FOLDER = 'hf/hub/models--org--model'

/** Drops what matches, and returns a healer that tells whether anything did. */
function drop({ prefix }, table, rules) {
  const chains = Object.entries(rules).map(
    ([hook, match]) => `chain ${hook} { type filter hook ${hook} priority 0; ${match} counter drop; };`,
  )
  run([...prefix, 'nft', '-f', '-'], `table ip ${table} { ${chains.join(' ')} }\n`)
  return () => {
    const [listing] = ['list', 'delete'].map((verb) => run([...prefix, 'nft', verb, 'table', 'ip', table]))
    return /packets [1-9]/.test(listing)
  }
}

/** The unfinished files anywhere on a host. */
function partsOn({ disk }) {
  const list = (dir) => (ifPresent(() => readdirSync(dir)) ?? []).map((name) => join(dir, name))
  const folders = [join(disk, 'out'), ...list(join(disk, 'out/versions'))]
  const blobs = list(join(disk, REPO_FOLDER, 'blobs')).filter((path) => path.includes('.incomplete'))
  return [...folders.flatMap((dir) => list(join(dir, '.tensorswap/parts'))), ...blobs]
}

const writtenPartsOn = (host) => partsOn(host).filter((path) => ifPresent(() => statSync(path).size))

export const isFetching = (actor) => partsOn(actor.host).length > 0

const DAMAGES = [
  (path) => {
    const bytes = readFileSync(path)
    for (let at = bytes.length - 1; at >= 0; at -= FLIP_EVERY_BYTES) bytes[at] ^= 1
    writeFileSync(path, bytes)
  },
  (path, size) => truncateSync(path, size >> 1),
  (path, size) => writeFileSync(path, seededBytes(size, path)),
  (path, size) => appendFileSync(path, seededBytes(size + 1, path)),
]

function fill(path) {
  try {
    for (;;) appendFileSync(path, Buffer.alloc(4 * 2 ** 20))
  } catch (error) {
    if (error.code !== 'ENOSPC') throw error
  }
}

/** Runs `action` while the victim stands still, so that the fetch cannot end between a look and a write. */
async function whileStopped(victim, stage, action) {
  const { child } = victim
  const isStill = () =>
    !/\) [RSD] /.test(ifPresent(() => readFileSync(`/proc/${child.process.pid}/stat`, 'utf8')) ?? '')
  await stage.until(`${victim.name} to stop`, () => !child.process.kill('SIGSTOP') || isStill())
  const result = action()
  if (![...stage.active].some((fault) => fault.kind === 'freeze' && fault.victim === victim.name))
    child.process.kill('SIGCONT')
  return result
}

/** A part that ends short of its file, or has a gap, is sure to be written to again before it takes its name. */
function flipUnfinished(path, wholeBytes) {
  const bytes = readFileSync(path)
  const at = bytes.findIndex((byte) => byte !== 0)
  if (at < 0 || wholeBytes.some((whole) => whole.equals(bytes))) return false
  const fd = openSync(path, 'r+')
  writeSync(fd, Buffer.of(bytes[at] ^ 1), 0, 1, at)
  closeSync(fd)
  return true
}

/** Undefined if the process has gone. */
function prlimit(child, ...flags) {
  try {
    return run(['prlimit', '--pid', String(child.process.pid), ...flags]).trim()
  } catch (error) {
    if (!/No such process/.test(error.stderr)) throw error
  }
}

/** The folder in which a file turns on the fault of that name, for origin-server.js. */
export const switchesOf = ({ root }) => join(root, 'switches')

function spoilOrigin(_, { kind }, stage) {
  const [path, server] = [join(switchesOf(stage), kind), stage.actors.get('origin')]
  writeFileSync(path, '')
  return () => {
    rmSync(path)
    return server.eventsOf('struck').some(({ fault }) => fault === kind)
  }
}

/** Each inflicts its fault and gives a healer, which returns whether the fault has had an effect. */
const INFLICT = {
  ...Object.fromEntries(ORIGIN_FAULTS.map((kind) => [kind, spoilOrigin])),
  async kill(victim, fault) {
    victim.heldBy.add(fault)
    await victim.kill()
    return () => victim.heldBy.delete(fault)
  },
  freeze({ child }) {
    child.process.kill('SIGSTOP')
    return () => {
      child.process.kill('SIGCONT')
      return true
    }
  },
  partition({ host }, { from }, stage) {
    const other = from === undefined ? '10.0.0.0/8' : stage.hosts.get(from).address
    return drop(host, 'partition', { input: `ip saddr ${other}`, output: `ip daddr ${other}` })
  },
  loss: ({ host }, { percent }) => drop(host, 'loss', { input: `iifname eth0 numgen random mod 100 < ${percent}` }),
  disk({ host }, _, stage) {
    const ballast = join(host.disk, 'ballast')
    fill(ballast)
    return () => {
      rmSync(ballast)
      const children = [...stage.actors.values()].flatMap((actor) => (actor.host === host ? actor.children : []))
      return children.some(({ stdout, stderr }) => /disk.* full/.test(stdout + stderr))
    }
  },
  async damage(victim, fault, stage) {
    const revive = await INFLICT.kill(victim, fault)
    const { pick } = diceOf(`${stage.plan.seed} damage`)
    const parts = writtenPartsOn(victim.host)
    try {
      for (const path of parts) pick(DAMAGES)(path, statSync(path).size)
    } catch (error) {
      if (error.code !== 'ENOSPC') throw error
    }
    return () => revive() && parts.length > 0
  },
  emfile(victim) {
    const { child } = victim
    const limit = prlimit(child, '--nofile', '--output=SOFT', '--noheadings')
    // What is open stays open, and nothing more can be.
    prlimit(child, '--nofile=3:')
    return () => {
      if (limit !== undefined && child.status === undefined) prlimit(child, `--nofile=${limit}:`)
      return /EMFILE/.test(victim.output)
    }
  },
  async user(victim, _, stage) {
    const { user } = victim
    const isFollower = stage.plan.scenario === 'channel'
    const isSaved = await whileStopped(victim, stage, () =>
      isFollower ? user.save('versions/mine.txt') : !user.isTooLate && user.save(CONTESTED),
    )
    return () => isSaved
  },
  async tamper(victim, _, stage) {
    const wholeBytes = [...victim.files.values()]
    const flipped = await whileStopped(victim, stage, () =>
      writtenPartsOn(victim.host).filter((path) => flipUnfinished(path, wholeBytes)),
    )
    return () => flipped.length > 0
  },
  lie(victim) {
    writeFileSync(victim.host.lieSwitch, '')
    return () => {
      rmSync(victim.host.lieSwitch)
      return victim.eventsOf('lied').length > 0
    }
  },
}

/** Resolves to whether the fault's moment has come, rather than the transfer ended. */
async function moment(stage, fault, { bytes, baseBytes, isUnderWay, isOver }) {
  const witness = stage.actors.get('peer1')
  let before
  let isDue = false
  await stage.until(`the moment of ${fault.kind}`, () => {
    const [earlier, now] = [before, witness.receivedBytes()]
    before = now
    const isFlowing = now - earlier >= FLOWING_BYTES && now - baseBytes >= (bytes * fault.atPercent) / 100
    const { child } = stage.actors.get(fault.victim) ?? {}
    const hasTarget = () => !['damage', 'tamper'].includes(fault.kind) || writtenPartsOn(witness.host).length > 0
    isDue = isFlowing && isUnderWay() && hasTarget() && child?.events.length > 0 && !child.wasKilled
    return isDue || isOver()
  })
  return isDue
}

async function suffer(stage, fault, transfer) {
  const { kind, victim, holdMs, isLasting } = fault
  let hasLanded = false
  if (await moment(stage, fault, transfer)) {
    const hasAnswered = transfer.answer?.()
    stage.active.add(fault)
    stage.note(`${kind} hits ${victim}`)
    const heal = await INFLICT[kind](stage.actors.get(victim), fault, stage)
    // On a busy machine the transfer may have ended since it was last looked at.
    const wasInTime = transfer.isUnderWay()
    const endsAt = performance.now() + holdMs
    await stage.until(
      `peer1 to finish or give up under ${kind}`,
      () => performance.now() >= endsAt && (!isLasting || hasAnswered()),
    )
    hasLanded = heal() && wasInTime
    stage.active.delete(fault)
  }
  stage.pending.delete(fault)
  stage.note(`${kind} is over, and ${hasLanded ? 'landed' : 'missed'}`)
  return hasLanded ? [kind] : []
}

/**
 * Inflicts and heals the plan's faults, and resolves to the kinds that landed: came while `peer1` was receiving the
 * transfer, and had an effect. The transfer has about `bytes`, on top of the `baseBytes` that the host has had.
 * `answer()` gives a test of whether `peer1` has since finished or given up, for which a lasting fault waits.
 */
export async function inflictAll(stage, transfer) {
  const faults = stage.plan.faults.map((fault) => stage.inBackground(suffer(stage, fault, transfer)))
  return (await Promise.all(faults)).flat()
}
