import { beforeAll, expect, test } from 'vitest'
import { computationOrder } from '../support/at-once.js'
import { python } from '../support/tools.js'

const words = (text) => text.trim().split(/\s+/)
const layers = (prefix, count) => Array.from({ length: count }, (_, i) => `#${prefix}.${i}`).join(' ')

/** `groups` has a `#` before each layer; `inside` lists the modules of the last layer that have a weight. */
const MODELS = {
  'openai-community/gpt2': {
    groups: `wte wpe ${layers('h', 12)} ln_f`,
    inside: 'ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj',
  },
  'HuggingFaceTB/SmolLM2-135M-Instruct': {
    groups: `model.embed_tokens ${layers('model.layers', 30)} model.norm`,
    inside: `input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj
      post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj`,
  },
  'google-bert/bert-base-uncased': {
    groups: `bert.embeddings.word_embeddings bert.embeddings.position_embeddings bert.embeddings.token_type_embeddings
      bert.embeddings.LayerNorm ${layers('bert.encoder.layer', 12)} bert.pooler.dense cls.predictions
      cls.predictions.transform.dense cls.predictions.transform.LayerNorm cls.seq_relationship`,
    inside: `attention.self.query attention.self.key attention.self.value attention.output.dense
      attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm`,
  },
  'google-t5/t5-small': {
    groups: `shared ${layers('encoder.block', 6)} encoder.final_layer_norm
      ${layers('decoder.block', 6)} decoder.final_layer_norm`,
    inside: `layer.0.layer_norm layer.0.SelfAttention.q layer.0.SelfAttention.k layer.0.SelfAttention.v
      layer.0.SelfAttention.o layer.1.layer_norm layer.1.EncDecAttention.q layer.1.EncDecAttention.k
      layer.1.EncDecAttention.v layer.1.EncDecAttention.o layer.2.layer_norm layer.2.DenseReluDense.wi
      layer.2.DenseReluDense.wo`,
  },
  'google/vit-base-patch16-224': {
    groups: `vit.embeddings vit.embeddings.patch_embeddings.projection ${layers('vit.encoder.layer', 12)}
      vit.layernorm classifier`,
    inside: `layernorm_before attention.attention.query attention.attention.key attention.attention.value
      attention.output.dense layernorm_after intermediate.dense output.dense`,
  },
  'openai/whisper-tiny': {
    groups: `model.encoder.conv1 model.encoder.conv2 model.encoder.embed_positions ${layers('model.encoder.layers', 4)}
      model.encoder.layer_norm model.decoder.embed_tokens model.decoder.embed_positions
      ${layers('model.decoder.layers', 4)} model.decoder.layer_norm`,
    inside: `self_attn_layer_norm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj
      encoder_attn_layer_norm encoder_attn.q_proj encoder_attn.k_proj encoder_attn.v_proj encoder_attn.out_proj
      final_layer_norm fc1 fc2`,
  },
  'microsoft/resnet-50': {
    groups: `resnet.embedder.embedder.convolution resnet.embedder.embedder.normalization
      ${[3, 4, 6, 3].map((count, stage) => layers(`resnet.encoder.stages.${stage}.layers`, count)).join(' ')}
      classifier.1`,
    inside: `layer.0.convolution layer.0.normalization layer.1.convolution layer.1.normalization
      layer.2.convolution layer.2.normalization`,
  },
}

let names
beforeAll(() => {
  names = python(new URL('./order-names.py', import.meta.url), Object.keys(MODELS))
})

test.each(Object.entries(MODELS))('orders the tensors of %s', (repo, { groups, inside }) => {
  const placed = computationOrder(names[repo])
  expect(placed.map(({ name }) => name).sort()).toEqual(names[repo].toSorted())
  expect(computationOrder(names[repo].toReversed())).toEqual(placed)

  let count = 0
  const expected = words(groups).map((word) => (word.startsWith('#') ? [word.slice(1), count++] : [word, undefined]))
  const firsts = placed.filter(({ group }, i) => group !== placed[i - 1]?.group)
  expect(firsts.map(({ group, layer }) => [group, layer])).toEqual(expected)

  const weights = placed.filter(({ name, layer }) => layer === count - 1 && /\.(?:weight|gamma)$/.test(name))
  expect(weights.map(({ name, group }) => name.slice(group.length + 1, name.lastIndexOf('.')))).toEqual(words(inside))
})
