import { expect, it } from 'vitest'
import { DEFAULT_WATERMARKS, MemoryBudget, ReadAhead } from '../../dist/exchange/read-ahead.js'

const MIB = 2 ** 20

it('pauses at 48 unread blocks and resumes at 16', () => {
  const ahead = new ReadAhead(new MemoryBudget(256 * MIB), DEFAULT_WATERMARKS)
  ahead.asked(48 * 1024)
  for (let count = 0; count < 47; count++) ahead.arrived()
  expect(ahead.isHolding).toBe(false)
  ahead.arrived()
  expect([ahead.roomBytes, ahead.isHolding]).toEqual([0, true])
  ahead.reached(31 * 1024, 31)
  expect(ahead.roomBytes).toBe(0)
  ahead.reached(1024, 1)
  expect(ahead.roomBytes).toBe(64 * MIB - 16 * 1024)
})

it('keeps consumers inside one budget, in equal shares, and frees what a closed one held', () => {
  const budget = new MemoryBudget(100 * MIB)
  const first = new ReadAhead(budget, DEFAULT_WATERMARKS)
  first.asked(first.roomBytes)
  const second = new ReadAhead(budget, DEFAULT_WATERMARKS)
  expect([budget.usedBytes, first.roomBytes, second.roomBytes]).toEqual([64 * MIB, 0, 36 * MIB])
  first.reached(20 * MIB, 0)
  expect([first.roomBytes, second.roomBytes]).toEqual([6 * MIB, 50 * MIB])
  first.close()
  expect([budget.usedBytes, second.roomBytes]).toEqual([0, 64 * MIB])
})
