import { expect, it } from 'vitest'
import { parseRate } from '../../dist/cli/units.js'

it.each([
  ['200Mbit', 25e6],
  ['1 gbit/s', 125e6],
  ['8Mibit', 2 ** 20],
  ['25MB/s', 25e6],
  ['25MBps', 25e6],
  ['1.5M', 1.5 * 2 ** 20],
  ['512KiB/s', 2 ** 19],
  ['4000', 4000],
])('reads the rate %s', (text, bytesPerSecond) => {
  expect(parseRate(text, '--max-upload')).toBe(bytesPerSecond)
})

it.each([
  ['200Mbps', /write 200Mbit or 200MB/],
  ['0', /leave it out/],
  ['fast', /not a rate/],
  ['-5M', /not a rate/],
])('refuses the rate %s', (text, message) => {
  expect(() => parseRate(text, '--max-upload')).toThrow(message)
})
