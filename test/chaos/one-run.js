// Usage: one-run.js <seed>. Prints the outcome as one event.
import { channel } from './channel.js'
import { fetch } from './fetch.js'
import { origin } from './origin.js'
import { planOf } from './plan.js'
import { rounds } from './rounds.js'
import { Stage } from './stage.js'

const plan = planOf(Number(process.argv[2]))
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => stage.fail(new Error('interrupted')))
const stage = new Stage(plan)
const outcome = { event: 'outcome', landed: [] }
try {
  outcome.landed = await { fetch, channel, rounds, origin }[plan.scenario](stage)
  await stage.checkNoProcessIsLeft()
} catch (error) {
  outcome.problem = error.message
  outcome.state = stage.describe()
} finally {
  await stage.close()
}
console.log(JSON.stringify(outcome))
