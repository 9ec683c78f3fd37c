import { expect, test } from 'vitest'
import { asTensorSwapError } from '../dist/errors.js'

test('a lack of memory is told from a bug', () => {
  const codeOf = (allocate) => {
    try {
      return allocate()
    } catch (error) {
      return asTensorSwapError(error).code
    }
  }
  expect(codeOf(() => new ArrayBuffer(2 ** 52))).toBe('LIMIT_EXCEEDED')
  expect(codeOf(() => new ArrayBuffer(-1))).toBe('INTERNAL')
})
