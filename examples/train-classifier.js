// Four processes train one small classifier. One is killed, and a new one joins and is given the state.
// Usage: node examples/train-classifier.js [--wire exact|bf16|int8] [--steps 200] [--unharmed] [--alone]
import { fork } from 'node:child_process'
import { once } from 'node:events'
import { parseArgs } from 'node:util'
import { createPeer } from 'tensorswap'
import { BATCH, batchOf, digestOf, gradientsOf, initialWeights, update } from './classifier.js'

const WORKERS = 4
const flag = { type: 'boolean' }
const { values: options } = parseArgs({
  options: {
    wire: { type: 'string', default: 'exact' },
    steps: { type: 'string', default: '200' },
    unharmed: flag,
    alone: flag,
    shard: { type: 'string' },
  },
})
const steps = Number(options.steps)
const [killAt, rejoinAt] = options.unharmed ? [] : [Math.floor(steps / 4), Math.floor(steps / 2)]
const listen = ['127.0.0.1:0']

function report(name, weights, more) {
  const { loss } = gradientsOf(weights, batchOf('test', 1024))
  console.log(JSON.stringify({ name, loss, digest: digestOf(weights), ...more }))
}

async function work(shard) {
  const peer = await createPeer({ listen, lanePort: 0 })
  const group = await peer.joinGroup(process.env.GROUP_TICKET)
  let [weights, step, fewest] = [initialWeights(), 0, WORKERS]
  while (step < steps) {
    const { state } = await group.syncState(() => ({ tensors: weights, metadata: { step } }))
    if (state !== undefined) [weights, step] = [state.tensors, state.metadata.step]
    const { gradients } = gradientsOf(weights, batchOf(`${step} ${shard}`, BATCH))
    const { tensors, contributors } = await group.allReduce(gradients, {
      op: 'mean',
      weight: BATCH,
      wire: options.wire,
    })
    fewest = Math.min(fewest, contributors.length)
    // A step this small is over before a new process has started, so the others hold here until it has joined.
    if (step === rejoinAt && contributors.length < WORKERS) continue
    update(weights, tensors)
    if (++step === killAt) process.send('ready to be killed')
  }
  report(`worker ${shard}`, weights, { fewest })
  await group.leave()
  await peer.stop()
  process.disconnect()
}

async function launch() {
  const peer = await createPeer({ listen, lanePort: 0 })
  // With a quorum of three, the fourth might start late and miss a step, which is harmless but is not the same run.
  const { ticket } = await peer.createGroup({ minWorkers: options.unharmed ? WORKERS : WORKERS - 1 })
  const start = (shard) =>
    fork(new URL(import.meta.url), [...process.argv.slice(2), '--shard', shard], {
      env: { ...process.env, GROUP_TICKET: ticket },
    })
  const workers = Array.from({ length: WORKERS }, (_, shard) => start(String(shard)))
  const ends = workers.map((worker) => once(worker, 'exit'))
  if (!options.unharmed) {
    const victim = await Promise.any(workers.map((worker, shard) => once(worker, 'message').then(() => shard)))
    workers[victim].kill('SIGKILL')
    console.error(`killed worker ${victim}, and started another`)
    ends[victim] = once(start(String(victim)), 'exit')
  }
  if ((await Promise.all(ends)).some(([status]) => status !== 0)) process.exitCode = 1
  await peer.stop()
}

/** The same batches in one process, to compare with. */
function trainAlone() {
  const weights = initialWeights()
  for (let step = 0; step < steps; step++) {
    const batch = Array.from({ length: WORKERS }, (_, shard) => batchOf(`${step} ${shard}`, BATCH)).flat()
    update(weights, gradientsOf(weights, batch).gradients)
  }
  report('alone', weights)
}

if (options.alone) trainAlone()
else if (options.shard === undefined) await launch()
else await work(options.shard)
