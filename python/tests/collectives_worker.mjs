// The Node half of a group whose other worker is in test_group_collectives.py. It prints what it has been given.
import { createPeer } from '../../dist/index.js'

const peer = await createPeer({ listen: ['127.0.0.1:0'], lanePort: 0 })
const group = await peer.joinGroup(process.argv[2])
await group.barrier({ step: 1 })
const { rank, size } = group
const sent = await group.broadcast({ tensor: Uint8Array.of(rank, 255) }, { src: 1 - rank, step: 2 })
const gathered = await group.allGather({ tensor: Int32Array.of(7, rank) })
const mixed = { count: BigInt64Array.of(2n ** 60n), fine: Float64Array.of(2 ** -40), w: Float32Array.of(1) }
const { tensors: sums } = await group.allReduce(mixed, { wire: 'bf16' })
const { tensors: most } = await group.allReduce({ tensor: Float32Array.of(-0, 5) }, { op: 'max' })
const arrays = [
  sent.tensors.tensor,
  ...gathered.tensors.map(({ tensor }) => tensor),
  ...Object.values(sums),
  most.tensor,
]
console.log(JSON.stringify({ rank, size, hex: arrays.map(({ buffer }) => Buffer.from(buffer).toString('hex')) }))
await group.leave()
await peer.stop()
