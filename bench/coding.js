import { execFileSync } from 'node:child_process'
import { cpSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { createPeer } from '../dist/index.js'
import { addon } from '../dist/kernels/addon.js'
import { parseHeader } from '../dist/safetensors/index.js'
import { entropyShare, nudged } from '../test/support/floats.js'
import { snapshot } from '../test/support/hub.js'
import { safetensorsFile } from '../test/support/safetensors.js'
import { python } from '../test/support/tools.js'
import { GIB, MIB, median, run, seconds } from './support/bench.js'
import { iperf3, nginx } from './support/peers.js'

const FILE = 'model.safetensors'

const gpt2 = () => join(snapshot('openai-community/gpt2', [FILE]), FILE)

/** GPT-2's trained weights, without the constant attention masks that its file also holds. */
function realWeights(path = gpt2()) {
  const file = readFileSync(path)
  const { dataStart, tensors } = parseHeader(file)
  return [...tensors]
    .filter(([name]) => !name.endsWith('.attn.bias'))
    .map(([name, { dtype, shape, offset, byteLength }]) => {
      return { name, dtype, shape, data: file.subarray(dataStart + offset, dataStart + offset + byteLength) }
    })
}

function asBf16({ data, ...tensor }) {
  const words = new Uint32Array(Uint8Array.from(data).buffer)
  const bits = new Uint16Array(words.length)
  for (let at = 0; at < words.length; at++) bits[at] = (words[at] + 0x7fff + ((words[at] >>> 16) & 1)) >>> 16
  return { ...tensor, dtype: 'BF16', data: Buffer.from(bits.buffer) }
}

/** GPT-2's matrices, scaled and cast by torch as in an FP8 checkpoint. `block` is the side of a scale's square, if any. */
function fp8Weights(bench, dtype, block) {
  const to = join(bench.folder(), FILE)
  python(new URL('support/fp8.py', import.meta.url), { from: gpt2(), to, dtype, block })
  return realWeights(to)
}

function folderWith(bench, files) {
  const dir = bench.folder()
  for (const [name, bytes] of Object.entries(files)) writeFileSync(join(dir, name), bytes)
  return dir
}

async function startPeer(bench, options) {
  const peer = await createPeer({ home: bench.folder(), listen: ['127.0.0.1:0'], lanePort: 0, ...options })
  bench.defer(() => peer.stop())
  return peer
}

/** The share of the model's bytes that a new peer receives, its manifest included. */
async function shareSent(bench, ticket, dir, options) {
  const peer = await startPeer(bench)
  const { root, wireBytes, bytes } = await (await peer.open(ticket)).save(dir, options)
  await peer.stop()
  return (wireBytes + statSync(join(dir, '.tensorswap', `${root}.car`)).size) / bytes
}

/** Plain GB/s of coding and of decoding, on this thread, over the model's blocks. */
function kernelRates(tensors, format) {
  const blocks = tensors.flatMap(({ data }) =>
    Array.from({ length: Math.ceil(data.length / MIB) }, (_, index) => data.subarray(index * MIB, (index + 1) * MIB)),
  )
  const [coded, decoded] = [Buffer.alloc(2 * MIB), Buffer.alloc(MIB)]
  let [bytes, encodeMs, decodeMs] = [0, 0, 0]
  for (const block of blocks) {
    const startedAt = performance.now()
    const length = addon.encodeFloats(block, format, coded)
    const codedAt = performance.now()
    addon.decodeFloats(coded.subarray(0, length), decoded.subarray(0, block.length))
    decodeMs += performance.now() - codedAt
    encodeMs += codedAt - startedAt
    bytes += block.length
    if (!block.equals(decoded.subarray(0, block.length))) throw new Error('a block did not come back the same')
  }
  return [bytes / encodeMs / 1e6, bytes / decodeMs / 1e6]
}

export async function codec(bench) {
  const f32 = realWeights()
  const sharer = await startPeer(bench, { compress: 'on' })
  for (const [name, make, format, atMost] of [
    ['bf16', () => f32.map(asBf16), 1, 0.7],
    ['f32', () => f32, 3, 0.86],
    ['E4M3 scaled by tensor', () => fp8Weights(bench, 'float8_e4m3fn'), 4, 0.85],
    ['E4M3 scaled by block', () => fp8Weights(bench, 'float8_e4m3fn', 128), 4, 0.85],
    ['E5M2 scaled by tensor', () => fp8Weights(bench, 'float8_e5m2'), 4, 0.73],
  ]) {
    const tensors = make()
    const dir = folderWith(bench, { [FILE]: safetensorsFile(tensors) })
    const { ticket, bytes } = await sharer.share(dir)
    const zstd = execFileSync('sh', ['-c', 'zstd -3 -c "$0" | wc -c', join(dir, FILE)])
    bench.note(`${name}, zstd -3`, Number(zstd) / bytes, 'of the bytes')
    if (format === 4) {
      const least = tensors.reduce((sum, { data }) => sum + entropyShare(data) * data.length, 0)
      bench.note(`${name}, entropy by tensor`, least / bytes, 'of the bytes')
    }
    bench.target(`${name}, share of the bytes on the wire`, await shareSent(bench, ticket, bench.folder()), { atMost })
    const rates = [0, 1, 2].map(() => kernelRates(tensors, format))
    bench.target(`${name}, coding in GB/s`, median(rates.map(([rate]) => rate)), { atLeast: 1 })
    bench.target(`${name}, decoding in GB/s`, median(rates.map(([, rate]) => rate)), { atLeast: 1 })
  }
}

/** The share of the new version's bytes that rsync sends to a copy of the old. */
function rsyncShare(bench, from, to, bytes) {
  const copy = bench.folder()
  cpSync(join(from, FILE), join(copy, FILE))
  const stats = execFileSync('rsync', ['-rI', '--no-whole-file', '--fuzzy', '--stats', `${to}/`, copy], {
    encoding: 'utf8',
  })
  return Number(/Total bytes sent: ([\d,]+)/.exec(stats)[1].replaceAll(',', '')) / bytes
}

export async function delta(bench) {
  const tensors = realWeights().map(asBf16)
  const sharer = await startPeer(bench)
  const [old, base] = [folderWith(bench, { [FILE]: safetensorsFile(tensors) }), bench.folder()]
  await shareSent(bench, (await sharer.share(old)).ticket, base)
  const changed = tensors.map((tensor) => ({ ...tensor, data: nudged(tensor.data, 2, 0.01, tensor.name) }))
  const shardOf = (shard) => [
    `model-${shard}.safetensors`,
    safetensorsFile(tensors.filter((_, index) => index % 3 === shard)),
  ]
  const versions = [
    ['1% of the elements changed', { [FILE]: safetensorsFile(changed) }, 0.03],
    ['changed metadata', { [FILE]: safetensorsFile(tensors, { step: '1234567' }) }, 0.005],
    ['re-sharded', Object.fromEntries([0, 1, 2].map(shardOf)), 0.005],
  ]
  for (const [name, files, atMost] of versions) {
    const dir = folderWith(bench, files)
    const { ticket, bytes } = await sharer.share(dir)
    bench.note(`${name}, rsync`, 100 * rsyncShare(bench, old, dir, bytes), '% of the bytes')
    bench.target(`${name}, share of the bytes`, await shareSent(bench, ticket, bench.folder(), { base }), { atMost })
  }
}

export async function coded(bench) {
  const model = bench.model(2 * GIB)
  const network = bench.network()
  const [origin, receiver] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  const auto = ['--compress', 'auto']
  const get =
    ({ ticket }, flags, host) =>
    (out) =>
      seconds(() => run(bench.peerCommand(['get', ticket, '-o', out, ...flags], host)))
  const far = await bench.share(model, { host: origin, flags: auto })
  const [measure, curl] = [await iperf3(bench, origin, receiver), await nginx(bench, model, origin)]
  const download = (out) => seconds(() => run([...receiver.prefix, ...curl(FILE, join(out, FILE))]))
  const [wire] = await bench.takeTurns(
    { "the file at iperf3's rate": async () => far.bytes / (await measure()), curl: download },
    { rounds: 1 },
  )
  const [ours] = await bench.takeTurns({ 'get at 1 Gbit/s': get(far, auto, receiver) })
  bench.target('2 GiB of bf16 at 1 Gbit/s, rate over iperf3', wire / ours, { atLeast: 1.3 })
  const near = await bench.share(model, { flags: auto })
  const [withAuto, off] = await bench.takeTurns(
    { 'loopback, auto': get(near, auto), 'loopback, off': get(near, []) },
    { under: '/dev/shm' },
  )
  bench.target('on loopback, time of auto over off', withAuto / off, { atMost: 1.05 })
}
