import fc from 'fast-check'
import { expect, it } from 'vitest'
import { exactly } from '../../dist/origin/pick.js'
import { globMatcher, pathFilter } from '../../dist/store/glob.js'
import { globWarnings, noFileMatches } from '../../dist/store/glob-warnings.js'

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

it('looks up exactly the paths that matching would take', () => {
  const text = fc.string({ unit: fc.constantFrom(...'a[]*?!'), maxLength: 6 })
  const agrees = (glob, path) => {
    const isTaken = globMatcher(glob)(path)
    expect(pathFilter({ include: [glob] })(path)).toBe(isTaken)
    expect(globWarnings({ include: [glob] }, [path])).toHaveLength(isTaken ? 0 : 1)
  }
  const property = fc.property(text, text, (one, other) => {
    for (const glob of [one, ...exactly([one])]) for (const path of [one, other]) agrees(glob, path)
  })
  fc.assert(property, { seed: 1, numRuns: 2000 })
})

it('takes a pick of as many files as a Hub repo may have', () => {
  const paths = Array.from({ length: 100_000 }, (_, index) => `data/[${index}].safetensors`)
  const filter = { include: exactly([...paths.slice(1), 'gone']) }
  expect(paths.filter(pathFilter(filter))).toHaveLength(paths.length - 1)
  expect(globWarnings(filter, paths)).toEqual(["include 'gone' takes no file"])
})

const PATHS = ['a1.txt', 'a[1].txt', 'onnx/model.onnx', 'v[2]/f.txt', 'config.json', 'unet/config.json']

it.each([
  ['onnx', "for the folder, write 'onnx/'"],
  ['/onnx/', "for the folder, write 'onnx/'"],
  ['v[2]/', "for the folder, write 'v[[]2]/'"],
  ['a[1].txt', "for a[1].txt, write 'a[[]1].txt'"],
  ['./config.json', "for config.json, write 'config.json'"],
  ['model.onnx', "for onnx/model.onnx, write 'onnx/model.onnx'"],
  ['*.json,*.txt', 'a comma does not part globs, so give each alone'],
])('says what to write in place of %s', (glob, advice) => {
  const told = [...globWarnings({ include: [glob] }, PATHS), ...globWarnings({ exclude: [glob] }, PATHS)]
  expect([...told, noFileMatches({ include: [glob] }, PATHS).message]).toEqual(
    Array(3).fill(expect.stringContaining(advice)),
  )
})

it('says nothing of globs that do as they read', () => {
  const include = ['config.json', 'onnx/', 'a[[]1].txt', '*.txt', 'a?.txt']
  expect(globWarnings({ include, exclude: ['unet/', '*.h5'] }, PATHS)).toEqual([])
})
