// The language model of examples/diloco.py on two sites, beside DDP and beside sites that train alone.
import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { PYTHON } from '../test/support/tools.js'
import { median, ROUNDS, run } from './support/bench.js'
import { delay } from './support/delay.js'

const pathOf = (name) => fileURLToPath(new URL(`../${name}`, import.meta.url))
const STEPS = Number(process.env.BENCH_STEPS ?? 5000)
/** A virtual machine's speed drifts within minutes, so step rates are also compared in shorter runs that take turns. */
const TURN_STEPS = Math.min(STEPS, 800)
const JOB = { steps: STEPS, batch: 32, text: pathOf('.tools/prose.txt') }
const SWEEP = process.env.BENCH_LEARNING_RATES?.split(',').map(Number)
/** A way of training is judged by its best learning rate. There is time for one more run than ways, and DDP gets it. */
const LEARNING_RATES = { ddp: SWEEP ?? [0.008, 0.012], others: SWEEP ?? [0.006] }
const INT8 = { every: 50, delay: 20, outer_lr: 1, outer_momentum: 0.5 }
const SPARSE = { ...INT8, density: 0.08 }

const onCore = (core) => ['taskset', '-c', core]

/** Runs two sites, each on a core of its own with its Node child. `more` gives what is special to a site's job. */
async function train(bench, hosts, lr, more) {
  const env = {
    PYTHONPATH: `${pathOf('python/src')}:${pathOf('examples')}`,
    TENSORSWAP_BIN: TENSORSWAP[1],
    GLOO_SOCKET_IFNAME: 'lo',
    OMP_NUM_THREADS: '1',
  }
  const sites = hosts.map(({ prefix, address }, site) => {
    const job = JSON.stringify({ ...JOB, lr, site, address, ...more })
    return bench.start([...prefix, ...onCore(site), PYTHON, pathOf('bench/support/language.py'), job], { env })
  })
  await Promise.all(sites.map((site) => site.succeeded()))
  const [first, second] = sites.map(({ events }) => events.at(-1))
  const losses = [first, second].map(({ curve }) => curve.at(-1)[1])
  const [rate, busy, waiting] = ['rate', 'busy', 'waiting'].map((name) => (first[name] + second[name]) / 2)
  return { curve: first.curve, loss: losses[0], losses, rate, busy, waiting }
}

async function best(name, learningRates, trainAt) {
  const runs = []
  for (const lr of learningRates) {
    const result = { name, lr, ...(await trainAt(lr)) }
    const figures = `loss ${result.loss.toFixed(4)}, ${result.rate.toFixed(1)} steps/s, ${result.bytes ?? 0} bytes`
    console.log(`  ${`${name}, learning rate ${lr}`.padEnd(44)} ${figures}`)
    const [busy, waiting] = [result.busy, result.waiting].map((share) => (100 * share).toFixed(1))
    console.log(`    Python computed for ${busy}% of the time, and waited for rounds for ${waiting}%`)
    runs.push(result)
  }
  return runs.toSorted((a, b) => a.loss - b.loss)[0]
}

/** Its loopback is that of a namespace, which carries nothing else. */
function ddp(bench) {
  return best('DDP', LEARNING_RATES.ddp, async (lr) => {
    const host = bench.network().addHost()
    const result = await train(bench, [host, host], lr, { store: join(bench.folder(), 'store') })
    const [ip, ...args] = [...host.prefix, 'ip', '-j', '-s', 'link', 'show', 'lo']
    return { ...result, bytes: JSON.parse(execFileSync(ip, args))[0].stats64.tx.bytes }
  })
}

/** Two of them run side by side, so that the machine is as busy as it is with two sites. */
const alone = (bench, lr, steps = STEPS) => train(bench, [{ prefix: [] }, { prefix: [] }], lr, { steps })

/** The coordinator is on the first site's host and core. The bytes are all that either host sends, from joining on. */
async function farSites(bench, diloco) {
  const network = bench.network()
  const hosts = [0, 1].map(() => network.addHost({ mbit: 100 }))
  bench.note('round trip', await delay(bench, network, hosts[1], hosts[0], 25), 'ms')
  const sentBytes = () => hosts[0].sentBytes() + hosts[1].sentBytes()
  return async (lr, steps = STEPS) => {
    const coordinator = bench.start([...onCore(0), ...bench.peerCommand(['group', '--min-workers', 2], hosts[0])])
    const { ticket } = await coordinator.event('group')
    const before = sentBytes()
    const result = await train(bench, hosts, lr, { ticket, diloco, steps })
    await coordinator.kill('SIGTERM')
    if (result.losses[0] !== result.losses[1]) throw new Error(`the sites ended with losses of ${result.losses}`)
    return { ...result, bytes: sentBytes() - before }
  }
}

async function shareOfLoneRate(bench, trainSites) {
  const [lr] = LEARNING_RATES.others
  const shares = []
  while (shares.length < ROUNDS) {
    const lone = await alone(bench, lr, TURN_STEPS)
    shares.push((await trainSites(lr, TURN_STEPS)).rate / lone.rate)
  }
  console.log(`  shares of a lone site's step rate, by turns: ${shares.map((share) => share.toFixed(3)).join(' ')}`)
  return median(shares)
}

/** What the parts have found so far, so that both share one run of the baselines, and one chart. */
const found = []

async function compare(bench, name, diloco, timesFewerBytes) {
  if (found.length === 0) {
    await run([pathOf('scripts/fetch-prose.sh')])
    found.push(await ddp(bench), await best('One site alone', LEARNING_RATES.others, (lr) => alone(bench, lr)))
  }
  const [theirs, lone] = found
  const trainSites = await farSites(bench, diloco)
  const ours = await best(name, LEARNING_RATES.others, trainSites)
  found.push({ ...ours, isOurs: true })
  bench.target(`${name}, % of validation loss above DDP's`, 100 * (ours.loss / theirs.loss - 1), { atMost: 3 })
  bench.target(`${name}, times fewer bytes than DDP`, theirs.bytes / ours.bytes, { atLeast: timesFewerBytes })
  const rateName = `${name}, share of a lone site's step rate`
  bench.target(`${rateName}, over the whole run`, ours.rate / lone.rate, { atLeast: 0.9 })
  bench.target(`${rateName}, by turns`, await shareOfLoneRate(bench, trainSites), { atLeast: 0.9 })
  bench.chart('diloco', {
    kind: 'curves',
    title: 'Validation loss on 2 sites at 100 Mbit/s and 50 ms, in nats a byte',
    xLabel: 'Steps',
    // The first point lies so high that it would squeeze the rest together.
    series: found.map(({ name, isOurs, curve }) => ({ name, isOurs, points: curve.slice(1) })),
  })
}

export const int8 = (bench) => compare(bench, 'DiLoCo, int8', INT8, 100)
export const sparse = (bench) => compare(bench, `DiLoCo, density ${SPARSE.density}`, SPARSE, 1000)
