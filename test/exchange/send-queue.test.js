import { describe, expect, it } from 'vitest'
import { lifted } from '../../dist/exchange/rank.js'
import { MAX_WANTED_BLOCKS, SendQueue } from '../../dist/exchange/send-queue.js'

const MIB = 2 ** 20
const range = (first, count) => Array.from({ length: count }, (_, index) => first + index)
const want = (blocks, rest) => ({ blocks, priority: 50, msLeft: Infinity, order: 0, rerank: false, ...rest })

function queueOf(...wants) {
  const queue = new SendQueue(new Uint32Array(70_000).fill(MIB).fill(10, 0, 1))
  for (const each of wants) queue.add(each, 0)
  return queue
}

describe('a deadline', () => {
  it.each([
    [5000, 0, 0],
    [4999, 0, 100],
    [9000, 4001, 100],
    [1000, 0, 100],
    [999, 0, 200],
    [100, 5000, 200],
    [-1, 0, 300],
  ])('%i ms away with %i ms to fetch lifts low to %i', (msLeft, fetchMs, expected) => {
    expect(lifted(0, msLeft, fetchMs)).toBe(expected)
  })

  it('never lowers a priority', () => {
    expect(lifted(999, -1, 0)).toBe(999)
  })
})

describe('the sender', () => {
  it('goes by priority, then deadline, then order, then arrival, and never by size', () => {
    const queue = queueOf(
      want([5], { order: 2 }),
      want([0], { order: 2 }),
      want([4], { order: 1 }),
      want([3], { order: 9, msLeft: 90_000 }),
      want([2], { order: 9, msLeft: 60_000 }),
      want([1], { order: 9, priority: 51 }),
    )
    expect(queue.take(Infinity, 0)).toEqual([1, 2, 3, 4, 5, 0])
  })

  it('lifts a want as its deadline nears, without being told', () => {
    const queue = queueOf(want(range(1, 5), { priority: 150 }), want([9], { priority: 0, msLeft: 10_000 }))
    expect([0, 6000, 9500].flatMap((now) => queue.take(MIB, now))).toEqual([1, 2, 9])
  })

  it('reranks only what is still queued', () => {
    const queue = queueOf(want([1, 2, 3]))
    queue.take(MIB, 0)
    queue.add(want([1, 3, 7], { priority: 200, rerank: true }), 0)
    expect(queue.take(Infinity, 0)).toEqual([3, 2])
  })

  it('sends a block once however often it is wanted, and not at all once cancelled', () => {
    const queue = queueOf(want([1, 2, 1]), want([2, 3]))
    queue.cancel([3])
    expect(queue.take(Infinity, 0)).toEqual([1, 2])
  })

  it('gives the oldest want one sixteenth of the bytes', () => {
    const queue = queueOf(want(range(1, 100), { priority: 0 }), want(range(1000, 1000), { priority: 300 }))
    const oldest = queue.take(808 * MIB, 0).filter((block) => block < 1000)
    expect(oldest).toEqual(range(1, 50))
  })

  it('refuses more wants than the limit', () => {
    const queue = queueOf(want(range(0, MAX_WANTED_BLOCKS)))
    expect(() => queue.add(want([69_999]), 0)).toThrow(/more than 65,536 blocks/)
  })
})
