import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { EinsumExpression, EinsumGraph } from '../../dist/einsum/index.js'
import { dice } from './generate.js'
import { refusal } from './refusal.js'

function graphOf(steps) {
  const graph = new EinsumGraph()
  for (const step of steps) graph.add(...step)
  return graph
}

/** A step on scalars. */
const needs = (output, ...inputs) => [output, ','.repeat(inputs.length - 1), inputs]
const outputsOf = (graph) => graph.topologicalOrder().map((step) => step.output)

describe('order', () => {
  test('a step that was added early waits for its inputs, and no other moves', () => {
    const graph = graphOf([needs('y', 'w3', 'b', 'b'), needs('a', 'x', 'w1'), needs('b', 'w2', 'x'), needs('z', 'w0')])
    expect(outputsOf(graph)).toEqual(['a', 'b', 'y', 'z'])
    expect(graph.fetchOrder()).toEqual(['x', 'w1', 'w2', 'w3', 'w0'])
    expect(graph.dependencies('y')).toEqual(['w3', 'b'])
    expect(graph.dependencies('x')).toEqual([])
  })

  test('any order of adding gives a valid order, and a valid one is kept', () => {
    const shuffled = fc.array(fc.array(fc.nat(), { maxLength: 3 }), { maxLength: 12 }).chain((picks) => {
      const steps = picks.map((earlier, i) => needs(`t${i + 1}`, 'x', ...earlier.map((n) => `t${n % (i + 1)}`)))
      return fc.shuffledSubarray(steps, { minLength: steps.length })
    })
    const check = (steps) => {
      const order = graphOf(steps).topologicalOrder()
      const seen = new Set(['x', 't0'])
      for (const { output, inputs } of order) {
        expect(inputs.filter((input) => !seen.has(input))).toEqual([])
        seen.add(output)
      }
      expect(seen.size).toBe(steps.length + 2)
      expect(graphOf(order.map((s) => [s.output, s.expression, s.inputs])).topologicalOrder()).toEqual(order)
    }
    fc.assert(fc.property(shuffled, check), { seed: 1 })
  })

  test('shares no array with its caller', () => {
    const inputs = ['x']
    const graph = graphOf([['y', 'i', inputs]])
    inputs[0] = 'changed'
    graph.topologicalOrder()[0].inputs.pop()
    expect(graph.fetchOrder()).toEqual(['x'])
  })

  test('lists a cycle without the steps that only lead to it', () => {
    const graph = graphOf([needs('out', 'a'), needs('a', 'x', 'b'), needs('b', 'a')])
    for (const call of [() => graph.topologicalOrder(), () => graph.fetchOrder(), () => graph.checkShapes(() => [])]) {
      expect(refusal('BAD_GRAPH', call)).toBe('the graph has a cycle of 2 steps: "a" needs "b" needs "a"')
    }
    expect(refusal('BAD_GRAPH', () => graphOf([needs('a', 'a')]).fetchOrder())).toContain('1 step: "a" needs "a"')
  })

  test('a refused step is named and leaves the graph as it was', () => {
    const graph = graphOf([needs('a', 'x')])
    expect(refusal('BAD_GRAPH', () => graph.add('a', 'i', ['z']))).toContain('two steps produce "a"')
    expect(refusal('BAD_GRAPH', () => graph.add('b', 'i,i', ['z']))).toBe('step "b" (i,i->) takes 2 operands, not 1')
    expect(refusal('BAD_EXPRESSION', () => graph.add('b', 'i?', ['z']))).toMatch(/^step "b": .* position 1/)
    refusal('BAD_ARGUMENT', () => graph.add('b', 'i', 'z'))
    refusal('BAD_ARGUMENT', () => graph.add('b', 'i', [1]))
    refusal('BAD_ARGUMENT', () => graph.add(1, 'i', ['z']))
    expect(outputsOf(graph)).toEqual(['a'])
  })
})

describe('shapes', () => {
  const twoLayers = (first, second, w0, w1) =>
    graphOf([
      ['y', second, ['h', 'w1']],
      ['h', first, ['x', 'w0']],
    ]).checkShapes((name) => ({ w0, w1 })[name])

  test('known sizes pass through steps with unknown operands', () => {
    const shapes = twoLayers('bi,oi->bo', 'bi,oi->bo', [8, 4], [3, 8])
    expect(Object.fromEntries(shapes)).toEqual({ h: [undefined, 8], y: [undefined, 3] })
  })

  test('an output of uncertain rank is left out', () => {
    expect([...twoLayers('...i,oi->...o', 'bi,oi->bo', [8, 4], [3, 8])]).toEqual([['y', [undefined, 3]]])
  })

  test.each([
    ['bi,oi->bo', 'bi,oi->bo'],
    ['...i,oi->...o', '...i,oi->...o'],
    ['...i,oi->...o', 'bi,oi->bo'],
    ['...i,oi->o...', 'i...,oi->o...'],
    ['...i,oi->o...', 'ib,oi->ob'],
    ['...i,...i->...', '...i,oi->...o'],
    ['...i,oi->...o', '...,...->...'],
  ])('finds a clash between the weights of "%s" and "%s"', (first, second) => {
    expect(refusal('SHAPE_MISMATCH', () => twoLayers(first, second, [8, 4], [3, 7]))).toMatch(
      /^step "y" .* has size 8 in operand 0 \("h"\) but 7 in operand 1 \("w1"\)$/,
    )
  })

  test('finds too many dimensions in a tensor of uncertain rank', () => {
    const message = refusal('SHAPE_MISMATCH', () => twoLayers('...,ij->...ij', 'i,i', [2, 2], [2]))
    expect(message).toContain('operand 0 ("h") has at least 2 dimensions')
  })

  test('a size of 1 says nothing about an unknown size, which may itself be 1', () => {
    expect(twoLayers('i,i->i', 'i,i->i', [1], [5]).get('h')).toEqual([undefined])
    const graph = graphOf([
      ['a', 'i,i', ['x', 'w0']],
      ['b', 'i,i', ['x', 'w1']],
    ])
    expect(graph.checkShapes((name) => ({ w0: [4], w1: [7] })[name]).size).toBe(2)
  })

  test('asks once for each leaf, and for nothing else', () => {
    const asked = []
    graphOf([needs('a', 'x', 'x'), needs('b', 'a', 'x', 'w')]).checkShapes((name) => void asked.push(name))
    expect(asked).toEqual(['x', 'w'])
  })

  test("stops a rank that keeps growing at NumPy's limit", () => {
    const graph = graphOf(Array.from({ length: 100 }, (_, i) => [`t${i + 1}`, '...,i', [`t${i}`, 'w']]))
    expect(refusal('SHAPE_MISMATCH', () => graph.checkShapes(() => undefined))).toMatch(/^step "t65" .* limit is 64/)
  })

  test('hiding leaves of a valid graph never refuses it or gives a wrong size', () => {
    const { below, pick, list, insert, output } = dice('graphs')
    let steps = 0
    for (let round = 0; round < 800; round++) {
      const shapes = new Map(list(4, (i) => [`leaf${i}`, list(below(4), () => pick([1, 1, 2, 3]))]))
      const graph = new EinsumGraph()
      for (let i = 0; i < 8; i++) {
        const names = list(1 + below(2), () => pick([...shapes.keys()]))
        const inputs = names.map((name) => {
          const rank = shapes.get(name).length
          const indices = (count) => list(count, () => pick('abcde')).join('')
          return below(3) > 0 ? insert(indices(below(rank + 1)), '...') : indices(rank)
        })
        const expression = EinsumExpression.parse(inputs.join(',') + output(inputs))
        try {
          shapes.set(`t${i}`, expression.outputShape(names.map((name) => shapes.get(name))))
          graph.add(`t${i}`, expression, names)
          steps++
        } catch (error) {
          if (error.code !== 'SHAPE_MISMATCH') throw error
        }
      }
      const partial = [...graph.checkShapes((name) => (below(2) ? shapes.get(name) : undefined))]
      const filled = partial.map(([name, sizes]) => sizes.map((size, axis) => size ?? shapes.get(name)[axis] ?? -1))
      expect(filled).toEqual(partial.map(([name]) => shapes.get(name)))
    }
    expect(steps).toBeGreaterThan(4000)
  })
})

describe('100,000 steps', () => {
  const COUNT = 100_000
  const chain = Array.from({ length: COUNT }, (_, i) => [`t${i + 1}`, 'i,i->i', [`t${i}`, 'w']])

  test('added first to last', () => {
    const shapes = graphOf(chain).checkShapes((name) => (name === 'w' ? [4] : undefined))
    expect(shapes.get(`t${COUNT}`)).toEqual([4])
  })

  test('added last to first', () => {
    const outputs = outputsOf(graphOf(chain.toReversed()))
    expect(outputs).toHaveLength(COUNT)
    expect(outputs.every((output, i) => output === chain[i][0])).toBe(true)
  })

  test('in a cycle', () => {
    const graph = graphOf([...chain.slice(0, -1), needs('t0', `t${COUNT - 1}`)])
    const message = refusal('BAD_GRAPH', () => graph.topologicalOrder())
    expect(message).toMatch(/100,000 steps: "t1" needs "t0" .* needs \.\.\. needs .* "t2" needs "t1"$/)
    expect(message.length).toBeLessThan(200)
  })
})
