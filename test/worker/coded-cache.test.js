import { once } from 'node:events'
import { Worker } from 'node:worker_threads'
import { describe, expect, it } from 'vitest'
import { MemoryBudget } from '../../dist/exchange/read-ahead.js'
import { CodedCache } from '../../dist/worker/coded-cache.js'
import { CodedKeeper } from '../../dist/worker/coded-keeper.js'
import { MIB } from '../support/folders.js'
import { seededBytes } from '../support/random.js'

function held(cache, modelId, block) {
  const into = Buffer.alloc(MIB)
  return into.subarray(0, cache.get(modelId, block, into))
}

describe('the cache of coded blocks', () => {
  it('holds the newest blocks whole, wherever the ring wraps, and no others', () => {
    const cache = new CodedCache(new SharedArrayBuffer(MIB))
    const blocks = Array.from({ length: 30 }, (_, block) => Buffer.from(seededBytes(200_001 + block, block)))
    for (const [block, bytes] of blocks.entries()) {
      cache.put(1, block, bytes)
      for (let old = Math.max(0, block - 4); old <= block; old++)
        expect(held(cache, 1, old).equals(old > block - 3 ? blocks[old] : Buffer.alloc(0))).toBe(true)
    }
    expect([held(cache, 1 + 8192, 29).length, held(cache, 1, 29 + 8192).length]).toEqual([0, 0])
    cache.clear()
    expect(held(cache, 1, 29).length).toBe(0)
  })

  it('gives its pages back when it is cleared', () => {
    const cache = new CodedCache(new SharedArrayBuffer(64 * MIB))
    const bytes = Buffer.alloc(MIB, 1)
    for (let block = 0; block < 64; block++) cache.put(1, block, bytes)
    const full = process.memoryUsage.rss()
    cache.clear()
    if (process.platform === 'linux') expect(full - process.memoryUsage.rss()).toBeGreaterThan(48 * MIB)
  })

  it('does without a lock that is never given back', () => {
    const memory = new SharedArrayBuffer(MIB)
    const cache = new CodedCache(memory)
    cache.put(1, 1, Buffer.alloc(9))
    new Int32Array(memory)[0] = 1
    expect(held(cache, 1, 1).length).toBe(0)
  })

  it('never gives one thread a block that another is overwriting', async () => {
    const source = `
      const { parentPort, workerData: { url, memory } } = require('node:worker_threads')
      import(url).then(({ CodedCache }) => {
        const [cache, into, counts] = [new CodedCache(memory), Buffer.alloc(50_000), { right: 0, wrong: 0 }]
        const blocks = Array.from({ length: 40 }, (_, block) => Buffer.alloc(40_000 + block, block))
        for (let turn = 0; turn < 20_000; turn++) {
          const [put, got] = [turn % 40, (turn * 7) % 40]
          cache.put(1, put, blocks[put])
          const length = cache.get(1, got, into)
          if (length > 0) counts[blocks[got].equals(into.subarray(0, length)) ? 'right' : 'wrong']++
        }
        parentPort.postMessage(counts)
      })`
    const url = new URL('../../dist/worker/coded-cache.js', import.meta.url).href
    const workerData = { url, memory: new SharedArrayBuffer(MIB) }
    const results = await Promise.all(
      [1, 2, 3].map(() => once(new Worker(source, { eval: true, workerData }), 'message')),
    )
    for (const [{ right, wrong }] of results) expect([right > 0, wrong]).toEqual([true, 0])
  })
})

describe('the memory for it', () => {
  it.each([
    [1024, 24],
    [64, 16],
    [15, 0],
  ])('of a budget of %i MiB is %i MiB, and only while there is a recipient', (limit, expected) => {
    const [budget, told, one, two] = [new MemoryBudget(limit * MIB), [], {}, {}]
    const keeper = new CodedKeeper((keeping) =>
      told.push(keeping && [keeping.memory.byteLength, keeping.recipients.get(7)]),
    )
    keeper.update(one, 7, false, budget)
    for (const session of [one, one, two]) keeper.update(session, 7, true, budget)
    const bytes = expected * MIB
    expect(budget.usedBytes).toBe(bytes)
    for (const session of [one, two, two]) keeper.update(session, 7, false, budget)
    expect([budget.usedBytes, told]).toEqual([0, bytes ? [[bytes, 1], [bytes, 2], [bytes, 1], undefined] : []])
  })

  it('waits until the budget has room', () => {
    const [budget, keeper, session] = [new MemoryBudget(64 * MIB), new CodedKeeper(() => {}), {}]
    budget.usedBytes = 50 * MIB
    keeper.update(session, 1, true, budget)
    expect([keeper.keeping, budget.usedBytes]).toEqual([undefined, 50 * MIB])
    budget.usedBytes = 0
    keeper.update(session, 1, true, budget)
    expect(budget.usedBytes).toBe(16 * MIB)
  })
})
