import { expect, test } from 'vitest'
import { WantList } from '../../dist/bitswap/want-list.js'

const digest = (number) => String(number).padStart(32, '0')
const cid = (number) => `\x12\x20${digest(number)}`
const taken = (list) => list.take().map((entry) => `${entry.kind} ${Number(entry.cid.slice(2))}`)

function listOf(count) {
  const list = new WantList(1000, () => {})
  for (let number = 0; number < count; number++) list.add('a', cid(number), 'block', 1)
  list.take()
  return list
}

test('past 1,024 wants the most pressing goes next, after the cancel that makes room', () => {
  const list = listOf(1030)
  list.add('a', cid(2000), 'block', 9)
  expect(taken(list)).toEqual([])
  expect(list.answer(digest(3), 'dontHave')).toEqual(['a'])
  expect([taken(list), taken(list), taken(list)]).toEqual([['cancel 3'], ['block 2000'], []])
})

test("two models share a want, and one's cancel leaves the other's", () => {
  const list = listOf(1)
  list.add('b', cid(0), 'have', 1)
  list.cancel('a', digest(0))
  expect(taken(list)).toEqual([])
  expect(list.answer(digest(0), 'have')).toEqual([])
  expect(list.answer(digest(0), 'block')).toEqual(['b'])
})

test('a raised want is cancelled and made again, in two messages', () => {
  const list = listOf(1)
  list.add('a', cid(0), 'block', 5)
  expect(taken(list)).toEqual(['cancel 0'])
  expect(list.take()).toMatchObject([{ priority: 5 }])
})

test('wants go again when all is quiet, ever more rarely, but not while a block is coming', () => {
  const list = listOf(1)
  list.tick(900)
  list.heard()
  const after = (ms) => {
    list.tick(ms)
    return [...taken(list), ...taken(list)]
  }
  const again = ['cancel 0', 'block 0']
  expect([900, 100, 1900, 100].map(after)).toEqual([[], again, [], again])
})

test('a want that later ones have overtaken goes again, though blocks keep coming', () => {
  const list = listOf(3)
  list.answer(digest(1), 'block')
  list.take()
  for (let ms = 0; ms < 5000; ms += 100) {
    expect(taken(list)).toEqual([])
    list.heard()
    list.tick(100)
  }
  expect([taken(list), taken(list)]).toEqual([['cancel 0'], ['block 0']])
})
