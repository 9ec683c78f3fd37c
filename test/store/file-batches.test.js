import { setImmediate } from 'node:timers/promises'
import { expect, it } from 'vitest'
import { pMapDrained } from '../../dist/store/file-batches.js'

it('gives the results in the order of the items', async () => {
  expect(await pMapDrained([3, 1, 2], (item) => setImmediate(item * 2), { concurrency: 2 })).toEqual([6, 2, 4])
})

it('starts nothing after a failure, and throws it only once the running actions have ended', async () => {
  const ended = []
  const action = async (item) => {
    if (item === 'fails') throw new Error('disk full')
    await setImmediate()
    ended.push(item)
  }
  await expect(pMapDrained(['runs', 'fails', 'waits'], action, { concurrency: 2 })).rejects.toThrow('disk full')
  expect(ended).toEqual(['runs'])
})
