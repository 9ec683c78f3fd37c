import { multiaddr } from '@multiformats/multiaddr'
import { expect, it, onTestFinished, vi } from 'vitest'
import { LANES_FEATURE } from '../../dist/host/names.js'
import { LaneListener } from '../../dist/lane/listener.js'
import { LaneMessage } from '../../dist/lane/wire.js'
import { answerAdmission, requestAdmission } from '../../dist/session/admission.js'
import { BlockLanes } from '../../dist/swarm/block-lanes.js'
import { WorkerPool } from '../../dist/worker/pool.js'
import { dial, startHost } from '../support/scripted-peer.js'

const ADMITTER = { keys: [new Uint8Array(32)], featuresFor: () => [LANES_FEATURE] }

async function lanesOf(session) {
  const pool = new WorkerPool()
  const listener = new LaneListener(pool, () => {})
  await listener.listen('127.0.0.1', 0)
  const [end, openLane] = [{ broke: vi.fn(), fellBack: vi.fn(), openCount: 0 }, pool.openLane.bind(pool)]
  pool.openLane = (command, onEvent) =>
    openLane(command, (event) => {
      if (command.type !== 'mainThread') end.openCount += { open: 1, closed: -1 }[event.type] ?? 0
      onEvent(event)
    })
  const callbacks = { roundTripMs: () => 1000, heard() {}, sending() {}, ready() {} }
  end.lanes = new BlockLanes({ ...end, ...callbacks, session, pool, listener, modelId: 1 })
  session.stream.on(LaneMessage, end.lanes.handlers)
  session.stream.listen()
  onTestFinished(() => {
    end.lanes.close()
    listener.close()
    return pool.stop()
  })
  return end
}

it('closes idle lanes for either end or both, and opens new ones when blocks are wanted', async () => {
  const answered = Promise.withResolvers()
  const server = await startHost((link) => answered.resolve(answerAdmission(link, () => [ADMITTER])))
  const dialled = await requestAdmission(await dial(await startHost(), multiaddr(server.addresses[0])), ADMITTER)
  const ends = await Promise.all([dialled, (await answered.promise)[1]].map(lanesOf))
  const expectLanes = (count) =>
    expect
      .poll(() => ends.flatMap((end) => [end.lanes.count, end.openCount]), { timeout: 30_000 })
      .toEqual(Array(4).fill(count))

  for (const resting of [[ends[0]], [ends[1]], ends]) {
    await expectLanes(1)
    for (const { lanes } of resting) lanes.rest()
    await expectLanes(0)
    const [wanter, sender] = resting[0] === ends[0] ? ends : ends.toReversed()
    wanter.lanes.wake()
    // The first blocks do not wait for the new lane.
    expect(sender.lanes.freeOutlet()).toBeDefined()
  }
  await expectLanes(1)
  for (const { broke, fellBack } of ends) expect([broke.mock.calls, fellBack.mock.calls]).toEqual([[], []])
})
