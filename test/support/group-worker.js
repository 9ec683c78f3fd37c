// Joins a group and sums, for `rounds` or until it fails. It prints an event for each round.
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { createPeer } from '../../dist/index.js'

const script = JSON.parse(process.argv[2])
const {
  ticket,
  value = 1,
  length = 100_001,
  rounds = Number.POSITIVE_INFINITY,
  busyMs = {},
  peer: options,
  join,
} = script
const say = (event, fields) => console.log(JSON.stringify({ event, ...fields }))
/** Only the bridge can join as a rank of a site, so that needs the peer behind the library's. */
async function startPeer(given) {
  if (script.site === undefined) return createPeer(given)
  const local = new (await import('../../dist/peer/peer.js')).LocalPeer(given)
  await local.start()
  return local
}
const peer = await startPeer({
  listen: ['127.0.0.1:0'],
  lanePort: 0,
  onWarning: (message) => say('warning', { message }),
  ...options,
})
try {
  const group = await peer.joinGroup(ticket, join, script.site)
  const started = script.startsOnSignal && once(process, 'SIGUSR2')
  say('joined', { id: peer.id })
  await started
  const w = new Float32Array(length).fill(value)
  for (let count = 0; count < rounds; count++) {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, busyMs[count] ?? 10)
    const startedAt = performance.now()
    const { tensors, contributors, round, metrics } = await group.allReduce({ w })
    const digest = createHash('sha256').update(tensors.w).digest('hex')
    say('round', { round, contributors, sum: tensors.w.at(-1), digest, metrics, ms: performance.now() - startedAt })
  }
  await group.leave()
} catch ({ code, message }) {
  say('error', { code, message })
}
await peer.stop()
