import { expect, it } from 'vitest'
import { pickFiles } from '../../dist/origin/pick.js'

const words = (text) => text.split(/\s+/).filter(Boolean)
const SHARDS = 'model.safetensors.index.json model-00001-of-00002.safetensors model-00002-of-00002.safetensors'
const PICKLES = 'pytorch_model.bin.index.json pytorch_model-00001-of-00002.bin pytorch_model-00002-of-00002.bin'

it.each([
  [
    'every format of a whole model',
    'model.safetensors config.json spiece.model onnx/config.json',
    `pytorch_model.bin model.pt tf_model.h5 flax_model.msgpack rust_model.ot 64-8bits.tflite onnx/model_qint8_avx512.onnx
     onnx/decoder_with_past_model.onnx onnx/model.onnx_data openvino/openvino_model.xml openvino/openvino_model.bin
     coreml/fill-mask/float32_model.mlpackage/Data/weights/weight.bin original/consolidated.00.pth Tiny-7B-Q4_K_M.gguf`,
  ],
  ['shards, and their index', SHARDS, PICKLES],
  [
    'parts that have no other form',
    `model.safetensors spk_dict.pt audiovae.pth vocoder.ckpt colbert_linear.pt 2_Dense/pytorch_model.bin campplus.onnx
     onnx/vad.onnx mmproj-f16.gguf speaker_model.bin lm_head_weights.bin decoder.onnx voices/a.pt original/vocab.bin`,
    '',
  ],
  ['a model with no safetensors', 'pytorch_model.bin tf_model.h5 onnx/model.onnx original/a.pth', ''],
  [
    'a base beside an adapter',
    'adapter_model.safetensors pytorch_model.bin tf_model.h5 original/a.pth',
    'adapter_model.bin',
  ],
  ['safetensors of a part alone', 'llm/model.safetensors model.onnx pytorch_model.bin', 'llm/pytorch_model.bin'],
  ['variants', 'model.fp16.safetensors pytorch_model.bin', 'pytorch_model.fp16.bin'],
  [
    'sharded variants',
    'model.safetensors.index.fp16.json model.fp16-00001-of-00001.safetensors pytorch_model.bin',
    'pytorch_model.bin.index.fp16.json pytorch_model.fp16-00001-of-00001.bin',
  ],
  ['shards that no index makes loadable', 'model-00001-of-00002.safetensors pytorch_model.bin', ''],
  [
    'a pipeline',
    'unet/diffusion_pytorch_model.safetensors vae/diffusion_pytorch_model.bin v1-5.safetensors inpaint.ckpt',
    'unet/diffusion_pytorch_model.bin unet/diffusion_flax_model.msgpack unet/model.onnx v1-5.ckpt',
  ],
])('leaves out only duplicates, of %s', (_, kept, duplicates) => {
  const { picked, warnings } = pickFiles(words(`${kept} ${duplicates}`), { repo: 'org/Tiny-7B' })
  expect([...picked]).toEqual(words(kept))
  expect(warnings.map((warning) => warning.split(': ').at(-1))).toEqual(
    duplicates ? [words(duplicates).join(', ')] : [],
  )
})

it.each(['*.safetensors', 'model-00002*', 'model.safetensors.index.json'])(
  'keeps the pickles when %s is excluded',
  (glob) => {
    const { picked } = pickFiles(words(`${SHARDS} ${PICKLES}`), { exclude: [glob] })
    expect([...picked]).toEqual(expect.arrayContaining(words(PICKLES)))
  },
)

it('takes all that an include matches, and leaves duplicates out of a subfolder', () => {
  const paths = words('model.safetensors pytorch_model.bin a/model.safetensors a/pytorch_model.bin')
  expect(pickFiles(paths, { include: ['*'] })).toEqual({ picked: new Set(paths), warnings: [] })
  expect([...pickFiles(paths, { within: 'a/' }).picked]).toEqual(['a/model.safetensors'])
})
