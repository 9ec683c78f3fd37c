import { setImmediate as turn } from 'node:timers/promises'
import { expect, it } from 'vitest'
import '../../dist/promise-shim.js'
import { CheckQueue } from '../../dist/daemon/check-queue.js'

it('runs four checks at a time, in order, but for one that is hurried', async () => {
  const [queue, started, hurry] = [new CheckQueue(), new Map(), new AbortController()]
  const checks = Array.from({ length: 8 }, (_, index) =>
    queue.run(index === 7 ? hurry.signal : undefined, (endTurn) => {
      const { promise, resolve, reject } = Promise.withResolvers()
      started.set(index, { endTurn, resolve, reject })
      return promise
    }),
  )
  const startedAfter = async (step) => {
    step()
    await turn()
    return [...started.keys()].join('')
  }
  const settled = Promise.allSettled(checks)
  expect(await startedAfter(() => {})).toBe('0123')
  expect(await startedAfter(() => started.get(0).endTurn())).toBe('01234')
  expect(await startedAfter(() => started.get(0).resolve())).toBe('01234')
  expect(await startedAfter(() => hurry.abort())).toBe('012347')
  expect(await startedAfter(() => started.get(7).resolve())).toBe('012347')
  expect(await startedAfter(() => started.get(1).reject(new Error('failed')))).toBe('0123475')
  expect(await startedAfter(() => started.get(2).resolve())).toBe('01234756')
  for (const { resolve } of started.values()) resolve()
  expect((await settled).filter(({ status }) => status === 'rejected')).toHaveLength(1)
})
