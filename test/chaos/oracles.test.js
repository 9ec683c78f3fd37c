import { mkdirSync, renameSync, symlinkSync, truncateSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { flipByte, folderOf } from '../support/folders.js'
import {
  checkFailure,
  checkKept,
  checkNothingElse,
  checkNothingWithdrawn,
  checkOneRootEach,
  checkRounds,
  checkWhole,
  fetchedFiles,
  versionIn,
  watchCurrent,
  watchNames,
} from './oracles.js'
import { FULL_RUNS, planOf, SCENARIOS } from './plan.js'

const modelOf = (step) =>
  new Map(Object.entries({ step, 'a/w': `weights ${step}` }).map(([path, text]) => [path, Buffer.from(`${text}`)]))
const write = (step, dir) => folderOf(Object.fromEntries(modelOf(step)), dir)

test('a wrong or missing byte under a final name is caught', () => {
  for (const spoil of [(path) => flipByte(path, 3), (path) => truncateSync(path, 3)]) {
    const dir = write(1)
    const watch = watchNames(dir, [modelOf(0), modelOf(1)])
    checkWhole(dir, modelOf(1))
    spoil(join(dir, 'a/w'))
    expect(watch).toThrow('partial or wrong')
    expect(() => checkWhole(dir, modelOf(1))).toThrow('wrong bytes')
  }
})

test('a mix of two versions is caught, and so is a root that does not follow from the version', () => {
  const [dir, models] = [write(1), [0, 1].map(modelOf)]
  expect(versionIn(dir, models)).toBe(1)
  folderOf({ step: '0' }, dir)
  expect(() => versionIn(dir, models)).toThrow('no whole version')
  const results = [0, 0, 1].map((version) => ({ version, root: `root ${version}` }))
  checkOneRootEach(results)
  expect(() => checkOneRootEach([...results, { version: 0, root: 'other' }])).toThrow('wrong root')
  expect(() => checkOneRootEach([...results, { version: 2, root: 'root 1' }])).toThrow('wrong root')
})

test('a current that is wrong or goes back is caught', () => {
  const dir = folderOf({})
  mkdirSync(join(dir, 'versions'))
  const watch = watchCurrent(dir, [0, 1, 2].map(modelOf))
  for (const step of [0, 1, 2]) write(step, join(dir, `versions/${step + 1}`))
  flipByte(join(dir, 'versions/3/a/w'), 0)
  const at = (number) => {
    symlinkSync(`versions/${number}`, join(dir, 'next'))
    renameSync(join(dir, 'next'), join(dir, 'current'))
    return watch()
  }
  expect([watch(), at(2)]).toEqual([-1, 1])
  expect(() => at(1)).toThrow('went back')
  expect(() => at(3)).toThrow('wrong bytes')
})

test.each(['lock-1', 'parts/00', 'state.json.1.tmp', 'other.car'])('a leftover %s is caught', (name) => {
  const disk = folderOf({ 'out/step': '1', 'out/.tensorswap/root.car': '' })
  const check = () => checkNothingElse(disk, fetchedFiles('out', modelOf(1), 'root'))
  check()
  folderOf({ [`out/.tensorswap/${name}`]: '' }, disk)
  expect(check).toThrow(name)
})

test("a user's file that is replaced is caught, unless it was moved aside", () => {
  const [dir, files] = [folderOf({ a: 'mine' }), new Map([['a', Buffer.from('mine')]])]
  expect(checkKept(dir, files)).toEqual([])
  folderOf({ a: 'theirs', '.tensorswap/moved-aside/1/a': 'older' }, dir)
  expect(() => checkKept(dir, files)).toThrow('lost')
  folderOf({ '.tensorswap/moved-aside/2/a': 'mine' }, dir)
  expect(checkKept(dir, files)).toEqual([join(dir, '.tensorswap/moved-aside/2/a')])
})

test('a withdrawal for want of descriptors is caught', () => {
  checkNothingWithdrawn('origin', 'w cannot be read (EMFILE); it is offered again as soon as it can be')
  expect(() => checkNothingWithdrawn('origin', 'w cannot be read (EMFILE), and is no longer offered')).toThrow('EMFILE')
  const changed = { event: 'error', code: 'SOURCE_CHANGED' }
  expect(() => checkFailure('peer1', changed, { faults: [{ kind: 'emfile' }] })).toThrow('no fault explains')
})

test('a failure needs a name that the faults explain', () => {
  const [plan, full] = [{ faults: [{ kind: 'disk' }] }, { event: 'error', code: 'DISK_FULL' }]
  checkFailure('peer1', full, plan)
  expect(() => checkFailure('peer1', full, { faults: [] })).toThrow('no fault explains')
  expect(() => checkFailure('peer1', { ...full, code: 'INTERNAL' }, plan)).toThrow('no fault explains')
  expect(() => checkFailure('peer1', full, plan, 'SIGSEGV')).toThrow('no named error')
})

test.each([
  { digest: 'x' },
  { state: 'x' },
  { contributors: ['b'] },
  { expectedRound: 2 },
  { error: 1 },
  { error: null },
])('a round with %o at one worker is caught', (wrong) => {
  const report = { id: 'a', round: 1, expectedRound: 1, contributors: ['a', 'b'], error: 0, tolerance: 0 }
  checkRounds([report, { ...report, id: 'b' }])
  expect(() => checkRounds([report, { ...report, id: 'b', ...wrong }])).toThrow('round 1')
})

test('a seed fixes its plan, and a full set of seeds has every fault in every scenario', () => {
  const plans = Array.from({ length: FULL_RUNS }, (_, seed) => planOf(seed))
  expect(planOf(7)).toEqual(plans[7])
  const cells = new Set(plans.map(({ scenario, faults }) => `${scenario} ${faults[0].kind}`))
  expect(cells.size).toBe(Object.values(SCENARIOS).flat().length)
})
