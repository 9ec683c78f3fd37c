import { expect, test } from 'vitest'
import { EinsumExpression } from '../../dist/einsum/index.js'
import { refusal } from './refusal.js'

const { parse } = EinsumExpression

test.each([
  ['ij,jk->ik', ['ij', 'jk'], 'ik'],
  [' i j , j k ', ['ij', 'jk'], 'ik'],
  ['baB', ['baB'], 'Bab'],
  ['ii', ['ii'], ''],
  ['j...i,k', ['j...i', 'k'], '...ijk'],
  [',i,', ['', 'i', ''], 'i'],
  ['', [''], ''],
])('reads "%s"', (text, inputs, output) => {
  expect(parse(text)).toMatchObject({ inputs, output })
  expect(String(parse(text))).toBe(`${inputs.join(',')}->${output}`)
})

test.each([
  ['ij,jk->ik', 'j', 'j', undefined],
  ['bhqd,bhkd->bhqk', 'bhd', 'd', undefined],
  ['i,j->ji', '', '', undefined],
  ['ji->', '', 'ji', 'reduction'],
  ['ii', '', 'i', 'reduction'],
  ['ii->i', '', '', undefined],
  ['iij->ji', '', '', undefined],
  ['ij->ij', '', '', undefined],
  ['ij->...ij', '', '', undefined],
  ['ji', '', '', 'transpose'],
  ['i...->...i', '', '', 'transpose'],
])('classifies "%s"', (text, shared, contracted, kind) => {
  expect(parse(text)).toMatchObject({
    sharedIndices: [...shared],
    contractedIndices: [...contracted],
    isReduction: kind === 'reduction',
    isTranspose: kind === 'transpose',
  })
})

test.each([
  ['i1', /"1" at position 1 .* not an index/],
  ['i\tj', /"\\t" at position 1 .* not an index/],
  ['i😀', /"😀" at position 1 .* not an index/],
  ['i. ..', /position 1 .* not part of an ellipsis/],
  ['...i...', /position 4 .* second ellipsis/],
  ['i - > i', /position 2 .* not part of an arrow/],
  ['ij->i,j', /position 5 .* only one output/],
  ['i->i->i', /position 4 .* only one output/],
  ['ij->ii', /position 5 .* already in the output/],
  ['ij -> k', /"k" at position 6 .* in no input/],
])('names the fault in %j', (text, message) => {
  expect(refusal('BAD_EXPRESSION', () => parse(text))).toMatch(message)
})

// biome-ignore format: one case a line
test.each([
  ['ij,jk', [[2, 3], [3, 4]], [2, 4]],
  ['i,i->i', [[1], [0]], [0]],
  ['...ij,...jk', [[5, 1, 2, 3], [7, 3, 4]], [5, 7, 2, 4]],
  ['i...i->...i', [[3, 8, 9, 3]], [8, 9, 3]],
  [',', [[], []], []],
])('gives the output shape of "%s"', (text, shapes, shape) => {
  expect(parse(text).outputShape(shapes)).toEqual(shape)
})

// biome-ignore format: one case a line
test.each([
  ['ij,jk', [[2, 3], [4096, 5]], '"ij,jk->ik": index "j" has size 3 in operand 0 but 4,096 in operand 1'],
  ['i,i,i', [[1], [2], [3]], 'size 2 in operand 1 but 3 in operand 2'],
  ['ii', [[1, 3]], 'index "i" is repeated in operand 0 with sizes 1 and 3'],
  ['...,...', [[2, 3], [4, 3]], 'axis -2 of "..." has size 2 in operand 0 but 4 in operand 1'],
  ['ij', [[2]], 'operand 0 has 1 dimension, but its subscripts "ij" name 2'],
  ['...i->i', [[2, 3]], 'put "..." in the output'],
  ['i,j', [[2]], 'takes 2 operands, not 1'],
])('names the clash in "%s"', (text, shapes, message) => {
  expect(refusal('SHAPE_MISMATCH', () => parse(text).outputShape(shapes))).toContain(message)
})

test('refuses arguments of the wrong type', () => {
  refusal('BAD_ARGUMENT', () => parse(undefined))
  for (const shapes of [undefined, [3], [[-1]], [[1.5]], [['2']], [[undefined]]]) {
    refusal('BAD_ARGUMENT', () => parse('i').outputShape(shapes))
  }
})
