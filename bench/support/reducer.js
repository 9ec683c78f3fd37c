// Times allReduce as gloo.py times Gloo: a tiny round lines the workers up before each one that counts.
import { readFileSync } from 'node:fs'
import { createPeer } from '../../dist/index.js'

const { ticket, address, workers, elements, rounds, wire, reuses, maxMemoryBytes } = JSON.parse(process.argv[2])
const say = (event) => console.log(JSON.stringify(event))
const residentMib = (field) =>
  Number(new RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync('/proc/self/status', 'utf8'))[1]) / 1024

const peer = await createPeer({ listen: [`${address}:0`], lanePort: 0, maxMemoryBytes })
const made = ticket ?? (await peer.createGroup({ minWorkers: workers })).ticket
say({ event: 'group', ticket: made })
const group = await peer.joinGroup(made)
const w = new Float32Array(elements)
for (let at = 0; at < elements; at++) w[at] = Math.random() + Math.random() + Math.random() - 1.5
const into = reuses ? { w: new Float32Array(elements) } : undefined
const lineUp = () => group.allReduce({ tiny: new Float32Array(1) })
await lineUp()
const beforeMib = residentMib('VmRSS')
const times = []
for (let round = 0; round < rounds; round++) {
  await lineUp()
  const startedAt = performance.now()
  await group.allReduce({ w }, { wire, into })
  times.push(performance.now() - startedAt)
}
await lineUp()
say({ event: 'times', times, addedMib: residentMib('VmHWM') - beforeMib })
await group.leave()
await peer.stop()
