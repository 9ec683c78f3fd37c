import { createHash } from 'node:crypto'
import { setImmediate as nextTurn } from 'node:timers/promises'
import { describe, expect, it, vi } from 'vitest'
import { BlockIo } from '../../dist/store/blocks/block-io.js'
import { tableOf } from '../../dist/store/blocks/holding.js'
import { BlockWriter } from '../../dist/worker/block-writer.js'
import { WorkerLane } from '../../dist/worker/worker-lane.js'
import { seededBytes } from '../support/random.js'
import { frameOf } from '../support/scripted-peer.js'

const BLOCKS = Array.from({ length: 12 }, (_, block) => seededBytes(1000, block))
const pairFrom = (first) => frameOf([first, first + 1], Buffer.concat(BLOCKS.slice(first, first + 2)))

function receiver(hashWays) {
  const io = new BlockIo()
  const digests = Buffer.concat(BLOCKS.map((bytes) => createHash('sha256').update(bytes).digest()))
  const model = tableOf({ digests, lengths: Uint32Array.from(BLOCKS, ({ length }) => length), blockCount: 12 }, 1)
  model.toMemory.fill(1)
  io.models.set(1, model)
  const events = []
  const emit = ({ type, delivery, badBlock }) => {
    if (type === 'closed') events.push({ badBlock })
    if (delivery === undefined) return
    expect(Buffer.from(delivery.data)).toEqual(Buffer.concat(delivery.blocks.map((block) => BLOCKS[block])))
    events.push(...delivery.blocks)
  }
  const lane = new WorkerLane(1, { close: () => {} }, { io, writer: new BlockWriter(io), hashWays, emit })
  return { lane, events, hashings: vi.spyOn(io, 'mismatches') }
}

describe.each([2, 8])('a receiver that hashes %i blocks side by side', (hashWays) => {
  it('fills its ways from frames that came together, and waits for no other', async () => {
    const { lane, events, hashings } = receiver(hashWays)
    lane.push(Buffer.concat([...[0, 2, 4, 6, 8].map(pairFrom), pairFrom(10).subarray(0, 100)]))
    await nextTurn()
    expect(events).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    expect(hashings.mock.calls.map(([, blocks]) => blocks.length)).toEqual(hashWays === 8 ? [8, 2] : [2, 2, 2, 2, 2])
  })

  it('delivers what came whole before the lane ended', () => {
    const { lane, events } = receiver(hashWays)
    lane.push(pairFrom(4))
    lane.close('the other end closed it')
    expect(events).toEqual([4, 5, { badBlock: undefined }])
  })

  it.each(['goes on', 'ends'])(
    'delivers nothing from a wrong frame on, and names the block, if the lane %s',
    async (next) => {
      const { lane, events } = receiver(hashWays)
      const wrong = pairFrom(2)
      wrong[wrong.length - 1] ^= 1
      lane.push(Buffer.concat([pairFrom(0), wrong, pairFrom(4)]))
      if (next === 'ends') lane.close('the other end closed it')
      await nextTurn()
      expect(events).toEqual([0, 1, { badBlock: 3 }])
    },
  )
})
