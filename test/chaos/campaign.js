import { Child } from '../support/child.js'
import { HEAD_START, script } from './actor.js'
import { FAULTS, planOf, SCENARIOS } from './plan.js'

/** Each run has a process of its own, which a signal to ours does not reach until we pass it on. */
async function runOne(seed, signal) {
  const startedAt = performance.now()
  const child = new Child(['nice', `-n-${HEAD_START}`, ...script('one-run.js'), String(seed)], { detached: true })
  const stop = () => child.kill('SIGTERM')
  signal?.addEventListener('abort', stop)
  const { events, status, stderr } = await child.ended
  signal?.removeEventListener('abort', stop)
  const outcome = events[0] ?? { landed: [], problem: `the run itself ended with ${status}`, state: stderr }
  return { ...outcome, plan: planOf(seed), seconds: (performance.now() - startedAt) / 1000 }
}

/** Resolves to the outcomes of the seeds, without those that `signal` has cut short. */
export async function campaign(seeds, { jobs, signal, onOutcome = () => {} }) {
  const [waiting, outcomes] = [[...seeds], []]
  const work = async () => {
    while (waiting.length > 0 && !signal?.aborted) {
      const outcome = await runOne(waiting.shift(), signal)
      if (signal?.aborted) return
      outcomes.push(outcome)
      onOutcome(outcome)
    }
  }
  await Promise.all(Array.from({ length: jobs }, work))
  return outcomes
}

/** For each scenario and each fault that applies to it, how often it was planned and how often it landed. */
export function cellsOf(outcomes) {
  return Object.entries(SCENARIOS).flatMap(([scenario, kinds]) =>
    kinds.map((kind) => {
      const runs = outcomes.filter(({ plan }) => plan.scenario === scenario && plan.faults.some((f) => f.kind === kind))
      return { scenario, kind, planned: runs.length, landed: runs.filter(({ landed }) => landed.includes(kind)).length }
    }),
  )
}

export function tableOf(cells) {
  const scenarios = Object.keys(SCENARIOS)
  const rows = FAULTS.map((kind) => [
    kind,
    ...scenarios.map((scenario) => {
      const cell = cells.find((each) => each.scenario === scenario && each.kind === kind)
      return cell ? `${cell.landed}/${cell.planned}` : '-'
    }),
  ])
  const line = ([first, ...rest]) => first.padEnd(15) + rest.map((text) => text.padStart(10)).join('')
  return [['landed/planned', ...scenarios], ...rows].map(line).join('\n')
}
