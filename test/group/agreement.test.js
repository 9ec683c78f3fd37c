import { expect, it } from 'vitest'
import { seededFloats, startGroup } from '../support/groups.js'
import { teamKey } from '../support/peers.js'

const stateOf = (seed, step, length = 70_001) => ({ tensors: { w: seededFloats(length, seed) }, metadata: { step } })
const ONE = { w: Float32Array.of(1) }

/** Gives the state that each worker has afterwards, or its error, and whether it took another's. */
function sync(groups, states) {
  const outcomeOf = async (group, own) => {
    const { state } = await group.syncState(() => own)
    return { state: state ?? own, isTaken: state !== undefined }
  }
  return Promise.all(groups.map((group, rank) => outcomeOf(group, states[rank]).catch((error) => error)))
}

it('gives founders the state with most steps, and that with most rounds once the group has been lost', async () => {
  const create = { keyFile: teamKey(), minWorkers: 2 }
  const { peers, ticket, groups, close } = await startGroup(3, { create })
  const [behind, ahead] = [stateOf(1, 3, 9), stateOf(2, 4, 9)]
  expect(await sync(groups, [behind, ahead, ahead])).toEqual(
    [true, false, false].map((isTaken) => ({ state: ahead, isTaken })),
  )

  await groups[0].leave()
  await Promise.all(groups.slice(1).map((group) => group.allReduce(ONE)))
  await close()
  await Promise.all(groups.map((group) => group.leave()))
  await peers[0].createGroup(create)
  const again = await Promise.all(peers.slice(0, 2).map((peer) => peer.joinGroup(ticket)))
  expect((await sync(again, [ahead, behind])).map(({ state }) => state)).toEqual([behind, behind])
})

it('turns away a worker that the state does not fit, and takes an aborted call for leaving', async () => {
  const { groups } = await startGroup(3, { create: { minWorkers: 1 } })
  const misfit = { tensors: { w: new Float64Array(70_001) } }
  const [first, second, error] = await sync(groups, [stateOf(1, 2), { tensors: {} }, misfit])
  expect(Buffer.from(second.state.tensors.w.buffer).equals(Buffer.from(first.state.tensors.w.buffer))).toBe(true)
  expect(error).toMatchObject({ code: 'SHAPE_MISMATCH', message: expect.stringContaining('and F64 [70001] here') })
  await expect(groups[2].allReduce(ONE)).rejects.toMatchObject({ code: 'CLOSED' })

  const aborted = groups[1].allReduce(ONE, { signal: AbortSignal.abort() })
  await expect(aborted).rejects.toMatchObject({ code: 'ABORTED', retryable: false })
  expect((await groups[0].allReduce(ONE)).contributors).toHaveLength(1)
  await groups[0][Symbol.asyncDispose]()
  await expect(groups[0].allReduce(ONE)).rejects.toMatchObject({ code: 'CLOSED' })
})
