import { createHash } from 'node:crypto'
import fc from 'fast-check'
import { describe, expect, it, vi } from 'vitest'
import { FrameBuffer, PAUSE_FRAME, promiseAnother } from '../../dist/lane/frames.js'
import { BlockIo, HASH_WAYS } from '../../dist/store/blocks/block-io.js'
import { tableOf } from '../../dist/store/blocks/holding.js'
import { BlockWriter } from '../../dist/worker/block-writer.js'
import { CodedFrames } from '../../dist/worker/coded-frames.js'
import { WorkerLane } from '../../dist/worker/worker-lane.js'
import { pair, roundEnd } from '../support/lanes.js'
import { seededBytes } from '../support/random.js'
import { frameOf } from '../support/scripted-peer.js'

const BLOCKS = Array.from({ length: 41 }, (_, block) => seededBytes(block === 40 ? 2 ** 20 : 1000, block))
const DIGESTS = Buffer.concat(BLOCKS.map((bytes) => createHash('sha256').update(bytes).digest()))
const pairFrom = (first) => frameOf([first, first + 1], Buffer.concat(BLOCKS.slice(first, first + 2)))

function codedFrame(block, length = BLOCKS[block].length) {
  const buffer = new FrameBuffer()
  buffer.payload.set(BLOCKS[block])
  return Buffer.from(buffer.sealCoded([{ block, length, method: 0 }], length))
}

/** A worker's lane at the far end of a real one. Its events are the blocks that it delivers, and then how it ended. */
async function receiver(tls, { hasModel = true } = {}) {
  const io = new BlockIo()
  const lengths = Uint32Array.from(BLOCKS, ({ length }) => length)
  const model = tableOf({ digests: DIGESTS, lengths, blockCount: BLOCKS.length }, 1)
  model.toMemory.fill(1)
  if (hasModel) io.models.set(1, model)
  const [events, ended] = [[], Promise.withResolvers()]
  let heardBytes = 0
  const emit = ({ type, bytes = 0, delivery, reason, badBlock }) => {
    heardBytes += bytes
    if (type === 'closed') ended.resolve([...events, badBlock === undefined ? reason : { badBlock }])
    if (delivery === undefined) return
    expect(Buffer.concat(delivery.blocks.map((block) => BLOCKS[block])).equals(delivery.data)).toBe(true)
    events.push(...delivery.blocks)
  }
  const writer = new BlockWriter(io)
  const options = { io, writer, coded: new CodedFrames(io, writer), emit }
  const lane = new WorkerLane(1, { close: () => far.socket.destroy() }, options)
  const closed = (problem) => lane.close(problem ?? 'the end')
  const handler = { kind: 'blocks', sink: lane.sink, open() {}, push: (bytes) => lane.push(bytes), closed }
  const [near, far] = await pair(roundEnd('addon'), { tls, handler })
  await near.opened
  const send = (...pieces) => near.socket.write(pieces, () => {})
  const finish = (...pieces) => {
    send(...pieces)
    near.socket.end()
    return ended.promise
  }
  return { send, finish, events, heardBytes: () => heardBytes, hashings: vi.spyOn(io, 'mismatches') }
}

describe.each(['addon', 'node:tls'])('a lane that receives with %s', (tls) => {
  it('delivers the frames that have come, and waits for no other to hash them with', async () => {
    const { send, events, hashings } = await receiver(tls)
    const firsts = Array.from({ length: 19 }, (_, index) => 2 * index)
    send(...firsts.map(pairFrom), pairFrom(38).subarray(0, 100))
    await vi.waitFor(() => expect(events).toEqual([...Array(38).keys()]), 30_000)
    expect(hashings).toHaveBeenCalledTimes(tls === 'addon' ? 0 : 19)
  })

  it.each([
    ['the frame that was promised', pairFrom(2), [0, 1, 2, 3]],
    ['a pause', PAUSE_FRAME, [0, 1]],
  ])('delivers a frame that has promised another once it gets %s', async (_, next, blocks) => {
    const { send, events, heardBytes } = await receiver(tls)
    const first = pairFrom(0)
    promiseAnother(first)
    send(first)
    await vi.waitFor(() => expect(heardBytes()).toBe(first.length), 30_000)
    expect(events).toEqual(tls === 'addon' && HASH_WAYS >= 4 ? [] : [0, 1])
    send(next)
    await vi.waitFor(() => expect(events).toEqual(blocks), 30_000)
  })

  it('delivers plain and coded frames in order up to its end, and counts each byte once', async () => {
    const { finish, heardBytes } = await receiver(tls)
    const frames = [pairFrom(4), codedFrame(9), frameOf([40], BLOCKS[40]), pairFrom(0), pairFrom(2).subarray(0, 50)]
    expect(await finish(...frames)).toEqual([4, 5, 9, 40, 0, 1, 'the end'])
    expect(heardBytes()).toBe(Buffer.concat(frames).length)
  })

  it('delivers nothing from a wrong frame on, and names the block', async () => {
    const { finish } = await receiver(tls)
    const wrong = pairFrom(2)
    wrong[wrong.length - 1] ^= 1
    expect(await finish(pairFrom(0), wrong, pairFrom(4))).toEqual([0, 1, { badBlock: 3 }])
  })

  it.each([
    ['is of the unknown kind 9', Buffer.from('0900010005000000', 'hex')],
    ['has the unknown flags 2', Buffer.from('0102010005000000', 'hex')],
    ['is of the unknown kind 3', Buffer.from('0300010000000000', 'hex')],
    ['has 0 blocks', Buffer.from('0100000005000000', 'hex')],
    ['has 4,097 blocks', Buffer.from('0100011005000000', 'hex')],
    ['has 2,097,153 bytes', Buffer.from('0100010001002000', 'hex')],
    ['names a block that the model lacks', frameOf([41], BLOCKS[0])],
    ['is not as long as its blocks', frameOf([0, 1], BLOCKS[0])],
    ['is not as long as its blocks', codedFrame(0, 999)],
    ['stands for 3,145,728 bytes', Buffer.from(`0200030003000000${'280000000100000001000000'.repeat(3)}`, 'hex')],
  ])('ends at a frame that %s', async (problem, frame) => {
    const { finish } = await receiver(tls)
    expect(await finish(pairFrom(0), frame, pairFrom(2))).toEqual([0, 1, `a frame ${problem}`])
  })

  it('takes no frame before it has a model', async () => {
    const { finish } = await receiver(tls, { hasModel: false })
    expect(await finish(pairFrom(0))).toEqual(['a frame came before anything was wanted'])
  })
})

it('reads damaged frames in the addon exactly as in TypeScript', async () => {
  const good = Buffer.concat([pairFrom(0), codedFrame(7), pairFrom(2)])
  const starts = [0, pairFrom(0).length, good.length - pairFrom(2).length]
  const change = fc.tuple(fc.constantFrom(...starts), fc.nat(24), fc.integer({ min: 1, max: 255 }))
  const property = fc.asyncProperty(fc.array(change, { minLength: 1, maxLength: 2 }), async (changes) => {
    const bytes = Buffer.from(good)
    for (const [start, at, bits] of changes) bytes[start + at] ^= bits
    const [native, portable] = await Promise.all(
      ['addon', 'node:tls'].map(async (tls) => (await receiver(tls)).finish(bytes)),
    )
    expect(native).toEqual(portable)
  })
  await fc.assert(property, { seed: 1, numRuns: 100 })
})
