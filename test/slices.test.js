import fc from 'fast-check'
import { expect, test } from 'vitest'
import { atOnce, inSlices, sortSliced } from '../dist/slices.js'

function* until(isDone) {
  while (!isDone()) yield
  return 'done'
}

test('timers run during a long computation', async () => {
  let hasFired = false
  setTimeout(() => {
    hasFired = true
  })
  expect(await inSlices(until(() => hasFired))).toBe('done')
})

test('a short computation ends while a long one runs', async () => {
  let [steps, hasEnded] = [0, false]
  const long = inSlices(until(() => hasEnded))
  await inSlices(until(() => ++steps === 5))
  hasEnded = true
  expect(await long).toBe('done')
})

test('a sort in slices is stable, and equals the built-in one', () => {
  const byKey = (a, b) => a.key - b.key
  fc.assert(
    fc.property(fc.constantFrom(0, 1024, 1025, 5000), fc.integer({ min: 0, max: 9999 }), (length, stride) => {
      const items = Array.from({ length }, (_, at) => ({ at, key: (at * stride) % 1009 }))
      expect(atOnce(sortSliced([...items], byKey))).toEqual(items.toSorted(byKey))
    }),
    { numRuns: 20 },
  )
})
