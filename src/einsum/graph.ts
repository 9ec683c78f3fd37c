import { TensorSwapError } from '../errors.js'
import { EinsumExpression } from './expression.js'
import { counted, knownShape, type PartialShape, resultShape, UNKNOWN_SHAPE } from './shape.js'

const MAX_LISTED_STEPS = 8

/** One operation of a graph. */
export interface EinsumStep {
  /** The name of its result. */
  output: string
  /** The operation. */
  expression: EinsumExpression
  /** The name of each operand. */
  inputs: string[]
}

/** Einsum steps over named tensors. A name that no step produces is a leaf: a weight, or a tensor of the caller's. */
export class EinsumGraph {
  readonly #steps = new Map<string, EinsumStep>()
  /** A network repeats a few expressions in every layer. */
  readonly #parsed = new Map<string, EinsumExpression>()

  /**
   * Adds a step. An input may be the output of a step that is added later.
   *
   * @example
   * ```ts
   * import { EinsumGraph } from 'tensorswap/einsum'
   *
   * const graph = new EinsumGraph()
   * graph.add('h', 'bi,oi->bo', ['x', 'up.weight'])
   * graph.add('y', 'bi,oi->bo', ['h', 'down.weight'])
   * ```
   */
  add(output: string, expression: string | EinsumExpression, inputs: readonly string[]): void {
    if (typeof output !== 'string') {
      throw new TensorSwapError('BAD_ARGUMENT', `a step's output must be a string, not ${typeof output}`)
    }
    if (!Array.isArray(inputs) || inputs.findIndex((input) => typeof input !== 'string') >= 0) {
      throw new TensorSwapError('BAD_ARGUMENT', `the inputs of step "${output}" must be an array of names`)
    }
    if (this.#steps.has(output)) {
      throw new TensorSwapError('BAD_GRAPH', `two steps produce "${output}"; give each output a name of its own`)
    }
    const parsed = expression instanceof EinsumExpression ? expression : this.#parse(expression, output)
    const step = { output, expression: parsed, inputs: [...inputs] }
    if (inputs.length !== parsed.inputs.length) {
      const message = `${describe(step)} takes ${counted(parsed.inputs.length, 'operand')}, not ${inputs.length}`
      throw new TensorSwapError('BAD_GRAPH', message)
    }
    this.#steps.set(output, step)
  }

  /**
   * Returns the direct inputs of the step that produces `name`, each once, or none if no step produces it.
   *
   * @example
   * ```ts
   * graph.dependencies('y') // ['h', 'down.weight']
   * ```
   */
  dependencies(name: string): string[] {
    return [...new Set(this.#steps.get(name)?.inputs)]
  }

  /**
   * Returns the steps as they were added, except that a step which was added before its inputs comes after them.
   *
   * @example
   * ```ts
   * graph.topologicalOrder().map(({ output }) => output) // ['h', 'y']
   * ```
   */
  topologicalOrder(): EinsumStep[] {
    return this.#order().map((step) => ({ ...step, inputs: [...step.inputs] }))
  }

  /**
   * Returns the leaves, by their first use in the topological order.
   *
   * @example
   * ```ts
   * graph.fetchOrder() // ['x', 'up.weight', 'down.weight']
   * ```
   */
  fetchOrder(): string[] {
    const leaves = new Set<string>()
    for (const { inputs } of this.#order()) {
      for (const input of inputs) if (!this.#steps.has(input)) leaves.add(input)
    }
    return [...leaves]
  }

  /**
   * Checks every step's shapes. `shapeOf` is called once for each leaf, and returns undefined if it does not know.
   * Throws `SHAPE_MISMATCH` if no shapes of those unknown leaves would fit. Returns the shape of each output whose rank
   * is certain, with undefined for a size that is not.
   *
   * @example
   * ```ts
   * const shapes = new Map([['up.weight', [8, 4]], ['down.weight', [3, 8]]])
   * graph.checkShapes((name) => shapes.get(name)).get('y') // [undefined, 3]
   * ```
   */
  checkShapes(shapeOf: (name: string) => readonly number[] | undefined): Map<string, (number | undefined)[]> {
    const shapes = new Map<string, PartialShape>()
    const lookUp = (name: string) => {
      let shape = shapes.get(name)
      if (!shape) {
        const sizes = shapeOf(name)
        shape = sizes === undefined ? UNKNOWN_SHAPE : knownShape(sizes, `"${name}"`)
        shapes.set(name, shape)
      }
      return shape
    }

    const outputs = new Map<string, (number | undefined)[]>()
    for (const step of this.#order()) {
      const shape = resultShape(step.expression, step.inputs.map(lookUp), {
        whole: () => describe(step),
        operand: (operand) => `operand ${operand} ("${step.inputs[operand]}")`,
      })
      shapes.set(step.output, shape)
      if (!shape.open) outputs.set(step.output, [...shape.trailing])
    }
    return outputs
  }

  #parse(text: string, output: string): EinsumExpression {
    try {
      const expression = this.#parsed.get(text) ?? EinsumExpression.parse(text)
      this.#parsed.set(text, expression)
      return expression
    } catch (error) {
      if (!(error instanceof TensorSwapError)) throw error
      throw new TensorSwapError(error.code, `step "${output}": ${error.message}`)
    }
  }

  #order(): EinsumStep[] {
    const order: EinsumStep[] = []
    const placed = new Set<string>()
    const isPending = (name: string) => !placed.has(name) && this.#steps.has(name)
    const waitingFor = new Map<string, { step: EinsumStep; missing: number }[]>()
    for (const step of this.#steps.values()) {
      const waiter = { step, missing: 0 }
      for (const input of step.inputs) {
        if (!isPending(input)) continue
        waiter.missing++
        const others = waitingFor.get(input)
        if (others) others.push(waiter)
        else waitingFor.set(input, [waiter])
      }
      if (waiter.missing > 0) continue

      // The end of `order` serves as the queue of steps that this one sets free.
      for (let next = order.push(step) - 1; next < order.length; next++) {
        const { output } = order[next]
        placed.add(output)
        for (const other of waitingFor.get(output) ?? []) if (--other.missing === 0) order.push(other.step)
      }
    }
    if (order.length < this.#steps.size) throw cycleError(this.#findCycle(isPending))
    return order
  }

  /** Every step that could not be placed has an input that could not, so following those must come round. */
  #findCycle(isPending: (name: string) => boolean): string[] {
    const path = new Set<string>()
    let name = [...this.#steps.keys()].find(isPending) as string
    while (!path.has(name)) {
      path.add(name)
      name = this.#steps.get(name)?.inputs.find(isPending) as string
    }
    const names = [...path]
    return names.slice(names.indexOf(name))
  }
}

function describe({ output, expression }: EinsumStep): string {
  return `step "${output}" (${expression})`
}

function cycleError(cycle: string[]): TensorSwapError {
  const quoted = (names: string[]) => names.map((name) => `"${name}"`)
  const half = MAX_LISTED_STEPS / 2
  const listed =
    cycle.length > MAX_LISTED_STEPS
      ? [...quoted(cycle.slice(0, half)), '...', ...quoted(cycle.slice(-half))]
      : quoted(cycle)
  const path = [...listed, listed[0]].join(' needs ')
  return new TensorSwapError('BAD_GRAPH', `the graph has a cycle of ${counted(cycle.length, 'step')}: ${path}`)
}
