import { TensorSwapError } from '../errors.js'
import { counted, knownShape, resultShape } from './shape.js'
import { ELLIPSIS, indicesOccurring, indicesOf, parseSubscripts, type Subscripts } from './subscripts.js'

/** The subscripts of one `numpy.einsum` call. It describes the operation and computes no values. */
export class EinsumExpression {
  /** Each operand's subscripts, without spaces: `''` for a scalar. */
  readonly inputs: readonly string[]
  /** The result's subscripts, worked out as NumPy does if the text had no `->`. */
  readonly output: string
  /** The indices of more than one operand, in order of first appearance. */
  readonly sharedIndices: readonly string[]
  /** The indices that are summed over, in order of first appearance. */
  readonly contractedIndices: readonly string[]
  /** Whether it has one operand and sums over at least one index. */
  readonly isReduction: boolean
  /** Whether it has one operand and does nothing but change the order of its axes. */
  readonly isTranspose: boolean

  private constructor({ inputs, output }: Subscripts) {
    const indices = inputs.flatMap((input) => [...new Set(indicesOf(input))])
    this.inputs = Object.freeze(inputs)
    this.output = output
    this.sharedIndices = Object.freeze(indicesOccurring('repeatedly', indices))
    this.contractedIndices = Object.freeze([...new Set(indices)].filter((index) => !output.includes(index)))
    this.isReduction = inputs.length === 1 && this.contractedIndices.length > 0
    this.isTranspose = inputs.length === 1 && reorders(inputs[0], output)
  }

  /**
   * Parses subscripts as `numpy.einsum` does. Throws `BAD_EXPRESSION` with the position of the first fault.
   *
   * @example
   * ```ts
   * import { EinsumExpression } from 'tensorswap/einsum'
   *
   * EinsumExpression.parse('ij,jk->ik').contractedIndices // ['j']
   * ```
   */
  static parse(text: string): EinsumExpression {
    if (typeof text !== 'string') {
      throw new TensorSwapError('BAD_ARGUMENT', `an einsum expression must be a string, not ${typeof text}`)
    }
    return new EinsumExpression(parseSubscripts(text))
  }

  /**
   * Returns the result's shape, given each operand's. Throws `SHAPE_MISMATCH` if they do not fit.
   *
   * @example
   * ```ts
   * import { EinsumExpression } from 'tensorswap/einsum'
   *
   * EinsumExpression.parse('ij,jk').outputShape([[2, 3], [3, 4]]) // [2, 4]
   * ```
   */
  outputShape(shapes: readonly (readonly number[])[]): number[] {
    if (!Array.isArray(shapes)) {
      throw new TensorSwapError('BAD_ARGUMENT', `shapes must be an array of shapes, not ${typeof shapes}`)
    }
    if (shapes.length !== this.inputs.length) {
      const message = `"${this}" takes ${counted(this.inputs.length, 'operand')}, not ${shapes.length}`
      throw new TensorSwapError('SHAPE_MISMATCH', message)
    }
    const naming = { whole: () => `"${this}"`, operand: (operand: number) => `operand ${operand}` }
    const operands = Array.from(shapes, (shape, operand) => knownShape(shape, naming.operand(operand)))
    return resultShape(this, operands, naming).trailing as number[]
  }

  /**
   * Returns the same expression with no spaces and an explicit output.
   *
   * @example
   * ```ts
   * import { EinsumExpression } from 'tensorswap/einsum'
   *
   * EinsumExpression.parse('ij, jk').toString() // 'ij,jk->ik'
   * ```
   */
  toString(): string {
    return `${this.inputs.join(',')}->${this.output}`
  }
}

function reorders(input: string, output: string): boolean {
  const [from, to] = [indicesOf(input).join(''), indicesOf(output).join('')]
  if (from.length !== to.length) return false
  // An ellipsis on one side alone stands for no axes.
  return input.includes(ELLIPSIS) && output.includes(ELLIPSIS) ? input !== output : from !== to
}
