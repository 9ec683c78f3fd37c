import { expect, test } from 'vitest'
import { shadowingFiles } from '../../dist/safetensors/weight-names.js'

const INDEX = 'model.safetensors.index.json'
const DIFFUSION = 'unet/diffusion_pytorch_model.safetensors'
const ADAPTER = ['adapter_config.json', 'adapter_model.safetensors']

test.each([
  ['one file shadows shards', [INDEX], ['model.safetensors', 'pytorch_model.bin', 'a/model.safetensors'], 1],
  ['shards do not shadow one file', ['model.safetensors'], [INDEX, 'consolidated.safetensors'], 0],
  ['safetensors shadow a pickle', ['pytorch_model.bin'], ['model.safetensors', INDEX], 2],
  ['in diffusers, shards shadow one file', [DIFFUSION], [`${DIFFUSION}.index.json`], 1],
  ['a variant shadows only itself', ['model.safetensors.index.fp16.json'], ['model.fp16.safetensors', INDEX], 1],
  ['a stale adapter changes a base', ['model.safetensors'], ADAPTER, 2],
  ['one with no config does not', ['model.safetensors'], [ADAPTER[1]], 0],
  ['an adapter may be put beside a base', ADAPTER, ['config.json', 'model.safetensors'], 0],
  ['an adapter in safetensors shadows a pickled one', [ADAPTER[0], 'adapter_model.bin'], [ADAPTER[1]], 1],
  ["the model's own files shadow nothing", ['model.safetensors', INDEX], ['model.safetensors'], 0],
])('%s', (_, model, others, shadowing) => {
  expect(shadowingFiles(model, others)).toEqual(others.slice(0, shadowing))
})
