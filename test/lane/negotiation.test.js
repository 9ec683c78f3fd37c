import { expect, it, onTestFinished } from 'vitest'
import { LaneListener } from '../../dist/lane/listener.js'
import { LaneNegotiation } from '../../dist/lane/negotiation.js'
import { WorkerPool } from '../../dist/worker/pool.js'

const RECEIVERS = {
  laneOffer: 'receiveOffer',
  noLane: 'receiveNoLane',
  wantLanes: 'receiveWant',
  moreLanes: 'receiveMore',
}

/** Two ends with real lanes between them. The first is the session's dialer, and each listens unless it is told not to. */
async function negotiated(listens = [true, true]) {
  const pool = new WorkerPool()
  const ends = listens.map(() => ({ listener: new LaneListener(pool, () => {}), count: 0 }))
  for (const [side, { listener }] of ends.entries()) if (listens[side]) await listener.listen('127.0.0.1', 0)
  for (const [side, end] of ends.entries()) {
    const send = (_, message) => {
      const [[kind, body]] = Object.entries(message)
      setImmediate(() => ends[1 - side].negotiation[RECEIVERS[kind]](body))
    }
    end.negotiation = new LaneNegotiation({
      session: { isDialer: side === 0, remoteIp: '127.0.0.1', stream: { send } },
      listener: end.listener,
      firstCount: 1,
      open: (command, onEvent) => pool.openLane({ ...command, modelId: 1 }, onEvent),
      opened: () => end.count++,
      failed() {},
    })
  }
  onTestFinished(() => {
    for (const { listener } of ends) listener.close()
    return pool.stop()
  })
  const expectLanes = (count) =>
    expect.poll(() => ends.map((end) => end.count), { timeout: 30_000 }).toEqual([count, count])
  await expectLanes(1)
  return { ends, expectLanes }
}

it.each([
  ['both ends listen', [true, true]],
  ["only the session's dialer listens", [true, false]],
])('opens further lanes for either end, up to the limit, when %s', async (_, listens) => {
  const { ends, expectLanes } = await negotiated(listens)
  ends[0].negotiation.grow(3)
  await expectLanes(3)
  ends[1].negotiation.grow(6)
  await expectLanes(6)
  for (const { negotiation } of ends) negotiation.grow(1000)
  await expectLanes(32)
  expect(ends.map(({ listener }) => listener.spareLanes)).toEqual([33, 33])
})

it.each([0, 1])('opens only the lanes that end %i can spare, and gives them back', async (side) => {
  const { ends, expectLanes } = await negotiated()
  ends[side].listener.spareLanes = 2
  ends[1 - side].negotiation.grow(16)
  await expectLanes(3)
  expect(ends[side].listener.spareLanes).toBe(0)
  for (const { negotiation } of ends) negotiation.close()
  expect([ends[side].listener.spareLanes, ends[1 - side].listener.spareLanes]).toEqual([2, 64])
})
