import { createHash } from 'node:crypto'
import { TIMES, World } from './group-simulator.js'
import { checkMembers, checkRun, indexOf, valueAt, weightOf } from './group-simulator-checks.js'
import { seededBytes, seededRandom } from './random.js'

const { timeoutMs, waitMs, roundTimeoutMs } = TIMES
const ITERATIONS = 6
const MAX_SHARDS = 3

const PHASES = [
  'join',
  'begin',
  'scatter',
  'gather',
  'vote',
  'commit',
  'settle',
  'summary',
  'state',
  'stateAck',
  'report',
]

/** What can befall a worker. `harms` names those who may be dropped for it, by default its site, and `costMs` what it may add to a wait. */
const FAULTS = {
  die: { strike: ({ worker }) => worker.kill() },
  vanish: { strike: ({ world, worker }) => world.cut(worker) && worker.kill() },
  freeze: { strike: ({ world, worker }) => pause(world, worker, 3 * timeoutMs), costMs: 3 * timeoutMs },
  blink: { strike: ({ world, worker }) => pause(world, worker, world.random() * 2 * timeoutMs), harms: 'anyone' },
  cutLink: { strike: ({ world, worker, other }) => sever(world, worker, other), harms: 'anyone', costMs: waitMs },
  cutCoordinator: { strike: ({ world, worker }) => sever(world, worker, world.host) },
  join: { strike: ({ start }) => start(), harms: 'nobody' },
  joinInPart: { strike: ({ start, shards }) => start(0, { ranks: shards - 1 }), harms: 'nobody' },
  joinLarger: {
    strike: ({ world, start, shards }) => world.record.isFormed && start(0, { size: shards + 1 }),
    harms: 'nobody',
  },
  leave: { strike: ({ worker }) => worker.member.leave() },
  dawdle: {
    strike: ({ worker }) => Object.assign(worker, { delayMs: 2 * timeoutMs }),
    harms: 'nobody',
    costMs: 2 * timeoutMs,
  },
  stall: { strike: ({ worker }) => Object.assign(worker, { delayMs: 3 * roundTimeoutMs }), costMs: roundTimeoutMs },
  corrupt: { strike: ({ world, worker }) => Object.assign(worker, { corruptions: world.random() < 0.5 ? 1 : 1e9 }) },
  disagree: { strike: ({ worker }) => Object.assign(worker, { isOdd: true }), harms: 'nobody' },
  skew: { strike: ({ run, worker }) => run.skews.set(run.furthest + 1, worker.place.shard), harms: 'nobody' },
  refuse: { strike: ({ worker }) => Object.assign(worker, { isRefused: true }), harms: 'nobody' },
  endCoordinator: { strike: ({ world }) => (world.random() < 0.5 ? world.host.kill() : world.host.freeze()) },
}

export const PAIRS = Object.keys(FAULTS).flatMap((fault) => PHASES.map((phase) => `${fault} at ${phase}`))

function pause(world, worker, ms) {
  worker.freeze()
  world.clock.after(ms, () => worker.wake())
}

function sever(world, one, other) {
  const heal = world.cut(one, other)
  if (world.random() < 0.4) world.clock.after(world.random() * 2 * timeoutMs, heal)
}

const pick = (random, items) => items[Math.floor(random() * items.length)]

/** Half of the rounds are sums and means of f32, and the others are of every other kind. */
function termsOf(random) {
  const wire = pick(random, ['exact', 'exact', 'bf16', 'int8'])
  if (random() < 0.5) return { op: pick(random, ['sum', 'mean']), dtype: 'F32', wire }
  return pick(random, [
    { op: 'sum', dtype: 'I32', wire },
    { op: 'mean', dtype: 'F64', wire },
    { op: pick(random, ['max', 'min']), dtype: pick(random, ['F32', 'I32']), wire: 'exact' },
    ...['broadcast', 'broadcast', 'allGather', 'allGather', 'barrier'].map((op) => ({
      op,
      dtype: 'F64',
      wire: 'exact',
    })),
  ])
}

/** The rounds that every worker has in flight at once, in each iteration. */
function scheduleOf(random) {
  return Array.from({ length: ITERATIONS }, (_, iteration) =>
    Array.from({ length: pick(random, [1, 1, 2, 6]) }, (_, index) => ({
      number: iteration * 8 + index,
      iteration,
      name: pick(random, ['a', 'b']),
      lengths: Array.from({ length: MAX_SHARDS + 1 }, () => pick(random, [0, 1, 64, 65, 200, 330])),
      ...termsOf(random),
    })),
  )
}

/** Syncs, reduces and folds the results into `model`, as a training loop would, and carries on after failed steps. */
function train(run, worker) {
  const { world, schedule } = run
  const { shard } = worker.place
  const later = (work) => {
    world.clock.after(worker.delayMs ?? world.random() * 5, () => worker.do(work))
    worker.delayMs = undefined
  }
  const stateOf = (model) => [{ name: 'w', dtype: 'U8', shape: [1500], data: seededBytes(1500, model) }]
  // Founders that begin with a sync may begin from different models.
  let [iteration, model] = [0, run.startsWithSync ? pick(world.random, ['', '', '', worker.peerId]) : '']
  let triesLeft = run.startsWithSync ? 3 : Number.POSITIVE_INFINITY
  const rank = pick(world.random, [undefined, 0, 1, 2])
  worker.summarize = () => {
    const call = worker.calls.at(-1)
    const summary = { digest: model, layout: '', rounds: indexOf(worker.peerId) % 3, steps: [], rank }
    later(() => call.outcome || worker.member.summarize(summary))
  }
  worker.supply = () => {
    const [call, state] = [
      worker.calls.at(-1),
      { tensors: stateOf(model), metadata: JSON.stringify([iteration, model, shard]) },
    ]
    later(() => call.outcome || worker.member.supplyState(state))
  }
  const sync = () =>
    worker.syncState(({ outcome }) => {
      if (outcome.state) {
        ;[iteration, model] = JSON.parse(outcome.state.metadata)
        if (!stateOf(model)[0].data.equals(outcome.state.tensors[0].data)) throw new Error('a state came damaged')
        if (JSON.parse(outcome.state.metadata)[2] !== shard) throw new Error('a state came from another shard')
        run.seen.add('state')
      }
      if (!outcome.code) triesLeft = Number.POSITIVE_INFINITY
      if (triesLeft === Number.POSITIVE_INFINITY) later(reduce)
      else later(--triesLeft > 0 ? sync : () => worker.member.leave())
    }, iteration === run.comparesAt)
  const reduce = () => {
    if (iteration === ITERATIONS) return worker.member.leave()
    run.furthest = Math.max(run.furthest, iteration)
    // A skewed shard agrees with itself in every site, so only the other shards of a site can show it up.
    const step = iteration + (run.skews.get(iteration) === shard ? 1 : 0)
    let left = schedule[iteration].length
    for (const round of schedule[iteration]) {
      const length = round.lengths[shard] + (worker.isOdd ? 1 + indexOf(worker.peerId) : 0)
      worker.isOdd = false
      const values = Array.from({ length }, (_, at) => valueAt(worker.peerId, round, at))
      const onSettled = (call) => {
        const { contributors } = call.outcome
        // An attempt that had more members than the one that committed has left further sets.
        call.results.splice(contributors?.length ?? 0)
        for (const result of call.results) model = createHash('sha256').update(model).update(result).digest('hex')
        Object.assign(call, { round, model })
        if (--left > 0) return
        iteration++
        later(sync)
      }
      const { isRefused } = worker
      worker.isRefused = false
      if (isRefused) worker.refuse(false, onSettled)
      else
        worker.allReduce(
          round.op === 'barrier' ? {} : { [round.name]: values },
          { ...round, step, src: round.number % worker.roster.length, weight: weightOf(worker.peerId, round) },
          onSettled,
        )
    }
  }
  worker.onJoined = () => later(run.startsWithSync || worker.generation === undefined ? sync : reduce)
}

/** Successive seeds count through every fault at every phase, with each size of site. */
export function planOf(seed) {
  const names = Object.keys(FAULTS)
  return {
    name: names[seed % names.length],
    phase: PHASES[Math.floor(seed / names.length) % PHASES.length],
    shards: 1 + (Math.floor(seed / PAIRS.length) % MAX_SHARDS),
  }
}

/** One seeded run. Throws if it breaks a promise, and returns the names of the things that happened in it. */
export function simulate(seed) {
  const random = seededRandom(`plan ${seed}`)
  const { shards, ...firstTrap } = planOf(seed)
  const founders = pick(random, shards === 1 ? [1, 2, 2, 3, 3, 4, 5] : [1, 2, 2, 3])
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
  const run = { world, shards, schedule: scheduleOf(random), startsWithSync: random() < 0.7 }
  Object.assign(run, {
    seen: new Set(),
    struck: [],
    sites: [],
    skews: new Map(),
    comparesAt: pick(random, [2, 4, -1]),
    furthest: -1,
  })
  world.onRecord = (record) => checkMembers(run, record)
  let arrivals = 0
  /** The ranks of a site come at different moments, and in any order. */
  const start = (afterMs = 0, { size = shards, ranks = size } = {}) => {
    const site = { id: `site${run.sites.length}`, workers: [] }
    const first = Math.floor(random() * size)
    run.sites.push(site)
    for (let count = 0; count < ranks; count++) {
      const shard = (first + count) % size
      arrivals++
      world.clock.after(afterMs + count * random() * 5 * world.latencyMs, () => {
        site.workers[shard] = Object.assign(world.addRank(site.id, shard, size), { site })
        train(run, site.workers[shard])
      })
    }
  }
  for (let index = 0; index < founders; index++) start(random() * 10)
  for (let joiners = pick(random, [0, 1, 1, 2]); joiners > 0; joiners--) start(world.latencyMs * (10 + random() * 30))

  // Chance adds up to two more faults.
  const names = Object.keys(FAULTS)
  const traps = [firstTrap]
  while (traps.length < 3 && random() < 0.55) traps.push({ name: pick(random, names), phase: pick(random, PHASES) })
  for (const trap of traps)
    trap.skips = Math.floor(random() ** 2 * ({ join: 5, summary: 3, state: 5, stateAck: 5 }[trap.phase] ?? 9))
  world.onPhase = (worker, phase) => {
    for (const trap of traps) {
      if (trap.phase !== phase || trap.skips-- !== 0) continue
      run.seen.add(`${trap.name} at ${phase}`)
      run.struck.push({ ...FAULTS[trap.name], worker })
      const other = pick(
        random,
        world.workers.filter((one) => one !== worker),
      )
      FAULTS[trap.name].strike({ run, world, worker, other, start, shards })
    }
  }
  try {
    world.until(() => world.workers.length === arrivals && world.workers.every(({ state }) => state === 'dead'))
    world.pass(1)
    if (world.frames.usedBytes !== 0) throw new Error(`${world.frames.usedBytes} bytes of frames leaked`)
    checkRun(run)
  } catch (error) {
    throw new Error(`seed ${seed}, sites of ${shards} (${[...run.seen].join(', ')}): ${error.message}`, {
      cause: error,
    })
  }
  return run.seen
}
