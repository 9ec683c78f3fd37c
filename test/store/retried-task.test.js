import { expect, it, onTestFinished, vi } from 'vitest'
import { TensorSwapError } from '../../dist/errors.js'
import { RetriedTask } from '../../dist/store/retried-task.js'

it('tries again until the work is done, and tells of each kind of failure once', async () => {
  vi.useFakeTimers()
  onTestFinished(() => void vi.useRealTimers())
  const outcomes = ['IO_ERROR', 'IO_ERROR', 'DISK_FULL', false, true, 'IO_ERROR']
  const work = vi.fn(async () => {
    const outcome = outcomes.shift()
    if (typeof outcome === 'string') throw new TensorSwapError(outcome, 'failed')
    return outcome
  })
  const told = []
  const task = new RetriedTask(work, ({ code }) => told.push(code))
  await task.run()
  expect(task.isOverdue).toBe(true)
  await vi.runAllTimersAsync()
  expect([work.mock.calls.length, told, task.isOverdue]).toEqual([5, ['IO_ERROR', 'DISK_FULL'], false])

  await task.run()
  await task.stop()
  await vi.runAllTimersAsync()
  expect(work).toHaveBeenCalledTimes(6)
})
