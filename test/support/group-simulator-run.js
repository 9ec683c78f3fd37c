import { createHash } from 'node:crypto'
import { GRACE_MS } from '../../dist/collective/record/disputes.js'
import { TIMES, World } from './group-simulator.js'
import { seededBytes, seededRandom } from './random.js'

const { timeoutMs, waitMs, roundTimeoutMs } = TIMES
const ITERATIONS = 6
const LARGEST_VALUE = 50

export const PHASES = ['join', 'begin', 'scatter', 'gather', 'vote', 'commit', 'settle', 'summary', 'state', 'stateAck']

/** What can befall a worker. `harms` names those who may be dropped for it, and `costMs` what it may add to a wait. */
export const FAULTS = {
  die: { strike: ({ worker }) => worker.kill() },
  vanish: { strike: ({ world, worker }) => world.cut(worker) && worker.kill() },
  freeze: { strike: ({ world, worker }) => pause(world, worker, 3 * timeoutMs), costMs: 3 * timeoutMs },
  blink: { strike: ({ world, worker }) => pause(world, worker, world.random() * 2 * timeoutMs), harms: 'anyone' },
  cutLink: { strike: ({ world, worker, other }) => sever(world, worker, other), harms: 'anyone', costMs: waitMs },
  cutCoordinator: { strike: ({ world, worker }) => sever(world, worker, world.host) },
  join: { strike: ({ start }) => start(), harms: 'nobody' },
  leave: { strike: ({ worker }) => worker.member.leave() },
  dawdle: {
    strike: ({ worker }) => Object.assign(worker, { delayMs: 2 * timeoutMs }),
    harms: 'nobody',
    costMs: 2 * timeoutMs,
  },
  stall: { strike: ({ worker }) => Object.assign(worker, { delayMs: 3 * roundTimeoutMs }), costMs: roundTimeoutMs },
  corrupt: { strike: ({ world, worker }) => Object.assign(worker, { corruptions: world.random() < 0.5 ? 1 : 1e9 }) },
  disagree: { strike: ({ worker }) => Object.assign(worker, { isOdd: true }), harms: 'nobody' },
  refuse: { strike: ({ worker }) => Object.assign(worker, { isRefused: true }), harms: 'nobody' },
  endCoordinator: { strike: ({ world }) => (world.random() < 0.5 ? world.host.kill() : world.host.freeze()) },
}

function pause(world, worker, ms) {
  worker.freeze()
  world.clock.after(ms, () => worker.wake())
}

function sever(world, one, other) {
  const heal = world.cut(one, other)
  if (world.random() < 0.4) world.clock.after(world.random() * 2 * timeoutMs, heal)
}

const pick = (random, items) => items[Math.floor(random() * items.length)]

/** The rounds that every worker has in flight at once, in each iteration. */
function scheduleOf(random) {
  return Array.from({ length: ITERATIONS }, (_, iteration) =>
    Array.from({ length: pick(random, [1, 1, 2, 6]) }, (_, index) => ({
      number: iteration * 8 + index,
      name: pick(random, ['a', 'b']),
      length: pick(random, [0, 1, 64, 65, 200, 330]),
      op: pick(random, ['sum', 'mean']),
      wire: pick(random, ['exact', 'exact', 'bf16', 'int8']),
    })),
  )
}

const indexOf = (peerId) => Number(peerId.slice(4))
const weightOf = (peerId, { number }) => (indexOf(peerId) * 5 + number) % 4
const valueAt = (peerId, { number }, at) =>
  (((indexOf(peerId) + 1) * (at + 37) * 31 + number * 17) % 101) - LARGEST_VALUE

/** Syncs, reduces and folds the results into `model`, as a training loop would, and carries on after failed steps. */
function train(run, worker) {
  const { world, schedule } = run
  const later = (work) => {
    world.clock.after(worker.delayMs ?? world.random() * 5, () => worker.do(work))
    worker.delayMs = undefined
  }
  const stateOf = (model) => [{ name: 'w', dtype: 'U8', shape: [1500], data: seededBytes(1500, model) }]
  // Founders that begin with a sync may begin from different models.
  let [iteration, model] = [0, run.startsWithSync ? pick(world.random, ['', '', worker.peerId]) : '']
  let triesLeft = run.startsWithSync ? 3 : Number.POSITIVE_INFINITY
  worker.summarize = () => {
    const call = worker.calls.at(-1)
    const summary = { digest: model, layout: '', rounds: indexOf(worker.peerId) % 3, steps: [] }
    later(() => call.outcome || worker.member.summarize(summary))
  }
  worker.supply = () => {
    const [call, state] = [
      worker.calls.at(-1),
      { tensors: stateOf(model), metadata: JSON.stringify([iteration, model]) },
    ]
    later(() => call.outcome || worker.member.supplyState(state))
  }
  const sync = () =>
    worker.syncState(({ outcome }) => {
      if (outcome.state) {
        ;[iteration, model] = JSON.parse(outcome.state.metadata)
        if (!stateOf(model)[0].data.equals(outcome.state.tensors[0].data)) throw new Error('a state came damaged')
        run.seen.add('state')
      }
      if (!outcome.code) triesLeft = Number.POSITIVE_INFINITY
      if (triesLeft === Number.POSITIVE_INFINITY) later(reduce)
      else later(--triesLeft > 0 ? sync : () => worker.member.leave())
    })
  const reduce = () => {
    if (iteration === ITERATIONS) return worker.member.leave()
    let left = schedule[iteration].length
    for (const round of schedule[iteration]) {
      const length = round.length + (worker.isOdd ? 1 + indexOf(worker.peerId) : 0)
      worker.isOdd = false
      const values = Array.from({ length }, (_, at) => valueAt(worker.peerId, round, at))
      const onSettled = (call) => {
        if (!call.outcome.code) model = createHash('sha256').update(model).update(call.results[0]).digest('hex')
        Object.assign(call, { round, model })
        if (--left > 0) return
        iteration++
        later(sync)
      }
      const { isRefused } = worker
      worker.isRefused = false
      if (isRefused) worker.refuse(false, onSettled)
      else worker.allReduce({ [round.name]: values }, { ...round, weight: weightOf(worker.peerId, round) }, onSettled)
    }
  }
  worker.onJoined = () => later(run.startsWithSync || worker.generation === undefined ? sync : reduce)
}

/** One seeded run. Throws if it breaks a promise, and returns the names of the things that happened in it. */
export function simulate(seed) {
  const random = seededRandom(`plan ${seed}`)
  const founders = pick(random, [1, 2, 2, 3, 3, 4, 5])
  const world = new World({
    seed,
    minWorkers: pick(random, [1, Math.min(2, founders), founders]),
    onFailure: pick(random, ['continue', 'continue', 'throw']),
    hasLeases: random() < 0.5,
    latencyMs: pick(random, [0.2, 2, 10]),
    budgetBytes: pick(random, [0, 2 ** 23, 2 ** 28]),
    repeats: pick(random, [0, 0.1]),
    hasThreads: seededRandom(`threads ${seed}`)() < 0.5,
  })
  const run = { world, schedule: scheduleOf(random), startsWithSync: random() < 0.7, seen: new Set(), struck: [] }
  let arrivals = 0
  const start = (afterMs = 0) => {
    arrivals++
    world.clock.after(afterMs, () => train(run, world.add()))
  }
  for (let index = 0; index < founders; index++) start(random() * 10)
  for (let joiners = pick(random, [0, 1, 1, 2]); joiners > 0; joiners--) start(world.latencyMs * (10 + random() * 30))

  // The seed counts through every fault at every phase, and chance adds up to two more.
  const names = Object.keys(FAULTS)
  const traps = [{ name: names[seed % names.length], phase: PHASES[Math.floor(seed / names.length) % PHASES.length] }]
  while (traps.length < 3 && random() < 0.55) traps.push({ name: pick(random, names), phase: pick(random, PHASES) })
  for (const trap of traps) trap.skips = Math.floor(random() ** 2 * ({ join: 5, summary: 3 }[trap.phase] ?? 9))
  world.onPhase = (worker, phase) => {
    for (const trap of traps) {
      if (trap.phase !== phase || trap.skips-- !== 0) continue
      run.seen.add(`${trap.name} at ${phase}`)
      run.struck.push({ ...FAULTS[trap.name], worker })
      const other = pick(
        random,
        world.workers.filter((one) => one !== worker),
      )
      FAULTS[trap.name].strike({ world, worker, other, start })
    }
  }
  try {
    world.until(() => world.workers.length === arrivals && world.workers.every(({ state }) => state === 'dead'))
    world.pass(1)
    if (world.frames.usedBytes !== 0) throw new Error(`${world.frames.usedBytes} bytes of frames leaked`)
    checkRounds(run)
    for (const worker of world.workers) checkWorker(run, worker)
  } catch (error) {
    throw new Error(`seed ${seed} (${[...run.seen].join(', ')}): ${error.message}`, { cause: error })
  }
  return run.seen
}

function checkRounds({ world, seen }) {
  const commits = new Map()
  for (const { calls, generation } of world.workers) {
    for (const { outcome, round, results, model } of calls) {
      if (outcome?.code) seen.add(outcome.code)
      if (!round || outcome.code) continue
      // The model is a hash of every result so far, those that a joiner got as state included.
      const commit = JSON.stringify([round.number, outcome.contributors, model])
      const key = `${generation} ${outcome.round}`
      if ((commits.get(key) ?? commit) !== commit) throw new Error(`round ${key} is ${commit} and ${commits.get(key)}`)
      if (!commits.has(key)) checkCommit(world, round, outcome.contributors, results[0])
      commits.set(key, commit)
    }
  }
  if (commits.size > 0) seen.add('commit')
}

function checkCommit(world, round, contributors, result) {
  if (contributors.length < world.options.minWorkers) throw new Error('a round committed with no quorum')
  const weight = contributors.reduce((sum, peerId) => sum + weightOf(peerId, round), 0)
  const divisor = round.op === 'mean' ? weight : 1
  // With int8, the residual of an earlier round of that name comes in too.
  const rounding = { exact: 1e-4, bf16: (LARGEST_VALUE * weight) / 100, int8: 8 * contributors.length }[round.wire]
  for (const [at, value] of result.entries()) {
    const sum = contributors.reduce((total, peerId) => total + weightOf(peerId, round) * valueAt(peerId, round, at), 0)
    if (!(Math.abs(value - sum / divisor) <= rounding)) throw new Error(`a result is ${value}, not ${sum / divisor}`)
  }
  for (const peerId of contributors) {
    const { code } = world.workers[indexOf(peerId)].calls.find((call) => call.round === round)?.outcome ?? {}
    if (code && code !== 'ROUND_OUTCOME_UNKNOWN') throw new Error(`${peerId} got ${code} for a round that committed`)
  }
}

function checkWorker({ world, struck, seen }, worker) {
  const { error, calls, peerId } = worker
  if (error) seen.add(error.code)
  if (error?.code === 'INTERNAL' || error?.code === 'PROTOCOL_ERROR') throw error
  if (worker.generation === undefined) return
  const isBlameless = struck.every((fault) => fault.harms === 'nobody' || (!fault.harms && fault.worker !== worker))
  if (error?.code === 'DROPPED' && isBlameless) throw new Error(`${peerId} did nothing wrong, but ${error.message}`)
  const slackMs = GRACE_MS + 100 * world.latencyMs
  const faultsMs = struck.reduce((sum, { costMs = 0 }) => sum + costMs + timeoutMs + slackMs, 0)
  let freeAt = 0
  for (const { madeAt, settledAt = worker.awakeMs, outcome } of calls) {
    const waitedMs = settledAt - Math.max(madeAt, freeAt)
    // A joiner's first call also waits for the members to come to their next sync.
    const limitMs = slackMs + faultsMs + (outcome?.code || world.options.minWorkers > 1 ? waitMs : 0)
    if (waitedMs > limitMs + (outcome?.state ? waitMs : 0))
      throw new Error(`${peerId} waited ${waitedMs} ms for one call`)
    freeAt = Math.max(freeAt, settledAt)
  }
}
