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

it('shows the origin and the peers apart, and does not count a download again when it is saved', () => {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval', 'performance'] })
  onTestFinished(() => void vi.useRealTimers())
  const output = new Output(false)
  const lines = []
  output.note = (line) => lines.push(line)
  const meter = output.meter('fetching', () => 2)
  meter.update({ doneBytes: 800, totalBytes: 800, originBytes: 300, peerBytes: 500 })
  meter.update({ doneBytes: 0, totalBytes: 800 })
  vi.advanceTimersByTime(10_000)
  meter.stop()
  expect(lines).toEqual(['fetching 100% of 800 B, finishing, 300 B from the origin, 500 B from peers, 3 sources'])
})
