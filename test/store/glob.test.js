import { expect, it } from 'vitest'
import { globMatcher, pathFilter } from '../../src/store/glob.js'

it.each([
  ['*.json', 'a/b/config.json', true],
  ['*.json', 'config.json.bak', false],
  ['config.json', 'unet/config.json', false],
  ['model-0000?-*', 'model-00001-of-2', true],
  ['h.[0-3].*', 'h.2.bias', true],
  ['h.[!0-3].*', 'h.2.bias', false],
  ['[]a]', ']', true],
  ['[a-]', '-', true],
  ['a[', 'a[', true],
  ['a.b', 'axb', false],
  ['*.JSON', 'a.json', false],
  ['?', '𝑥', true],
  [`${'*a'.repeat(40)}b`, 'a'.repeat(2000), false],
])('matches as fnmatch does: %s', (glob, text, expected) => {
  expect(globMatcher(glob)(text)).toBe(expected)
})

it('takes a trailing slash for a whole folder, and lets exclusion win', () => {
  const isWanted = pathFilter({ include: ['unet/', '*.json'], exclude: ['*.bin'] })
  expect(['unet/a/b', 'unet/a.bin', 'vae/c.json', 'vae/d'].filter(isWanted)).toEqual(['unet/a/b', 'vae/c.json'])
})
