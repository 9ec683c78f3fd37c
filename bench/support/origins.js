// A model, and the Hub and the S3 server that the origin benchmarks fetch it from.
import { execFileSync } from 'node:child_process'
import { existsSync, readdirSync, statSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { startS3 } from '../../test/support/s3.js'
import { REPO } from '../../test/support/stand-in-hub.js'
import { writeWeights } from '../../test/support/weights.js'
import { nginx } from './peers.js'

export const LAYERS = 32
const SHARDS = 4
/** Those of Llama 3 8B, as multiples of the square of its width. Each norm has one element for each unit of width. */
const VOCABULARY = 31.3
const MATRICES = {
  'self_attn.q_proj': 1,
  'self_attn.k_proj': 0.25,
  'self_attn.v_proj': 0.25,
  'self_attn.o_proj': 1,
  'mlp.gate_proj': 3.5,
  'mlp.up_proj': 3.5,
  'mlp.down_proj': 3.5,
}

const sum = (values) => values.reduce((total, value) => total + value, 0)

function llamaTensors(bytes) {
  const squares = 2 * VOCABULARY + LAYERS * sum(Object.values(MATRICES))
  const width = 4 * Math.round(Math.sqrt(bytes / 2 / squares) / 4)
  const matrix = (name, share) => [`${name}.weight`, 2 * width * Math.round(share * width)]
  const norm = (name) => [`${name}.weight`, 2 * width]
  const layers = Array.from({ length: LAYERS }, (_, layer) => `model.layers.${layer}`).flatMap((layer) => [
    ...Object.entries(MATRICES).map(([name, share]) => matrix(`${layer}.${name}`, share)),
    norm(`${layer}.input_layernorm`),
    norm(`${layer}.post_attention_layernorm`),
  ])
  return [matrix('model.embed_tokens', VOCABULARY), ...layers, norm('model.norm'), matrix('lm_head', VOCABULARY)]
}

/** Shards are filled in the model's order, and each is sorted by name, as `save_pretrained` leaves them. */
function writeLlama(dir, bytes) {
  const tensors = llamaTensors(bytes)
  const totalBytes = sum(tensors.map(([, size]) => size))
  const [shards, weightMap] = [new Map(), {}]
  let at = 0
  for (const [name, size] of tensors) {
    const file = `model-0000${1 + Math.floor((SHARDS * at) / totalBytes)}-of-0000${SHARDS}.safetensors`
    shards.set(file, [...(shards.get(file) ?? []), [name, size]])
    weightMap[name] = file
    at += size
  }
  for (const [file, members] of shards) writeWeights(join(dir, file), members.sort(), file)
  const index = { metadata: { total_size: totalBytes }, weight_map: weightMap }
  writeFileSync(join(dir, 'model.safetensors.index.json'), JSON.stringify(index, null, 2))
  writeFileSync(join(dir, 'config.json'), JSON.stringify({ model_type: 'llama', num_hidden_layers: LAYERS }))
}

/** A sharded model of about this size, with Llama's proportions. `check` throws unless a folder has its files. */
export function llama(bench, aboutBytes) {
  const dir = join(bench.cache, `llama-${aboutBytes}`)
  if (!existsSync(dir)) writeLlama(dir, aboutBytes)
  const paths = readdirSync(dir)
  const check = (copy) => {
    for (const path of paths) execFileSync('cmp', [join(dir, path), join(copy, path)])
  }
  return { dir, paths, bytes: sum(paths.map((path) => statSync(join(dir, path)).size)), check }
}

/**
 * The stand-in Hub answers the API, and redirects to nginx, which sends the weights over TLS at little cost to the clients'
 * cores. `envOf` gives the variables of a user whose caches are in a folder.
 */
export async function hubOrigin(bench, model, host) {
  const root = bench.folder()
  const curl = await nginx(bench, root, host)
  const script = fileURLToPath(new URL('hub-api.js', import.meta.url))
  const hub = bench.start([...host.prefix, process.execPath, script, model.dir, host.address, curl.url])
  const { url, commit } = await hub.event('ready')
  symlinkSync(model.dir, join(root, commit))
  const envOf = (dir) => ({
    HF_ENDPOINT: url,
    HF_HOME: join(dir, 'hf'),
    HF_HUB_CACHE: join(dir, 'hf/hub'),
    HF_HUB_OFFLINE: undefined,
    HF_HUB_DISABLE_TELEMETRY: '1',
    HF_HUB_DISABLE_UPDATE_CHECK: '1',
    HF_TOKEN: undefined,
    SSL_CERT_FILE: curl.certificate,
    TENSORSWAP_HOME: join(dir, 'home'),
  })
  return { name: `hf://${REPO}`, envOf, curl: (path, to) => curl(`${commit}/${path}`, to) }
}

export async function s3Origin(bench, model, host) {
  const s3 = await startS3({ ...host, parent: bench.folder() })
  bench.defer(s3.stop)
  const name = 's3://models/llama'
  await s3.upload(model.dir, name)
  return { name, url: s3.url, envOf: (dir) => ({ ...s3.env, TENSORSWAP_HOME: join(dir, 'home') }) }
}

/** Limits what `origin` sends to each of these hosts, and leaves the links between them as they are. */
export function limitEach(origin, hosts, mbit) {
  const [program, ...prefix] = origin.prefix
  const tc = (words) => execFileSync(program, [...prefix, 'tc', ...words.split(' ')], { stdio: 'pipe' })
  tc('qdisc add dev eth0 root handle 1: htb')
  for (const [index, { address }] of hosts.entries()) {
    const id = `1:${index + 1}`
    tc(`class add dev eth0 parent 1: classid ${id} htb rate ${mbit}mbit burst 256kb cburst 256kb quantum 65536`)
    tc(`filter add dev eth0 parent 1: protocol ip u32 match ip dst ${address} flowid ${id}`)
  }
}
