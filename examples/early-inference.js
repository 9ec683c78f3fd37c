// Runs a small network while its weights arrive, and prints when each step ran.
//
//   node examples/early-inference.js [ticket]
//
// The model is a stack of float matrices, layers.N.weight, each [outputs, inputs], with a ReLU between them. With no
// ticket the program makes such a model, and shares it from a second peer on loopback.
import { mkdtemp, rm, writeFile } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createPeer, toFloat32 } from 'tensorswap'
import { EinsumGraph } from 'tensorswap/einsum'

const BATCH = 4

async function writeModel(path, layers = 24, width = 1024) {
  const bytes = 4 * width * width
  const header = {}
  const weights = []
  let seed = 1
  for (let layer = 0; layer < layers; layer++) {
    header[`layers.${layer}.weight`] = {
      dtype: 'F32',
      shape: [width, width],
      data_offsets: [layer * bytes, (layer + 1) * bytes],
    }
    const matrix = new Float32Array(width * width)
    for (let index = 0; index < matrix.length; index++) {
      seed = (Math.imul(seed, 1664525) + 1013904223) | 0
      matrix[index] = (seed / 2 ** 31) * Math.sqrt(6 / width)
    }
    weights.push(matrix)
  }
  const json = Buffer.from(JSON.stringify(header))
  await writeFile(path, [BigUint64Array.of(BigInt(json.length)), json, ...weights])
}

/** 'bi,oi->bo' */
function linear(x, tensor) {
  const [outputs, inputs] = tensor.shape
  const weight = toFloat32(tensor)
  const y = new Float32Array(BATCH * outputs)
  for (let b = 0; b < BATCH; b++) {
    for (let o = 0; o < outputs; o++) {
      let sum = 0
      for (let i = 0; i < inputs; i++) sum += x[b * inputs + i] * weight[o * inputs + i]
      y[b * outputs + o] = sum
    }
  }
  return y
}

async function infer(peer, ticket) {
  const startedAt = performance.now()
  const model = await peer.open(ticket)
  const weights = [...model.tensors.keys()]
  const graph = new EinsumGraph()
  for (const [layer, weight] of weights.entries())
    graph.add(`h${layer}`, 'bi,oi->bo', [layer === 0 ? 'x' : `h${layer - 1}`, weight])

  let values = Float32Array.from({ length: BATCH * model.tensors.get(weights[0]).shape[1] }, (_, index) =>
    Math.sin(index),
  )
  const totalBytes = [...model.tensors.values()].reduce((sum, { byteLength }) => sum + byteLength, 0)
  for await (const { output, expression, inputs, tensors } of model.steps(graph)) {
    const input = inputs[0] === 'x' ? values : values.map((value) => Math.max(value, 0))
    values = linear(input, tensors.get(inputs[1]))
    const elapsed = `${(performance.now() - startedAt).toFixed(0)} ms`.padStart(8)
    const arrived = Math.floor((100 * peer.stats().bytes.received) / totalBytes)
    console.error(`${elapsed}  ${output} = ${expression} (${inputs.join(', ')}), with ${arrived}% of the weights here`)
  }
  return values
}

const dir = await mkdtemp(join(tmpdir(), 'early-inference-'))
const peers = [await createPeer({ listen: [] })]
try {
  let ticket = process.argv[2]
  if (ticket === undefined) {
    await writeModel(join(dir, 'model.safetensors'))
    peers.push(await createPeer({ home: join(dir, 'home'), listen: ['127.0.0.1:0'] }))
    ticket = (await peers[1].share(join(dir, 'model.safetensors'))).ticket
  }
  console.log(JSON.stringify([...(await infer(peers[0], ticket))]))
} finally {
  await Promise.all(peers.map((peer) => peer.stop()))
  await rm(dir, { recursive: true })
}
