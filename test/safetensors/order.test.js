import fc from 'fast-check'
import { expect, test } from 'vitest'
import { computationOrder } from '../support/at-once.js'

const words = (text) => text.trim().split(/\s+/)
const range = (count) => Array.from({ length: count }, (_, i) => i)
const layers = (prefix, count) =>
  range(count)
    .map((i) => `#${prefix}.${i}`)
    .join(' ')

/** Groups in the order that they run, with `#` before each layer. */
const MODELS = {
  Llama: `model.embed_tokens ${layers('model.layers', 12)} model.norm lm_head`,
  "Meta's Llama": `tok_embeddings ${layers('layers', 11)} norm output`,
  'GPT-NeoX': `gpt_neox.embed_in ${layers('gpt_neox.layers', 2)} gpt_neox.final_layer_norm embed_out`,
  BLOOM: 'word_embeddings word_embeddings_layernorm #h.0 #h.1 ln_f',
  BART: `model.shared model.encoder.embed_positions model.encoder.layernorm_embedding #model.encoder.layers.0
    model.decoder.embed_positions model.decoder.layernorm_embedding #model.decoder.layers.0 classification_head.dense`,
  LLaVA: `vision_tower.vision_model.embeddings.patch_embedding vision_tower.vision_model.pre_layrnorm
    ${layers('vision_tower.vision_model.encoder.layers', 2)} vision_tower.vision_model.post_layernorm
    multi_modal_projector.linear_1 multi_modal_projector.linear_2 language_model.model.embed_tokens
    ${layers('language_model.model.layers', 2)} language_model.model.norm language_model.lm_head`,
  'Qwen-VL': `visual.patch_embed.proj #visual.blocks.0 visual.merger.mlp.0 model.embed_tokens #model.layers.0 lm_head`,
  DETR: `#model.backbone.conv_encoder.model.layer1.0 model.input_projection #model.encoder.layers.0
    #model.decoder.layers.0 model.decoder.layernorm bbox_predictor.layers.0 class_labels_classifier`,
  'a diffusers UNet': `conv_in time_embedding.linear_1 time_embedding.linear_2
    #down_blocks.0.resnets.0 #down_blocks.0.attentions.0 #down_blocks.0.resnets.1 #down_blocks.0.attentions.1
    #down_blocks.0.downsamplers.0 #down_blocks.1.resnets.0 #mid_block.resnets.0 #mid_block.attentions.0
    #mid_block.resnets.1 #up_blocks.0.resnets.0 #up_blocks.0.upsamplers.0 conv_norm_out conv_out`,
  'a diffusers VAE': `encoder.conv_in #encoder.down_blocks.0.resnets.0 #encoder.mid_block.resnets.0 encoder.conv_out
    quant_conv post_quant_conv decoder.conv_in #decoder.mid_block.resnets.0
    #decoder.up_blocks.0.resnets.0 decoder.conv_out`,
  Flux: `x_embedder ${layers('transformer_blocks', 2)} ${layers('single_transformer_blocks', 2)}
    norm_out.linear proj_out`,
  "timm's ResNet": 'conv1 bn1 #layer1.0 #layer1.1 #layer2.0 fc',
  "timm's ViT": `patch_embed.proj ${layers('blocks', 12)} norm head`,
  "timm's ConvNeXt": 'stem.0 stem.1 #stages.0.blocks.0 #stages.1 #stages.1.blocks.0 #stages.1.blocks.1 head.fc',
  "timm's EfficientNet": 'conv_stem bn1 #blocks.0.0 #blocks.1.0 #blocks.1.1 conv_head classifier',
  'a Sequential': '#0 #2 #10',
  'a model with unknown parts': 'embed #layers.0 mystery.2 mystery.10 norm classifier.1',
}

test.each(Object.entries(MODELS))('orders and numbers %s', (_, text) => {
  let count = 0
  const expected = words(text).flatMap((word) => {
    const group = word.replace('#', '')
    const layer = word === group ? undefined : count++
    const tensors = word === group ? ['weight', 'bias'] : ['attn.weight', 'mlp.0.weight']
    return tensors.map((tensor) => ({ name: `${group}.${tensor}`, layer, group }))
  })
  const names = expected.map(({ name }) => name)
  expect(computationOrder(names.toSorted())).toEqual(expected)
  expect(computationOrder(names.toReversed())).toEqual(expected)
})

const ATTENTION =
  'input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj post_attention_layernorm'
const experts = (prefix, parts) =>
  range(12)
    .flatMap((i) => words(parts).map((part) => `${prefix}.${i}.${part}`))
    .join(' ')

test.each([
  ['Mixtral', `${ATTENTION} block_sparse_moe.gate ${experts('block_sparse_moe.experts', 'w1 w3 w2')}`],
  [
    'Qwen-MoE',
    `${ATTENTION} mlp.gate ${experts('mlp.experts', 'gate_proj up_proj down_proj')} mlp.shared_expert.up_proj`,
  ],
  ["timm's ViT", 'norm1 attn.qkv attn.proj ls1 norm2 mlp.fc1 mlp.fc2 ls2'],
  ["timm's ResNet", 'conv1 bn1 conv2 bn2 conv3 bn3 downsample.0 downsample.1'],
  ['a UNet', 'norm1 conv1 time_emb_proj norm2 conv2 conv_shortcut'],
])('orders the inside of a layer of %s', (_, text) => {
  const expected = range(2).flatMap((layer) => {
    const group = `model.layers.${layer}`
    return words(text).map((module) => ({ name: `${group}.${module}.weight`, layer, group }))
  })
  expect(computationOrder(expected.map(({ name }) => name).sort())).toEqual(expected)
})

test('places tensors that belong to no module', () => {
  const names = ['cls_token', 'pos_embed', 'layers.0', 'layers.1', 'logit_scale']
  const placed = computationOrder(names.toReversed())
  expect(placed.map(({ group }) => group)).toEqual(names)
  expect(placed.map(({ layer }) => layer)).toEqual([undefined, undefined, 0, 1, undefined])
})

test('keeps every name, groups together and layers consecutive, in any input order', () => {
  const step = fc.constantFrom('', '__proto__', ...words('layers h resnets attentions layer1 blocks head w 0 00 1 10'))
  const name = fc.array(step, { minLength: 1, maxLength: 5 }).map((steps) => steps.join('.'))
  const property = fc.property(fc.uniqueArray(name, { maxLength: 40, size: 'max' }), (names) => {
    const placed = computationOrder(names)
    expect(placed.map(({ name }) => name).sort()).toEqual(names.toSorted())
    expect(computationOrder(names.toReversed())).toEqual(placed)
    const firsts = placed.filter(({ group }, i) => group !== placed[i - 1]?.group)
    expect(new Set(firsts.map(({ group }) => group)).size).toBe(firsts.length)
    const numbers = firsts.flatMap(({ layer }) => layer ?? [])
    expect(numbers).toEqual(range(numbers.length))
  })
  fc.assert(property, { seed: 1, numRuns: 200 })
})

test('takes names of any depth and numbers of any size', () => {
  const names = ['99999999999999999998', '99999999999999999999', '100000000000000000000'].map(
    (number) => `${'a.'.repeat(20_000)}layers.${number}.weight`,
  )
  expect(computationOrder(names.toReversed()).map(({ name }) => names.indexOf(name))).toEqual([0, 1, 2])
})
