import { expect, test } from 'vitest'
import { EinsumExpression } from '../../dist/einsum/index.js'
import { dice } from '../einsum/generate.js'
import { python } from '../support/tools.js'

const REFERENCE = new URL('./einsum-reference.py', import.meta.url)
const INDICES = 'abzAZ'
const SIZES = [0, 1, 2, 2, 3, 3, 4, 5]
const TYPOS = [' ', ' ', ' ', ',', '.', '..', '...', '-', '>', '->', 'a', 'q', '1', '_', '\t', 'é']

/** The output shape, or null if the case is refused. */
function ourShape({ text, shapes }) {
  try {
    return EinsumExpression.parse(text).outputShape(shapes)
  } catch (error) {
    if (error.code === 'BAD_EXPRESSION' || error.code === 'SHAPE_MISMATCH') return null
    throw error
  }
}

/** A case that mostly fits together, and is then sometimes spoiled in its text, a size or a rank. */
function generateCase({ below, pick, list, insert, output }) {
  const sizeOf = Object.fromEntries([...INDICES].map((index) => [index, pick(SIZES)]))
  const batch = list(3, () => pick(SIZES))
  const inputs = list(1 + below(3), () => {
    const indices = list(below(4), () => pick(INDICES)).join('')
    return below(3) === 0 ? insert(indices, '...') : indices
  })
  const shapes = inputs.map((input) =>
    [...input.replace('...', '.')]
      .flatMap((index) => (index === '.' ? batch.slice(below(4)) : sizeOf[index]))
      .map((size) => (below(8) === 0 ? pick([1, 1, ...SIZES]) : size)),
  )
  if (below(16) === 0) pick(shapes).splice(below(2), below(2), ...list(below(2), () => pick(SIZES)))

  let text = inputs.join(',') + output(inputs)
  while (below(4) === 0) text = insert(text, pick(TYPOS))
  if (below(16) === 0) text = [...text].toSpliced(below(text.length + 1), 1).join('')
  return { text, shapes }
}

/** NumPy 2.4 lets a lone operand's repeated index go from size 0 to another, and returns a view past its end. */
function isDiagonalOfNothing({ text, shapes }) {
  try {
    EinsumExpression.parse(text).outputShape(shapes)
    return false
  } catch (error) {
    return shapes.length === 1 && /is repeated in operand 0 with sizes 0 and/.test(error.message)
  }
}

function disagreements(cases) {
  const expected = python(REFERENCE, cases)
  const differing = cases
    .map((given, i) => ({ ...given, ours: ourShape(given), numpy: expected[i] }))
    .filter(({ ours, numpy }) => JSON.stringify(ours) !== JSON.stringify(numpy))
  return { differing, accepted: expected.filter(Boolean).length }
}

test('agrees with NumPy on generated expressions and shapes', () => {
  const choices = dice('numpy')
  const cases = choices.list(30_000, () => generateCase(choices))
  const { differing, accepted } = disagreements(cases)
  expect(differing.filter((given) => !isDiagonalOfNothing(given))).toEqual([])
  expect(accepted).toBeGreaterThan(10_000)
  expect(accepted).toBeLessThan(20_000)
})

test('agrees with NumPy on every text of up to five tokens', () => {
  const tokens = ['', 'i', 'J', ',', '.', '...', '->', '-', '>', ' ']
  let texts = ['']
  for (let i = 0; i < 5; i++) texts = [...new Set(texts.flatMap((text) => tokens.map((token) => text + token)))]
  const cases = texts.map((text) => {
    const inputs = text.split('-')[0].split(',')
    return {
      text,
      shapes: inputs.map((input) => (input.match(/[iJ]|\.\.\./g) ?? []).map((t) => ({ i: 2, J: 3 })[t] ?? 4)),
    }
  })
  const { differing, accepted } = disagreements(cases)
  expect(differing).toEqual([])
  expect(accepted).toBeGreaterThan(1000)
})
