import { expect, it } from 'vitest'
import { FramePool } from '../../dist/collective/frame.js'
import { Spread } from '../../dist/collective/operations/spread.js'
import { seededBytes, seededRandom } from '../support/random.js'

const WINDOW = 3
const CHUNK_BYTES = 1024
const LENGTHS = [0, 1, 100_001, 300]
const TOTAL_BYTES = 100_302

/** A gather on every rank, or with `src` a broadcast, joined by a list of the messages under way. */
function startRanks(count, src, { lengths = LENGTHS, late } = {}) {
  const contributors = Array.from({ length: count }, (_, rank) => `peer${rank}`)
  const messages = []
  const ranks = contributors.map((_, rank) => {
    const inputs = lengths.map((length, at) => ({ dtype: 'U8', data: seededBytes(length, `${rank} ${at}`) }))
    const own = { inputs, outputs: [], frames: new FramePool(), sentBytes: 0, acks: 0 }
    own.spread = new Spread({
      ...own,
      contributors,
      rank,
      source: src === undefined ? undefined : { id: `peer${src}`, rank: src },
      windows: contributors.map(() => WINDOW),
      chunkElements: CHUNK_BYTES / 4,
      newOutput: (length) => Buffer.alloc(length, 0xee),
      send(others, phase, slice, frame) {
        for (const to of others) messages.push({ from: rank, to, phase, slice, bytes: Buffer.from(frame.bytes) })
        if (phase === 'ack') own.acks++
        else own.sentBytes += others.length * CHUNK_BYTES
        frame.release()
      },
    })
    return own
  })
  for (const { spread } of ranks) {
    spread.start()
    for (const rank of ranks.keys()) if (rank !== late) spread.setWeight(rank, 1)
  }
  const deliver = ({ from, to, phase, slice, bytes }) => {
    const frame = ranks[to].frames.take(bytes.length)
    frame.bytes.set(bytes)
    ranks[to].spread.receive(from, phase, slice, frame)
  }
  const random = seededRandom(count)
  /** Delivers in a random order, and some messages twice. Those to `deaf` stay where they are. */
  const run = (deaf) => {
    for (;;) {
      const due = messages.filter(({ to }) => to !== deaf)
      if (due.length === 0) return
      const message = due[Math.floor(random() * due.length)]
      deliver(message)
      if (random() > 0.1) messages.splice(messages.indexOf(message), 1)
    }
  }
  return { ranks, messages, deliver, run }
}

function expectDone(ranks, expected) {
  for (const { spread, outputs, frames } of ranks) {
    expect([spread.isDone, frames.usedBytes]).toEqual([true, 0])
    expect(outputs.map((output, at) => output.equals(expected[at].data))).toEqual(expected.map(() => true))
  }
}

/** How many copies of the tensors a rank has sent. */
const copiesOf = ({ sentBytes }) => sentBytes / TOTAL_BYTES

it.each([1, 2, 3, 5])('broadcasts among %i, and no rank sends more than one copy', (count) => {
  const src = Math.floor(count / 2)
  const { ranks, run } = startRanks(count, src)
  run()
  expectDone(ranks, ranks[src].inputs)
  for (const [rank, own] of ranks.entries())
    expect(copiesOf(own)).toBeCloseTo(rank === src ? Math.min(1, count - 1) : (count - 2) / (count - 1), 1)
})

it.each([1, 2, 4])('gathers among %i, and each rank sends one copy to each other', (count) => {
  const { ranks, run } = startRanks(count)
  run()
  const everyInput = ranks.flatMap(({ inputs }) => inputs)
  expectDone(ranks, everyInput)
  for (const own of ranks) expect(copiesOf(own)).toBeCloseTo(count - 1, 1)
})

it.each([
  ['a gather', undefined, undefined, WINDOW],
  ['a broadcast', 0, undefined, WINDOW],
  ['a broadcast that it has not begun', 0, 3, 1],
])('sends a rank that takes nothing of %s only a window from each other', (_, src, late, window) => {
  const { ranks, messages, run } = startRanks(4, src, { late })
  run(3)
  const chunksFrom = (rank) => messages.filter(({ from, phase }) => from === rank && phase !== 'ack').length
  expect([0, 1, 2].map(chunksFrom)).toEqual([window, window, window])
  expect(ranks.some(({ spread }) => spread.isDone)).toBe(false)
  run()
  expect(ranks.every(({ spread }) => spread.isDone)).toBe(true)
})

it.each([undefined, 0])('acknowledges nothing in a round of one chunk, with a source of %s', (src) => {
  const { ranks, run } = startRanks(3, src, { lengths: [8] })
  run()
  expect(ranks.map(({ spread, acks }) => [spread.isDone, acks])).toEqual(ranks.map(() => [true, 0]))
})

it('neither takes nor passes on a chunk that is damaged or from the wrong rank', () => {
  const { ranks, messages, deliver, run } = startRanks(3, 0)
  const [first] = messages
  const waiting = messages.length
  const damaged = Buffer.from(first.bytes)
  damaged[damaged.length >> 1] ^= 1
  expect(() => deliver({ ...first, bytes: damaged })).toThrow('checksum mismatch in chunk 0 from rank 0')
  for (const wrong of [{ from: 2 }, { to: 2 }, { phase: 'gather' }, { from: 1, to: 0, phase: 'gather' }])
    expect(() => deliver({ ...first, ...wrong })).toThrow('does not owe')
  expect(() => deliver({ ...first, slice: 1e6 })).toThrow('in a round of')
  expect(messages.length).toBe(waiting)
  run()
  expectDone(ranks, ranks[0].inputs)
})
