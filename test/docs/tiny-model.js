import { seededRandom } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'

export const LAYERS = 30
const [HIDDEN, INNER, VOCABULARY] = [32, 64, 2048]

function shapes() {
  const layer = {
    input_layernorm: [HIDDEN],
    post_attention_layernorm: [HIDDEN],
    'mlp.up_proj': [INNER, HIDDEN],
    'mlp.gate_proj': [INNER, HIDDEN],
    'mlp.down_proj': [HIDDEN, INNER],
    ...Object.fromEntries([...'qkvo'].map((part) => [`self_attn.${part}_proj`, [HIDDEN, HIDDEN]])),
  }
  const layers = Array.from({ length: LAYERS }, (_, index) =>
    Object.entries(layer).map(([name, shape]) => [`layers.${index}.${name}`, shape]),
  )
  return [['embed_tokens', [VOCABULARY, HIDDEN]], ...layers.flat(), ['norm', [HIDDEN]]]
}

/** The files of a Llama with the tensor names of SmolLM2, which the docs use, and under 2 MiB of seeded weights. */
export function tinyModel() {
  const random = seededRandom('tiny model')
  const tensors = shapes().map(([name, shape]) => {
    const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, () => (random() - 0.5) / 4)
    return { name: `model.${name}.weight`, dtype: 'F32', shape, data }
  })
  const config = {
    architectures: ['LlamaForCausalLM'],
    model_type: 'llama',
    num_hidden_layers: LAYERS,
    num_attention_heads: 2,
    hidden_size: HIDDEN,
    intermediate_size: INNER,
    vocab_size: VOCABULARY,
    tie_word_embeddings: true,
    eos_token_id: null,
  }
  const words = Array.from({ length: VOCABULARY }, (_, id) => [['Gravity', 'is'][id] ?? `word${id}`, id])
  const tokenizer = {
    version: '1.0',
    added_tokens: [],
    pre_tokenizer: { type: 'Whitespace' },
    model: { type: 'WordLevel', vocab: Object.fromEntries(words), unk_token: 'word2' },
  }
  return {
    'config.json': JSON.stringify(config),
    'model.safetensors': safetensorsFile(tensors, { format: 'pt' }),
    'tokenizer.json': JSON.stringify(tokenizer),
    'tokenizer_config.json': JSON.stringify({ tokenizer_class: 'PreTrainedTokenizerFast' }),
  }
}
