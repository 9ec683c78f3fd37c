import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { writeWeights } from '../../test/support/weights.js'

const EXPERTS = 256
const PARTS = ['gate_proj', 'up_proj', 'down_proj'].flatMap((part) => [`${part}.weight`, `${part}.weight_scale_inv`])
const TENSOR_BYTES = 256
const TENSORS_A_SHARD = 5000
const FILE_BYTES = 16_384

function expertTensor(index) {
  const expert = Math.floor(index / PARTS.length)
  const [layer, part] = [Math.floor(expert / EXPERTS), PARTS[index % PARTS.length]]
  return `model.layers.${layer}.mlp.experts.${expert % EXPERTS}.${part}`
}

/** A mixture of experts in shards with an index. The tensors are tiny, so that their number is the work. */
export function writeExperts(dir, count, { perShard = TENSORS_A_SHARD, tensorBytes = TENSOR_BYTES } = {}) {
  const shards = Math.ceil(count / perShard)
  const padded = (number) => `${number}`.padStart(5, '0')
  const weightMap = {}
  for (let shard = 0; shard < shards; shard++) {
    const file = `model-${padded(shard + 1)}-of-${padded(shards)}.safetensors`
    const length = Math.min(perShard, count - shard * perShard)
    const names = Array.from({ length }, (_, index) => expertTensor(shard * perShard + index)).sort()
    for (const name of names) weightMap[name] = file
    const tensors = names.map((name) => [name, tensorBytes])
    writeWeights(join(dir, file), tensors, shard)
  }
  const index = { metadata: { total_size: count * tensorBytes }, weight_map: weightMap }
  writeFileSync(join(dir, 'model.safetensors.index.json'), JSON.stringify(index, null, 2))
}

/** `count` files in one folder: shards of one tensor each, and their index. */
export function writeManyFiles(dir, count) {
  writeExperts(dir, count - 1, { perShard: 1, tensorBytes: FILE_BYTES })
}
