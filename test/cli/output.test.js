import { expect, it, onTestFinished, vi } from 'vitest'
import { Output } from '../../dist/cli/output.js'

it('measures the rate afresh when the count starts again', () => {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval', 'performance'] })
  onTestFinished(() => void vi.useRealTimers())
  const output = new Output(true)
  const rates = []
  output.result = (event) => rates.push(event.bytesPerSecond)
  const meter = output.meter('hashing')
  for (const counts of [
    [6000, 8000],
    [0, 1000],
  ]) {
    for (const doneBytes of counts) meter.update({ doneBytes, totalBytes: 8000 })
    vi.advanceTimersByTime(250)
  }
  meter.stop()
  expect(rates).toEqual([8000, 4000])
})
