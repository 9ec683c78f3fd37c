// Workers in processes of their own, each from weights of its own, train through a seeded series of mishaps.
import { expect, test } from 'vitest'
import { startWorker } from '../support/groups.js'
import { IS_LONG } from '../support/long.js'
import { startPeer, teamKey } from '../support/peers.js'
import { seededRandom } from '../support/random.js'

const MISTAKES = { refusal: 'BAD_ARGUMENT', shape: 'SHAPE_MISMATCH', skip: 'SHAPE_MISMATCH' }
const roundsOf = ({ events }) => events.filter(({ event }) => event === 'round')
const errorsOf = ({ events }) => events.filter(({ event }) => event === 'error')

class Run {
  everyone = []
  live = []

  constructor(seed) {
    this.seed = seed
    this.random = seededRandom(`mix ${seed}`)
    this.wire = this.pick(['exact', 'bf16', 'int8'])
    this.terms = { keyFile: teamKey(), minWorkers: 2, onFailure: this.pick(['continue', 'throw']) }
  }

  pick(items) {
    return items[Math.floor(this.random() * items.length)]
  }

  shuffled(items) {
    const drawn = items.map((item) => [this.random(), item])
    return drawn.sort(([a], [b]) => a - b).map(([, item]) => item)
  }

  async coordinate() {
    this.coordinator ??= await startPeer()
    this.group = await this.coordinator.createGroup(this.terms)
  }

  start(misfit) {
    const mistakes = this.shuffled(Object.keys(MISTAKES))
    const script = { seed: `${this.seed} ${this.everyone.length}`, wire: this.wire, mistakes, misfit }
    const worker = Object.assign(startWorker(this.group.ticket, script, { program: 'group-trainer.js' }), { mistakes })
    this.everyone.push(worker)
    if (misfit === undefined) this.live.push(worker)
    return worker
  }

  /** Waits until every live worker has been in three more rounds of them all. */
  settle() {
    const isWhole = ({ workers }) => workers === this.live.length
    const waitFor = (worker, count) => worker.until(() => roundsOf(worker).slice(count).filter(isWhole).length >= 3)
    return Promise.all(this.live.map((worker) => waitFor(worker, roundsOf(worker).length)))
  }
}

async function misfit(run, kind) {
  const worker = await run.start(kind).succeeded()
  expect(errorsOf(worker).map(({ code }) => code)).toEqual(['SHAPE_MISMATCH', 'CLOSED'])
  expect([roundsOf(worker), (await worker.event('end')).isUnchanged]).toEqual([[], kind === 'state'])
}

const MISHAPS = {
  join: (run) => run.start(),
  async kill(run) {
    const victim = run.pick(run.live)
    run.live = run.live.filter((worker) => worker !== victim)
    await victim.kill()
    if (run.live.length < 2) run.start()
  },
  /** One worker makes each kind of mistake, and each fails a round for all. */
  async mistakes(run) {
    const careless = run.pick(run.live)
    for (const mistake of careless.mistakes.splice(0)) {
      const counts = run.live.map((worker) => errorsOf(worker).length)
      careless.process.kill('SIGUSR2')
      const isTold = (worker, at) => errorsOf(worker)[counts[at]]
      const errors = await Promise.all(run.live.map((worker, at) => worker.until(() => isTold(worker, at))))
      expect(errors.map(({ code }) => code)).toEqual(errors.map(() => MISTAKES[mistake]))
      await run.settle()
    }
  },
  misfitState: (run) => misfit(run, 'state'),
  misfitCall: (run) => misfit(run, 'call'),
  /** Every worker loses the group, and one with no training behind it races them to the new one. */
  async outage(run) {
    const counts = run.live.map((worker) => errorsOf(worker).length)
    await run.group.close()
    await Promise.all(run.live.map((worker, at) => worker.until(() => errorsOf(worker).length > counts[at])))
    const reached = Math.min(...run.live.map((worker) => roundsOf(worker).at(-1).step))
    const fresh = run.start()
    await run.coordinate()
    expect((await fresh.event('round')).step).toBeGreaterThan(reached)
  },
}

const SEEDS = Array.from({ length: IS_LONG ? 20 : 2 }, (_, index) => index + 1)

test.each(SEEDS)(
  'the survivors of joins, kills, mistakes, misfits and outages are bit-equal (seed %i)',
  async (seed) => {
    const run = new Run(seed)
    await run.coordinate()
    for (let count = run.pick([2, 3]); count > 0; count--) run.start()
    await run.settle()
    for (const mishap of run.shuffled([...Object.values(MISHAPS), MISHAPS.kill])) {
      await mishap(run)
      await run.settle()
    }
    run.pick(run.live).process.kill('SIGTERM')
    const ends = await Promise.all(run.live.map(async (worker) => (await worker.succeeded()).event('end')))
    expect(ends).toEqual(ends.map(() => ends[0]))

    const firsts = new Map()
    for (const round of run.everyone.flatMap(roundsOf)) {
      if (!firsts.has(round.name)) firsts.set(round.name, round)
      expect(round).toEqual({ ...firsts.get(round.name), meanStep: round.step })
    }
  },
)
