// A two-layer network that tells noisy clusters apart, for train-classifier.js. It has nothing to do with TensorSwap.
import { createHash } from 'node:crypto'

const [INPUTS, HIDDEN, CLASSES] = [32, 48, 8]
const NOISE = 2.2
const LEARNING_RATE = 0.05
export const BATCH = 16

/** Returns a source of normal numbers that repeats for one seed. */
function normals(seed) {
  let state = createHash('sha256').update(seed).digest().readUInt32LE() || 1
  const uniform = () => {
    state ^= state << 13
    state ^= state >>> 17
    state ^= state << 5
    return (state >>> 0) / 2 ** 32
  }
  return () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform())
}

const CENTRES = Array.from({ length: CLASSES }, (_, label) => Array.from({ length: INPUTS }, normals(`class ${label}`)))

export function batchOf(seed, size) {
  const next = normals(seed)
  return Array.from({ length: size }, (_, index) => {
    const label = index % CLASSES
    return { label, x: CENTRES[label].map((centre) => centre + NOISE * next()) }
  })
}

export function initialWeights() {
  const next = normals('weights')
  const matrix = (rows, columns) =>
    Float32Array.from({ length: rows * columns }, () => (0.5 * next()) / Math.sqrt(columns))
  return { hidden: matrix(HIDDEN, INPUTS), output: matrix(CLASSES, HIDDEN) }
}

function times(matrix, vector) {
  return Array.from({ length: matrix.length / vector.length }, (_, row) =>
    vector.reduce((sum, value, column) => sum + matrix[row * vector.length + column] * value, 0),
  )
}

function addOuter(matrix, left, right) {
  for (let at = 0; at < matrix.length; at++)
    matrix[at] += left[Math.floor(at / right.length)] * right[at % right.length]
}

/** The mean cross-entropy of a batch, and its gradients. */
export function gradientsOf({ hidden, output }, batch) {
  const sums = { hidden: new Float64Array(hidden.length), output: new Float64Array(output.length) }
  let loss = 0
  for (const { x, label } of batch) {
    const h = times(hidden, x).map(Math.tanh)
    const odds = times(output, h).map(Math.exp)
    const total = odds.reduce((sum, value) => sum + value)
    loss -= Math.log(odds[label] / total) / batch.length
    const dy = odds.map((value, index) => (value / total - Number(index === label)) / batch.length)
    const dh = h.map(
      (value, unit) => (1 - value ** 2) * dy.reduce((sum, d, row) => sum + d * output[row * HIDDEN + unit], 0),
    )
    addOuter(sums.output, dy, h)
    addOuter(sums.hidden, dh, x)
  }
  return { loss, gradients: { hidden: Float32Array.from(sums.hidden), output: Float32Array.from(sums.output) } }
}

export function update(weights, gradients) {
  for (const [name, values] of Object.entries(weights)) {
    for (let at = 0; at < values.length; at++) values[at] -= LEARNING_RATE * gradients[name][at]
  }
}

export function digestOf({ hidden, output }) {
  return createHash('sha256').update(hidden).update(output).digest('hex').slice(0, 16)
}
