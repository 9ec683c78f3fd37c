// The loop of docs/guides/gradients.md, which joins again when it has lost the group. SIGUSR2 has it make its next mistake,
// and SIGTERM has all the workers stop after the same round.
import { createHash, randomInt } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { createPeer } from '../../dist/index.js'
import { seededRandom } from './random.js'

const { ticket, seed, wire, mistakes = [], misfit } = JSON.parse(process.argv[2])
const LENGTH = 20_011
const PAUSE_MS = 15
const FAILED_ROUND = ['NO_QUORUM', 'WORKER_LOST', 'SHAPE_MISMATCH', 'BAD_ARGUMENT']
const LOST_GROUP = ['COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN', 'DROPPED', 'REFUSED']

const say = (event, fields) => console.log(JSON.stringify({ event, ...fields }))
const digestOf = (data) => createHash('sha256').update(data).digest('hex').slice(0, 16)
const random = seededRandom(seed)
let weights = { w: (misfit === 'state' ? Float64Array : Float32Array).from({ length: LENGTH }, random) }
let [step, mistake, wantsStop] = [0, undefined, false]
process.on('SIGUSR2', () => (mistake = mistakes.shift()))
process.on('SIGTERM', () => (wantsStop = true))

/** Returns whether to stop. */
async function trainOneStep(group) {
  const { state } = await group.syncState(() => ({ tensors: weights, metadata: { step } }))
  if (state) [weights, step] = [state.tensors, state.metadata.step]
  const slip = mistake
  mistake = undefined
  const length = LENGTH + Number(slip === 'shape' || misfit === 'call')
  let gradient = Float32Array.from({ length }, (_, at) => (weights.w[at] ?? 0) - random())
  let isLast = false
  if (slip !== 'skip') {
    // The sum of the nonces names the round, and that of the steps shows whose calls were paired.
    const marks = Float32Array.of(step, Number(wantsStop), randomInt(2 ** 20), randomInt(2 ** 20))
    const { tensors: counted, contributors } = await group.allReduce({ marks })
    const weight = slip === 'refusal' ? Number.NaN : 1
    gradient = (await group.allReduce({ gradient }, { op: 'mean', weight, wire })).tensors.gradient
    isLast = counted.marks[1] > 0
    const workers = contributors.length
    const bits = digestOf(weights.w) + digestOf(gradient)
    say('round', { name: digestOf(counted.marks), step, meanStep: counted.marks[0] / workers, workers, bits })
  }
  for (let at = 0; at < LENGTH; at++) weights.w[at] -= 0.1 * gradient[at]
  step++
  return isLast
}

const peer = await createPeer({ listen: ['127.0.0.1:0'], lanePort: 0, timeoutMs: 60_000 })
const before = digestOf(weights.w)
let group
for (let isOver = false; !isOver; await sleep(PAUSE_MS)) {
  try {
    group ??= await peer.joinGroup(ticket)
    isOver = await trainOneStep(group)
  } catch ({ code, message }) {
    say('error', { code, message })
    if (FAILED_ROUND.includes(code)) continue
    await group?.leave()
    group = undefined
    isOver = !LOST_GROUP.includes(code)
  }
}
say('end', { step, digest: digestOf(weights.w), isUnchanged: digestOf(weights.w) === before })
await group?.leave()
await peer.stop()
