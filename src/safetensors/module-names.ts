/**
 * What the names of PyTorch modules say about when they run. Each table places a module among its siblings only, so
 * `norm` is last in whichever stack holds it.
 */

/** `edge` modules lie before or after the layers: whatever is numbered inside them is no layer. */
export type Role = 'trunk' | 'edge' | 'unknown'

/** Modules outside layers in the order that they run. The first match counts. */
const OUTER: [Role, RegExp | undefined][] = [
  ['trunk', /^(?:vision|visual|audio|image|speech)(?:_(?:tower|model|encoder|backbone))?$|^feature_extractor$/],
  ['edge', /projector$|^(?:connector|aligner|mlp1|feature_projection)$/],
  ['edge', /^(?:stem|conv_stem|conv_in|conv1|proj_in|(?:img|txt|time|vector|guidance)_in)$/],
  ['edge', /^(?:bn1|conv2)$/],
  ['edge', /^(?:wte|shared|embed_in|embed_tokens|token_embd|(?:word|tok|token|patch)_emb(?:ed|eddings?)?)$/],
  [
    'edge',
    /^(?:wpe|embed_positions|(?:cls|dist|reg|mask)_token)$|(?:^|_)emb(?:ed|eds|edder|eddings?)?$|^embed_(?!out$)/,
  ],
  ['edge', /^(?:pre_laye?rnorm|ln_pre|norm_pre)$|(?:^|_)emb(?:eddings?)?_(?:layer_?)?norm$/],
  ['trunk', /^(?:backbone|conditioner|cond_stage_model)$/],
  ['edge', /^input_proj(?:ection)?$/],
  ['trunk', /encoder$|^(?:down|down_blocks|input_blocks)$/],
  ['trunk', /^(?:mid|mid_block|middle_block)$/],
  ['edge', /^quant_conv$/],
  ['edge', /^post_quant_conv$/],
  [
    'trunk',
    /^(?:h|blk|trunk|transformer)$|^(?:transformer_|double_)?(?:layer|block|stage)s?[_-]?\d*$|(?<!first_stage_)model$/,
  ],
  ['trunk', /decoder$|^(?:up|up_blocks|output_blocks|single_blocks|single_transformer_blocks|first_stage_model)$/],
  ['unknown', undefined],
  ['edge', /norm(?:_f|_out|_final)?$|^(?:ln_f|ln_post|ln_final|ln_out|bn2)$/],
  ['edge', /^(?:pooler|attn_pool|merger|neck|conv_head|pre_classifier|pre_logits|transform)$/],
  [
    'edge',
    /(?:head|classifier|predictor|projection)s?$|^(?:cls|fc|score|output|out|qa_outputs|final_layer)$|_out$|logit/,
  ],
]

const UNKNOWN_OUTER = OUTER.findIndex(([role]) => role === 'unknown')
/** Rejects most made-up names in one test. */
const ANY_OUTER = new RegExp(OUTER.flatMap(([, pattern]) => pattern?.source ?? []).join('|'))

/** Names inside a layer in the order that they run, across model families. A `*` stands for the unlisted. */
const INNER = `
  weight gamma bias beta running_mean running_var num_batches_tracked
  input_layernorm ln_1 ln1 norm1 layer_norm1 layernorm_before self_attn_layer_norm attention_norm attn_norm
  layer_norm norm group_norm proj_in transformer_blocks
  self_attn self_attention attn attention SelfAttention attn1 self linear_attn mixer *attention
  qkv qkv_proj c_attn query_key_value in_proj q_a_proj q_a_layernorm q_b_proj q_proj q query wq to_q q_lin q_norm
  kv_a_proj_with_mqa kv_a_layernorm kv_b_proj k_proj k key wk to_k k_lin k_norm v_proj v value wv to_v v_lin
  relative_attention_bias o_proj out_proj o to_out out_lin proj sa_layer_norm
  convolution normalization conv1 bn1 time_emb_proj ls1 layer_scale1
  post_attention_layernorm ln_2 ln2 norm2 layer_norm2 layernorm_after encoder_attn_layer_norm
  encoder_attn cross_attn crossattention EncDecAttention attn2 conv2 bn2
  norm3 conv3 bn3 pre_feedforward_layernorm ffn_norm final_layer_norm *norm
  mlp feed_forward ffn ff block_sparse_moe moe DenseReluDense intermediate
  router gate experts shared_expert shared_experts shared_expert_gate
  gate_up_proj gate_proj up_proj c_fc fc1 lin1 dense_h_to_4h wi wi_0 wi_1 w1 w3
  down_proj c_proj fc2 lin2 dense_4h_to_h wo w2
  *
  ls2 layer_scale2 post_feedforward_layernorm output dense LayerNorm output_layer_norm proj_out
  downsample shortcut conv_shortcut
`

const INNER_RANKS = new Map(
  INNER.trim()
    .split(/\s+/)
    .map((name, rank) => [name, rank]),
)

/** The parts of a diffusers pipeline in the order that they run, by folder. */
const COMPONENTS = [
  /^text_encoder/,
  /^image_encoder/,
  /^prior/,
  /^controlnet/,
  /^(?:unet|transformer)/,
  undefined,
  /^(?:vae|vqvae|movq)/,
  /^(?:vocoder|safety_checker)/,
]

export function outerRank(module: string): number {
  const name = module.toLowerCase()
  return ANY_OUTER.test(name) ? OUTER.findIndex(([, pattern]) => pattern?.test(name)) : UNKNOWN_OUTER
}

export function roleOf(module: string): Role {
  return OUTER[outerRank(module)][0]
}

export function innerRank(module: string): number {
  return INNER_RANKS.get(module) ?? (INNER_RANKS.get(standIn(module)) as number)
}

function standIn(module: string): string {
  if (/norm/i.test(module)) return '*norm'
  return /attn|attention/i.test(module) ? '*attention' : '*'
}

export function componentRank(folder: string): number {
  const rank = COMPONENTS.findIndex((pattern) => pattern?.test(folder))
  return rank < 0 ? COMPONENTS.indexOf(undefined) : rank
}
