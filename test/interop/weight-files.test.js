import { beforeAll, expect, test } from 'vitest'
import { toFloat32 } from '../../dist/index.js'
import { folderOf } from '../support/folders.js'
import { collect, startPeer } from '../support/peers.js'
import { safetensorsFile } from '../support/safetensors.js'
import { python } from '../support/tools.js'

/** Every tensor is one number that no other file has, so its value tells which file it came from. */
let lastValue = 0
const weights = (...names) =>
  safetensorsFile(
    names.map((name) => ({ name, dtype: 'F32', shape: [1], data: Buffer.from(Float32Array.of(++lastValue).buffer) })),
  )
const index = (a, b) => JSON.stringify({ metadata: {}, weight_map: { a, b } })

/** A folder has any subset of these. */
const LAYOUTS = [
  { 'model.safetensors': weights('a', 'b') },
  {
    // The later shard also has a tensor that the index puts in the earlier.
    'model.safetensors.index.json': index('model-1.safetensors', 'shards/model-2.safetensors'),
    'model-1.safetensors': weights('a'),
    'shards/model-2.safetensors': weights('a', 'b'),
  },
  { 'model.fp16.safetensors': weights('a', 'b') },
  {
    'model.safetensors.index.fp16.json': index('model.fp16-1.safetensors', 'model.fp16-2.safetensors'),
    'model.fp16-1.safetensors': weights('a'),
    'model.fp16-2.safetensors': weights('b'),
  },
  { 'consolidated.safetensors': weights('a', 'c'), 'checkpoint-1/model.safetensors': weights('a', 'b') },
]
const NAMED = {
  '': {},
  'tuned.safetensors': { 'tuned.safetensors': weights('a', 'b') },
  'lists/tuned.safetensors.index.json': {
    'lists/tuned.safetensors.index.json': index('tuned.safetensors', 'tuned.safetensors'),
    'tuned.safetensors': weights('a', 'b'),
  },
}

let reference
let cases
beforeAll(() => {
  cases = Object.entries(NAMED).flatMap(([name, named]) =>
    Array.from({ length: 2 ** LAYOUTS.length }, (_, subset) => {
      const config = JSON.stringify({ model_type: 'llama', transformers_weights: name || undefined })
      const layouts = LAYOUTS.filter((_, bit) => subset & (1 << bit))
      const folder = folderOf(Object.assign({ 'config.json': config }, named, ...layouts))
      return [{ folder }, { folder, variant: 'fp16' }]
    }).flat(),
  )
  reference = python(new URL('./weight-files-reference.py', import.meta.url), cases)
})

test('streams the weights that transformers loads, from every mix of rival files', async () => {
  const peer = await startPeer()
  expect(reference.models.filter((model) => model !== null).length).toBe(176)
  for (const [at, { folder, variant }] of cases.entries()) {
    if (reference.models[at] === null) continue
    const share = await peer.share(folder)
    const model = await peer.open(share.ticket, { variant })
    const tensors = (await collect(model.stream())).map((tensor) => [tensor.name, toFloat32(tensor)[0]])
    const files = [...model.files.keys()].join(' ')
    expect(Object.fromEntries(tensors), `${files}, variant ${variant}`).toEqual(reference.models[at])
    await Promise.all([model.close(), share.close()])
  }
})

test('toFloat32 gives what torch gives, for every value of every float of 8 or 16 bits', () => {
  for (const [dtype, expected] of Object.entries(reference.floats)) {
    const data = (expected.length === 256 ? Uint8Array : Uint16Array).from(expected.keys())
    expect(toFloat32({ dtype, data }), dtype).toEqual(Float32Array.from(expected, Number))
  }
})
