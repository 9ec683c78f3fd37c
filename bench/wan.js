// Averages among four far workers, beside other libraries. BENCH_ONLY=gloo,pccl runs only those libraries' rows.
import { setTimeout as sleep } from 'node:timers/promises'
import { MIB, median, ROUNDS } from './support/bench.js'
import { farHosts, isInstalled, MBIT, roundOf, WORKERS, withWorkers } from './support/wan/workers.js'

const OURS = 'tensorswap'
const NAMES = { [OURS]: 'TensorSwap', gloo: 'Gloo', pccl: 'PCCL', hivemind: 'Hivemind', torchft: 'torchft' }
const AVERAGE = { elements: (64 * MIB) / 4, pauseSeconds: 1, minWorkers: WORKERS, timeoutSeconds: 30 }
/** Gloo's settings were the best tried on this link. PCCL's pool is that of its README, and Hivemind needs none. */
const SETTINGS = {
  [OURS]: { wires: ['int8', 'exact'] },
  gloo: { wires: ['exact'], connections: 1, buckets: 16, inFlight: 8 },
  pccl: { wires: ['int8', 'exact'], connections: 16, buckets: 16, inFlight: 16 },
  hivemind: { wires: ['int8', 'exact'] },
}
/** torchft's timeout is for a whole all-reduce, so a round must take much less than it. */
const LOSS = { elements: (8 * MIB) / 4, pauseSeconds: 0, minWorkers: WORKERS - 1, timeoutSeconds: 5 }
const ROUNDS_BEFORE_LOSS = 3

const isChosen = (library) => process.env.BENCH_ONLY?.split(',').includes(library) ?? true

/** Resolves to undefined for a library that is left out, and says why if it is a rival that cannot be run. */
async function tried(library, measure, isLastTry = false) {
  if (!isChosen(library)) return undefined
  if (!isInstalled(library)) {
    console.log(`  ${NAMES[library]} is left out: it is not installed; run scripts/install-rivals.sh`)
    return undefined
  }
  try {
    return await measure()
  } catch (error) {
    if (library === OURS) throw error
    console.log(
      `  ${NAMES[library]} is ${isLastTry ? 'left out' : 'tried again'}: ${error.message.trim().split('\n').at(-1)}`,
    )
    return isLastTry ? undefined : tried(library, measure, true)
  }
}

/** A wrong result of ours ends the benchmark. A rival's is reported, and its time still counts. */
async function checkedRound(library, workers, number) {
  const round = await roundOf(workers, number, workers.length)
  if (round.isRight) return round
  const problem = `${NAMES[library]}'s average in round ${number} is wrong, with an error of ${round.error.toPrecision(2)}`
  if (library === OURS) throw new Error(problem)
  console.log(`  ${problem}`)
  return round
}

/** One set of workers runs all of a library's wires, after one round that warms their connections up. */
function rowsOf(bench, hosts, library) {
  const { wires, ...settings } = SETTINGS[library]
  const timed = wires.flatMap((wire) => Array(ROUNDS).fill(wire))
  const job = { ...AVERAGE, ...settings, library, wires: [wires[0], ...timed] }
  return withWorkers(bench, hosts, job, async (workers) => {
    const rows = []
    let number = 0
    await checkedRound(library, workers, number)
    for (const wire of wires) {
      const [rounds, sentBefore] = [[], hosts[1].sentBytes()]
      while (rounds.length < ROUNDS) rounds.push(await checkedRound(library, workers, ++number))
      const values = rounds.map(({ seconds }) => seconds)
      const name = `${NAMES[library]}, ${wire === 'exact' ? wire : '8 bits'}`
      const sentMib = (hosts[1].sentBytes() - sentBefore) / ROUNDS / MIB
      const error = Math.max(...rounds.map((round) => round.error)).toPrecision(2)
      const all = values.map((value) => value.toFixed(2)).join(' ')
      bench.note(name, median(values), `s  (${all}), ${sentMib.toFixed(1)} MiB sent, error ${error}`)
      rows.push({ name, wire, values, median: median(values), isOurs: library === OURS })
    }
    return rows
  })
}

async function average(bench, lossPercent, chartName) {
  const { hosts } = await farHosts(bench, lossPercent)
  const exactBytes = (2 * (WORKERS - 1) * 4 * AVERAGE.elements) / WORKERS
  bench.note('the exact values alone, at the line rate', (8 * exactBytes) / MBIT / 1e6, 's')
  const rows = []
  for (const library of Object.keys(SETTINGS))
    rows.push(...((await tried(library, () => rowsOf(bench, hosts, library))) ?? []))
  const [int8, exact] = rows.filter(({ isOurs }) => isOurs)
  const theirs = rows.filter(({ isOurs }) => !isOurs)
  if (exact === undefined || theirs.length === 0) return
  const link = `${MBIT} Mbit/s, 50 ms, ${lossPercent}% loss`
  const title = `Average of 64 MiB among ${WORKERS} workers at ${link}`
  bench.chart(chartName, { kind: 'bars', title, unit: 's', rows: rows.toSorted((a, b) => a.median - b.median) })
  const [best] = theirs.filter(({ wire }) => wire === 'exact').sort((a, b) => a.median - b.median)
  bench.target(`${link}, exact, time over ${best.name}`, exact.median / best.median, { atMost: 1.05 })
  for (const row of theirs)
    bench.target(`${link}, int8, time over ${row.name}`, int8.median / row.median, { atMost: 1 })
}

export const clean = (bench) => average(bench, 0, 'wan')
export const withLoss = (bench) => average(bench, 0.1, 'wan-lossy')

/** How much longer than the round before it a round takes the survivors, if the last worker is lost halfway through. */
function costOf(bench, hosts, library, lose) {
  const job = { ...LOSS, library, wires: Array(ROUNDS_BEFORE_LOSS + 1).fill('exact') }
  return withWorkers(bench, hosts, job, async (workers) => {
    const usual = await checkedRound(library, workers, ROUNDS_BEFORE_LOSS - 1)
    await workers.at(-1).event('started', ({ number }) => number === ROUNDS_BEFORE_LOSS)
    await sleep(500 * usual.seconds)
    lose(workers.at(-1))
    const { seconds } = await checkedRound(library, workers.slice(0, -1), ROUNDS_BEFORE_LOSS)
    return { usual: usual.seconds, lost: seconds - usual.seconds }
  })
}

export async function killed(bench) {
  const { hosts, setLink } = await farHosts(bench, 0)
  console.log(`  Rounds of 8 MiB. Timeouts of ${LOSS.timeoutSeconds} s: TensorSwap's for silence, and torchft's`)
  console.log('  for heartbeats, for joining a quorum and for an all-reduce.')
  const mend = () => setLink(hosts.at(-1), 'up')
  const faults = {
    'kill -9': (worker) => worker.process.kill('SIGKILL'),
    'a machine vanishes': () => setLink(hosts.at(-1), 'down'),
  }
  for (const [fault, lose] of Object.entries(faults)) {
    const costs = []
    for (const library of [OURS, 'torchft']) {
      const cost = await tried(library, () => costOf(bench, hosts, library, lose).finally(mend))
      if (cost === undefined) continue
      bench.note(`${fault}, ${NAMES[library]}`, cost.lost, `s lost, where a round takes ${cost.usual.toFixed(2)} s`)
      costs.push(cost.lost)
    }
    if (costs.length === 2) bench.target(`${fault}, time lost over torchft's`, costs[0] / costs[1], { atMost: 1 })
  }
}
