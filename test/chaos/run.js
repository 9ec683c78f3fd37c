// npm run chaos. See docs/contributing/faults.md.
import { setMaxListeners } from 'node:events'
import { availableParallelism } from 'node:os'
import { InvalidArgumentError, program } from 'commander'
import { campaign, cellsOf, tableOf } from './campaign.js'
import { FULL_RUNS } from './plan.js'

/** A run spends most of its time waiting on slow links and timeouts. */
const JOBS_PER_CORE = 4

const countFrom = (least) => (text) => {
  if (!/^\d{1,9}$/.test(text) || Number(text) < least) throw new InvalidArgumentError(`Give a count from ${least}.`)
  return Number(text)
}
const { runs, seed, jobs } = program
  .name('npm run chaos --')
  .option('--runs <n>', 'how many seeds to run', countFrom(1), FULL_RUNS)
  .option('--seed <n>', 'the first seed', countFrom(0), 0)
  .option('--jobs <n>', 'how many to run side by side', countFrom(1), JOBS_PER_CORE * availableParallelism())
  .parse()
  .opts()
if (process.getuid() !== 0) program.error('network namespaces and mounts need root')

const interruption = new AbortController()
setMaxListeners(0, interruption.signal)
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => interruption.abort())

function onOutcome({ plan, landed, problem, state, seconds }) {
  const faults = plan.faults.map(
    ({ kind, victim }) => `${kind} ${victim}${problem || landed.includes(kind) ? '' : ' (missed)'}`,
  )
  console.log(
    `${problem ? 'FAIL' : 'ok  '} ${plan.seed} ${plan.scenario}, ${seconds.toFixed(1)} s: ${faults.join(', ')}`,
  )
  if (problem) console.log(`${problem}\n${state}`.replace(/^/gm, '     '))
}

const startedAt = performance.now()
const seeds = Array.from({ length: runs }, (_, index) => seed + index)
const outcomes = await campaign(seeds, { jobs, signal: interruption.signal, onOutcome })
const [cells, failed] = [cellsOf(outcomes), outcomes.filter(({ problem }) => problem)]
const untried = outcomes.length < FULL_RUNS ? [] : cells.filter(({ landed }) => landed === 0)
console.log(`\n${tableOf(cells)}\n`)
for (const { scenario, kind } of untried) console.log(`${kind} never landed in ${scenario}`)
for (const { plan, problem } of failed)
  console.log(`${problem.split('\n')[0]}\n  replay: npm run chaos -- --seed ${plan.seed} --runs 1`)
console.log(
  `${outcomes.length} runs, ${failed.length} failed, in ${Math.round((performance.now() - startedAt) / 1000)} s`,
)
process.exitCode = interruption.signal.aborted ? 130 : Number(failed.length + untried.length > 0)
