import { grouped, TensorSwapError } from '../errors.js'
import { ELLIPSIS, type Subscripts } from './subscripts.js'

/** NumPy's limit. It also bounds the work of a step in a chain that keeps adding axes. */
const MAX_RANK_AXES = 64

/** The size of an axis, or undefined where it depends on a tensor of unknown shape. */
export type Size = number | undefined

/**
 * What holds of a shape whichever valid shapes the unknown tensors have. An open shape may have more axes than these
 * arrays do, so the first tells of its leading axes and the second of its trailing ones. They are always equally
 * long, and in a shape that is not open they are the same.
 */
export interface PartialShape {
  readonly leading: readonly Size[]
  readonly trailing: readonly Size[]
  readonly open: boolean
}

/** How errors name the expression and its operands. */
export interface Naming {
  whole(): string
  operand(operand: number): string
}

/** An axis of the result so far, and the operand that gave it its size. */
interface Axis {
  readonly size: Size
  readonly operand: number
}

export const UNKNOWN_SHAPE: PartialShape = { leading: [], trailing: [], open: true }

function closed(sizes: readonly Size[]): PartialShape {
  return { leading: sizes, trailing: sizes, open: false }
}

export function knownShape(shape: readonly number[], owner: string): PartialShape {
  if (Array.isArray(shape) && shape.findIndex((size) => !Number.isInteger(size) || size < 0) < 0) return closed(shape)
  const came = Array.isArray(shape) ? `[${shape.join(', ')}]` : typeof shape
  throw new TensorSwapError('BAD_ARGUMENT', `the shape of ${owner} must be an array of whole numbers, not ${came}`)
}

export function counted(count: number, noun: string): string {
  return `${grouped(count)} ${noun}${count === 1 ? '' : 's'}`
}

/** Throws only if no choice of the unknown sizes and ranks would fit. */
export function resultShape(subscripts: Subscripts, operands: readonly PartialShape[], naming: Naming): PartialShape {
  const [before, after] = subscripts.output.split(ELLIPSIS) as [string, string?]
  const axes = new Map<string | number, Axis>()
  const ellipses = new Map<number, PartialShape>()
  for (const [operand, term] of subscripts.inputs.entries()) {
    const { sizes, ellipsis } = readOperand(term, operands[operand], after !== undefined, operand, naming)
    for (const [index, size] of sizes) broadcast(axes, index, { size, operand }, naming)
    if (ellipsis && (ellipsis.open || ellipsis.trailing.length > 0)) ellipses.set(operand, ellipsis)
  }

  const middle = broadcastEllipses(ellipses, axes, naming)
  const first = [...before].map((index) => axes.get(index)?.size)
  const last = [...(after ?? '')].map((index) => axes.get(index)?.size)
  const rank = first.length + middle.trailing.length + last.length
  if (rank > MAX_RANK_AXES) {
    throw mismatch(naming, `the output would have ${counted(rank, 'dimension')}, and the limit is ${MAX_RANK_AXES}`)
  }
  if (!middle.open) return closed([...first, ...middle.trailing, ...last])
  return {
    leading: [...first, ...middle.leading, ...last.map(() => undefined)],
    trailing: [...first.map(() => undefined), ...middle.trailing, ...last],
    open: true,
  }
}

/** Splits an operand's shape into the size of each index and the part under its ellipsis. */
function readOperand(term: string, shape: PartialShape, outputHasEllipsis: boolean, operand: number, naming: Naming) {
  const at = term.indexOf(ELLIPSIS)
  const indices = at < 0 ? term : term.replace(ELLIPSIS, '')
  // NumPy never sums over an ellipsis, so one that the output lacks must stand for no axes.
  const stretches = at >= 0 && outputHasEllipsis
  const { leading, trailing, open } = shape
  const spare = trailing.length - indices.length
  if (spare > 0 ? !stretches : spare < 0 && !open) {
    const has = `${naming.operand(operand)} has ${open ? 'at least ' : ''}${counted(trailing.length, 'dimension')}`
    const advice = spare > 0 && at >= 0 ? '; put "..." in the output to keep the others' : ''
    throw mismatch(naming, `${has}, but its subscripts "${term}" name ${indices.length}${advice}`)
  }

  const sizes = new Map<string, Size>()
  for (let i = 0; i < indices.length; i++) {
    const [fromStart, fromEnd] = [leading[i], trailing[i + spare]]
    const size = !stretches ? (fromStart ?? fromEnd) : i < at ? fromStart : fromEnd
    const earlier = sizes.get(indices[i])
    // A diagonal does not broadcast: within one operand, even a size of 1 must match.
    if (earlier !== undefined && size !== undefined && earlier !== size) {
      const both = `${grouped(earlier)} and ${grouped(size)}`
      throw mismatch(naming, `index "${indices[i]}" is repeated in ${naming.operand(operand)} with sizes ${both}`)
    }
    sizes.set(indices[i], earlier ?? size)
  }
  if (!stretches) return { sizes }
  const end = at + Math.max(spare, 0)
  return { sizes, ellipsis: { leading: leading.slice(at, end), trailing: trailing.slice(at, end), open } }
}

/** Lines up the ellipses, given by operand, at their last axes. */
function broadcastEllipses(
  ellipses: Map<number, PartialShape>,
  axes: Map<string | number, Axis>,
  naming: Naming,
): PartialShape {
  const shapes = [...ellipses.values()]
  if (shapes.length <= 1) return shapes[0] ?? closed([])
  const rank = shapes.reduce((most, { trailing }) => Math.max(most, trailing.length), 0)
  for (const [operand, { trailing, open }] of ellipses) {
    for (let axis = -(open ? rank : trailing.length); axis < 0; axis++) {
      broadcast(axes, axis, { size: trailing.at(axis), operand }, naming)
    }
  }
  const trailing = Array.from({ length: rank }, (_, i) => axes.get(i - rank)?.size)
  if (!shapes.some(({ open }) => open)) return closed(trailing)
  return { leading: trailing.map(() => undefined), trailing, open: true }
}

/**
 * Joins an operand's axis to the others of its index, or of its negative place in the ellipsis. A size of 1 gives way
 * to anything, an unknown size included. An unknown size gives way to any other, since it must be that or 1.
 */
function broadcast(axes: Map<string | number, Axis>, key: string | number, axis: Axis, naming: Naming): void {
  if (axis.size === 1 && axes.has(key)) return
  const earlier = axes.get(key)
  if (earlier?.size === undefined || earlier.size === 1) {
    axes.set(key, axis)
  } else if (axis.size !== undefined && axis.size !== earlier.size) {
    const what = typeof key === 'string' ? `index "${key}"` : `axis ${key} of "..."`
    const here = `${grouped(earlier.size)} in ${naming.operand(earlier.operand)}`
    const there = `${grouped(axis.size)} in ${naming.operand(axis.operand)}`
    throw mismatch(naming, `${what} has size ${here} but ${there}`)
  }
}

function mismatch(naming: Naming, problem: string): TensorSwapError {
  return new TensorSwapError('SHAPE_MISMATCH', `${naming.whole()}: ${problem}`)
}
