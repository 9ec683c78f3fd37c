import { expect, it } from 'vitest'
import { sha256 } from '../support/folders.js'
import { startGroup } from '../support/groups.js'
import { startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'

const all = (groups, call) => Promise.all(groups.map((group) => call(group, group.rank)))
const errorsOf = (groups, call) => all(groups, (group, rank) => call(group, rank).then(String, (error) => error))
const tensorsOf = (rank) => ({
  large: new Uint8Array(seededBytes(1_600_001, `large ${rank}`)),
  none: new Float32Array(0),
  nan: new Float32Array(Uint32Array.of(0xff80_0001 + rank).buffer),
  fp8: { dtype: 'F8_E4M3', shape: [2, 1], data: Uint8Array.of(0xff, rank) },
})
const bytesOf = (tensors) => Object.entries(tensors).map(([name, tensor]) => `${name} ${sha256(tensor.data ?? tensor)}`)

it('broadcasts, gathers and reduces exactly, and fails unlike calls for all', async () => {
  const { peers, groups } = await startGroup(3)
  const [{ contributors }] = await all(groups, (group) => group.barrier({ step: 0 }))
  expect(groups.map(({ rank, size }) => [contributors[rank], size])).toEqual(peers.map(({ id }) => [id, 3]))

  const inputs = [0, 1, 2].map(tensorsOf)
  const expected = inputs.map(bytesOf)
  const [sent, gathered, nothing] = await Promise.all([
    all(groups, (group, rank) => group.broadcast(inputs[rank], { src: 1 })),
    all(groups, (group, rank) => group.allGather(inputs[rank])),
    all(groups, (group) => group.allGather(new Map())),
  ])
  for (const { tensors } of sent) expect(bytesOf(tensors)).toEqual(expected[1])
  for (const { tensors } of gathered) expect(tensors.map(bytesOf)).toEqual(expected)
  expect(nothing[0]).toMatchObject({ tensors: [new Map(), new Map(), new Map()], contributors, round: 4 })

  const mixed = { count: BigInt64Array.of(2n ** 60n + 1n), fine: Float64Array.of(1 + 2 ** -50), w: Float32Array.of(1) }
  const [{ tensors }] = await all(groups, (group) => group.allReduce(mixed, { wire: 'int8' }))
  expect([tensors.count[0], tensors.fine[0]]).toEqual([3n * 2n ** 60n + 3n, 3 + 3 * 2 ** -50])

  const n = Int32Array.of(2 ** 30)
  for (const [call, message] of [
    [(group) => group.allReduce({ n }), /'n' overflows I32: element 0 sums to 3221225472/],
    [(group) => group.allReduce({ n }, { op: 'max', weight: 0 }), /weight of 0, so there is no max/],
    [(group, rank) => group.allReduce({ n }, { op: rank ? 'max' : 'mean' }), /'n' is I32, which cannot hold a mean/],
    [(group, rank) => group.allReduce({ n }, { weight: rank ? 1 : 0.5 }), /'n' is I32, so weight must be a whole/],
    [(group, rank) => group.allReduce({ n }, { op: 'min', weight: rank }), /'min' takes a weight of 1/],
    [(group, rank) => group.allReduce({ n }, { op: 'min', wire: rank ? 'exact' : 'bf16' }), /wire must be exact/],
    [(group, rank) => group.broadcast({ n }, { src: rank ? 1 : 0 }), /src is [01] on \w+, but [01] on/],
    [(group, rank) => group.broadcast({ n }, { src: rank ? 1 : 3 }), /src must be/],
    [(group, rank) => (rank ? group.allGather({}) : group.barrier()), /the call is (barrier|allGather) on/],
    [(group, rank) => group.allGather({ n: new Uint8Array(rank ? 1 : 2) }), /"n" is U8 \[[12]\] on/],
    [(group, rank) => group.barrier({ step: rank ? 1 : 2 }), /step is [12] on/],
  ]) {
    // The barrier tells at once that a refused call was no exit, and shows that the calls still pair up.
    const [errors] = await Promise.all([errorsOf(groups, call), all(groups, (group) => group.barrier())])
    for (const error of errors) expect(error.message).toMatch(message)
  }
  expect(inputs.map(bytesOf)).toEqual(expected)
})

it('keeps ranks until a call succeeds, and counts late founders and joiners', async () => {
  const { ticket, groups } = await startGroup(1)
  const join = async () => (await startPeer()).joinGroup(ticket)
  const [first, second, third] = [groups[0], await join(), await join()]
  const places = (...some) => some.map(({ rank, size }) => `${rank}/${size}`)
  expect(places(first, second, third)).toEqual(['0/1', '1/2', '2/3'])
  const own = (rank) => ({ x: new Int32Array(5000).fill(rank) })
  for (const { tensors } of await all([first, second, third], (group, rank) => group.allGather(own(rank))))
    expect(tensors).toEqual([0, 1, 2].map(own))

  await first.leave()
  for (const error of await errorsOf([second, third], (group, rank) => group.broadcast(own(rank))))
    expect([error.code, error.message]).toEqual(['WORKER_LOST', expect.stringMatching(/of rank 0, has left/)])
  expect(places(second, third)).toEqual(['1/3', '2/3'])
  const [{ tensors }] = await all([second, third], (group, rank) => group.broadcast(own(rank), { src: 2 }))
  expect([tensors, places(second, third)]).toEqual([own(2), ['0/2', '1/2']])
  expect(places(await join(), second)).toEqual(['2/3', '0/2'])
})
