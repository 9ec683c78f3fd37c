// A training loop that carries on through errors as docs/guides/gradients.md says to, until SIGTERM.
import { createHash, randomInt } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { createPeer } from '../../dist/index.js'
import { seededBytes } from '../support/random.js'
import { lieAboutChunks } from './lies.js'

const { ticket, peer: options, elements, wire } = JSON.parse(process.argv[2])
const OFFSETS = 65_536
const LARGEST = 16
const RETRY_MS = 200
/** Small whole numbers, whose sums are exact in bf16 too. */
const TABLE = new Float32Array(seededBytes(elements + OFFSETS, 'gradients')).map((byte) => (byte % 33) - LARGEST)

const say = (event, fields) => console.log(JSON.stringify({ event, ...fields }))
const digestOf = (data) => createHash('sha256').update(data).digest('hex').slice(0, 16)

/** Anyone can work out what any worker gave to any round. */
function gradientOf(id, round) {
  const offset = Number.parseInt(digestOf(`${id} ${round}`), 16) / 2 ** 64
  return TABLE.subarray(Math.floor(offset * OFFSETS)).subarray(0, elements)
}

function errorOf(sum, contributors, round) {
  const inputs = contributors.map((id) => gradientOf(id, round))
  let worst = 0
  for (let at = 0; at < elements; at++) {
    let rest = sum[at]
    for (const input of inputs) rest -= input[at]
    worst = Math.max(worst, Math.abs(rest))
  }
  return worst
}

/** Each input, and the sum, is off by half a step of int8 and by the residual before it. Four workers make most. */
const tolerance = wire === 'int8' ? (2 * 4 * LARGEST * 1.05) / 127 : 0

async function train(group, id, signal) {
  let model = { tensors: { w: new Float32Array(elements >> 1) }, metadata: { round: 0 } }
  const nonce = Float32Array.from({ length: 8 }, () => randomInt(100))
  for (let isMember = false; ; ) {
    try {
      model = (await group.syncState(() => model, { signal })).state ?? model
      isMember = true
      const expectedRound = model.metadata.round + 1
      say('reducing')
      const inputs = { gradient: gradientOf(id, expectedRound), nonce }
      const { tensors, contributors, round } = await group.allReduce(inputs, { wire, signal })
      const { w } = model.tensors
      for (let at = 0; at < w.length; at++) w[at] += tensors.gradient[at]
      model.metadata = { round, lineage: model.metadata.lineage ?? digestOf(tensors.nonce) }
      const error = errorOf(tensors.gradient, contributors, expectedRound)
      const bits = { digest: digestOf(tensors.gradient), state: digestOf(w) }
      say('round', { id, ...model.metadata, expectedRound, contributors, ...bits, error, tolerance })
    } catch (error) {
      if (!isMember || !['NO_QUORUM', 'WORKER_LOST'].includes(error.code)) throw error
      say('error', { code: error.code, message: error.message })
    }
  }
}

const stopped = new AbortController()
const { signal } = stopped
process.once('SIGTERM', () => stopped.abort())
lieAboutChunks()
const peer = await createPeer({ ...options, onWarning: (message) => say('warning', { message }) })
while (!signal.aborted) {
  let group
  try {
    group = await peer.joinGroup(ticket, { signal })
    say('joined', { id: peer.id })
    await train(group, peer.id, signal)
  } catch ({ code, message }) {
    if (!signal.aborted) say('error', { code, message })
  }
  await group?.leave()
  await sleep(RETRY_MS)
}
await peer.stop()
