import { expect, it } from 'vitest'
import { Borrowings, Loans } from '../../dist/group/loans.js'
import { addon } from '../../dist/kernels/addon.js'
import { seededBytes } from '../support/random.js'

it.skipIf(!addon)('lends the views of one buffer together, and copies a small array that stands alone', () => {
  const whole = new Uint8Array(seededBytes(40_000, 1))
  const views = [whole.subarray(30_000, 39_000), whole.subarray(7, 9_000), whole.subarray(20_000, 20_001)]
  const given = [...views, new Uint8Array(seededBytes(100, 2))]
  const [loans, borrowings] = [new Loans(), new Borrowings()]
  const lent = loans.lendTensors(given.map((data) => ({ name: '', dtype: 'U8', shape: [data.length], data })))
  expect(new Set(lent.slice(0, 3).map(({ data: [token] }) => token)).size).toBe(1)
  expect(loans.moved).toEqual([given[3]])

  const borrowed = lent.map(({ data }) => borrowings.bytesOf(data))
  expect(borrowed).toEqual(given)
  borrowed[2][0] ^= 1
  expect(whole[20_000]).toBe(borrowed[2][0])
  borrowings.giveBack()
  loans.takeBack()
  expect(borrowed.map(({ length }) => length)).toEqual([0, 0, 0, 100])
})
