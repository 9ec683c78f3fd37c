// An int8 residual that the caller keeps between rounds, so that it can save it. It rides in the call as one more
// tensor, which is not reduced: its input is the residual so far, and its result is what this round leaves.
import { TensorSwapError } from '../../errors.js'
import { isNarrow } from '../../kernels/exact.js'
import type { ReduceCall } from '../member-types.js'
import type { OperandWithResidual } from '../residuals.js'

const elementsOf = ({ shape }: { shape: number[] }): number => shape.reduce((product, size) => product * size, 1)

/** Throws unless the tensor called `name` has an f32 for each element of the others. */
export function checkHeldResidual(
  name: string,
  tensors: { name: string; dtype: string; shape: number[] }[],
  wire: string,
): void {
  if (wire !== 'int8') throw new TensorSwapError('BAD_ARGUMENT', `the wire ${wire} leaves no residual`)
  const residual = tensors.find((tensor) => tensor.name === name)
  const count = tensors.reduce((sum, tensor) => sum + (tensor === residual ? 0 : elementsOf(tensor)), 0)
  if (residual?.dtype === 'F32' && elementsOf(residual) === count) return
  throw new TensorSwapError('BAD_ARGUMENT', `the residual must be ${count} float32 values, one for each element`)
}

/** Takes the residual out of the call's tensors, and gives each of the others its part of it. */
export function withHeldResidual(call: ReduceCall, name: string | undefined): ReduceCall {
  const index = call.inputs.findIndex((input) => input.name === name)
  if (index < 0) return call
  const [current, next] = [call.inputs[index].data, call.outputs[index]]
  let end = 0
  const inputs = call.inputs.toSpliced(index, 1).map((input): OperandWithResidual => {
    const start = end
    end += 4 * elementsOf(input)
    // A tensor that travels exactly leaves no residual, so nothing else writes its part.
    if (!isNarrow(input.dtype)) next.fill(0, start, end)
    return { ...input, residual: { current: current.subarray(start, end), next: next.subarray(start, end) } }
  })
  return { ...call, inputs, outputs: call.outputs.toSpliced(index, 1) }
}
