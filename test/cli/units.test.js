import { expect, it } from 'vitest'
import { parseRate, parseTime, spelledSize, spelledTime } from '../../dist/cli/units.js'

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

it.each([
  ['90', 90_000],
  ['5.', 5000],
  ['.5s', 500],
  [' 500 MS ', 500],
  ['2min', 120_000],
  ['1m 30sec', 90_000],
  ['1h30', 3_630_000],
  ['1d1h', 90_000_000],
])('reads the time %s', (text, ms) => {
  expect(parseTime(text, '--wait')).toBe(ms)
})

it.each(['', 'soon', '-5s', '1,5s', '1 000', '1:30', '1e3', '5x', '2w', '5s later', '1m.5s'])(
  "refuses the time '%s'",
  (text) => expect(() => parseTime(text, '--wait')).toThrow(`--wait '${text}' is not a time`),
)

it.each(['0', '0.5ms', '25d'])('refuses the time %s as out of range', (text) => {
  expect(() => parseTime(text, '--wait')).toThrow('must be from 1ms to 24d')
})

it('spells sizes and times, rounding to the nearest', () => {
  expect([0, 1023, 1024, 1.96 * 2 ** 20].map(spelledSize)).toEqual(['0 B', '1023 B', '1.0 KiB', '2.0 MiB'])
  expect([0.26, 12.6, 90, 3720].map(spelledTime)).toEqual(['0.3 s', '13 s', '1 min 30 s', '1 h 2 min'])
})
