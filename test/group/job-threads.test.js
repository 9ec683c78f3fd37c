import { once } from 'node:events'
import { Worker } from 'node:worker_threads'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { Residuals } from '../../dist/collective/residuals.js'
import { JobThreads, roundThreads } from '../../dist/group/job-threads.js'
import { addon } from '../../dist/kernels/addon.js'
import { operand, Ranks } from '../collective/ranks.js'
import { sha256 } from '../support/folders.js'
import { seededFloats, startGroup } from '../support/groups.js'

const WIRES = ['exact', 'bf16', 'int8']
const TENSORS = { a: ['F32', 25_003], b: ['BF16', 777], c: ['F32', 1], d: ['F16', 1301], overflows: ['F32', 300] }

const digestOf = (arrays) => sha256(Buffer.concat(arrays))
const turn = () => new Promise(setImmediate)

function inputsOf(count) {
  return Array.from({ length: count }, (_, rank) =>
    Object.entries(TENSORS).map(([name, [dtype, length]]) => {
      const values = seededFloats(length, `${name} ${rank}`)
      if (name === 'overflows') values[7] = Number.POSITIVE_INFINITY
      return operand(name, dtype, values)
    }),
  )
}

async function until(isTrue) {
  while (!isTrue()) await turn()
}

afterEach(() => vi.unstubAllEnvs())

it('uses threads only where cores are spare, unless it is told how many', () => {
  expect([1, 2, 3, 4, 6, 64].map((cores) => roundThreads('', cores).count)).toEqual([0, 0, 0, 2, 3, 4])
  expect(roundThreads('', 8).leastRoundBytes).toBeGreaterThan(4096)
  expect(roundThreads('3', 2)).toEqual({ count: 3, leastRoundBytes: 0 })
  expect(roundThreads('0', 64).count).toBe(0)
})

it('refuses to join with a count of threads that is not one', async () => {
  vi.stubEnv('TENSORSWAP_ROUND_THREADS', 'many')
  await expect(startGroup(1)).rejects.toThrow(/TENSORSWAP_ROUND_THREADS must be an integer from 0 to 64/)
})

describe.skipIf(!addon?.startJobQueue)('on threads', () => {
  const pool = JobThreads.start(3)
  const elsewhere = { pool, damaged: (_, error) => expect.unreachable(error.message) }

  /** The digests of each rank's results in three rounds, whose weights change so that residuals shrink and are kept. */
  async function resultsOf(count, options) {
    const inputs = inputsOf(count)
    const residuals = inputs.map(() => new Residuals())
    const digests = []
    for (const scale of [4, 1, 2]) {
      const weights = inputs.map((_, rank) => (scale === 1 && rank === 1 ? 0 : scale * (rank + 0.3)))
      const ranks = new Ranks(inputs, { op: 'mean', chunkElements: 1024, weights, residuals, ...options }).start()
      await until(() => ranks.finish() && ranks.reductions.every(({ isDone }) => isDone))
      ranks.finish()
      ranks.commit()
      expect(ranks.pools.map(({ usedBytes }) => usedBytes)).toEqual(inputs.map(() => 0))
      digests.push(ranks.outputs.map(digestOf))
    }
    return digests
  }

  it.each(WIRES)('a reduction over %s gives the bits that it gives on one', async (wire) => {
    for (const count of [1, 2, 5])
      expect(await resultsOf(count, { wire, elsewhere })).toEqual(await resultsOf(count, { wire }))
  })

  it.each(['scatter', 'gather'])('a damaged chunk of the %s is blamed on its sender, and not used', async (phase) => {
    const damaged = vi.fn()
    const inputs = [0, 1, 2].map((rank) => [operand('w', 'F32', seededFloats(300, rank))])
    const ranks = new Ranks(inputs, { chunkElements: 100, elsewhere: { pool, damaged } }).start()
    const slice = phase === 'scatter' ? 0 : 2
    const isTarget = (message) => message.phase === phase && message.from === 2 && message.to === 0
    await until(() => {
      for (const message of ranks.messages.splice(0)) {
        const bytes = Buffer.from(message.frame.bytes)
        // The middle is among the values, whose damage only the job can find.
        if (isTarget(message)) bytes[bytes.length >> 1] ^= 1
        ranks.deliver({ ...message, bytes })
      }
      return damaged.mock.calls.length > 0
    })
    const message = expect.stringContaining(`chunk ${slice} from rank 2`)
    expect(damaged.mock.calls).toEqual([[2, expect.objectContaining({ code: 'BAD_CHECKSUM', message })]])
    expect(ranks.reductions[0].isDone).toBe(false)
    expect(ranks.outputs[0][0].subarray(400 * slice, 400 * slice + 400)).toEqual(Buffer.alloc(400, 0xee))
    for (const reduction of ranks.reductions) reduction.abandon()
  })

  it('an abandoned reduction writes nothing more, and gives its frames back', async () => {
    const inputs = [[{ name: 'w', dtype: 'F32', shape: [2 ** 23], data: new Uint8Array(2 ** 25) }]]
    const ranks = new Ranks(inputs, { window: 128, elsewhere }).start()
    ranks.reductions[0].abandon()
    const [[output]] = ranks.outputs
    output.fill(1)
    await resultsOf(1, { elsewhere })
    expect([output.includes(0), ranks.pools[0].usedBytes]).toEqual([false, 0])
  })

  it('a thread that is stopped has ended its jobs', async () => {
    const shared = new Uint8Array(new SharedArrayBuffer(2 ** 22)).fill(1)
    const program = `
      const { parentPort, workerData: { url, target } } = require('node:worker_threads')
      import(url).then(({ JobThreads }) => {
        const pool = JobThreads.start(1)
        const pass = { terms: [], count: target.length / 4, divisor: 1, target, at: 0, format: 0 }
        for (let left = 20000; left > 0; left--) pool.run({ checks: [], passes: [pass] }, () => {})
        parentPort.on('message', () => {}).postMessage('busy')
      })`
    const url = new URL('../../dist/group/job-threads.js', import.meta.url).href
    const worker = new Worker(program, { eval: true, workerData: { url, target: shared } })
    await once(worker, 'message')
    await until(() => shared[0] === 0)
    await worker.terminate()
    shared.fill(1)
    await resultsOf(1, { elsewhere })
    expect(shared.includes(0)).toBe(false)
  })

  it('workers agree on every result', async () => {
    vi.stubEnv('TENSORSWAP_ROUND_THREADS', '2')
    const inputs = [0, 1, 2].map((rank) => ({ w: seededFloats(400_003, rank), bias: seededFloats(3, rank) }))
    const { groups: members } = await startGroup(3)
    for (const wire of WIRES) {
      const results = await Promise.all(members.map((group, rank) => group.allReduce(inputs[rank], { wire })))
      expect(new Set(results.map(({ tensors }) => sha256(Buffer.from(tensors.w.buffer)))).size).toBe(1)
      expect(results[0].tensors.w[9]).toBeCloseTo(inputs[0].w[9] + inputs[1].w[9] + inputs[2].w[9], 1)
    }
  })
})
