import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { layeredTensors, writeWeights } from '../test/support/weights.js'
import { GIB, median, ROUNDS, run, seconds } from './support/bench.js'
import { writeExperts, writeManyFiles } from './support/sized-models.js'

const TIMES = 10
/** A tenth more than the work, since the large size has one round. */
const MAX_RATIO = 1.1 * TIMES
const WALKER = fileURLToPath(new URL('support/walker.js', import.meta.url))
/** A common default, which 10,000 files must fit in. */
const FEW_DESCRIPTORS = ['prlimit', '--nofile=1024']
/** Not ours, and with no target: it shows how the disk itself scales. */
const PLAIN_READ = 'cat of the fetched files'
const SHARD_BYTES = GIB / 8
/** Shrinks every size, for trying the benchmark itself. */
const PART = Number(process.env.BENCH_SCALE ?? 1)

function writeGibs(bench, dir, gib) {
  bench.needSpace(bench.cache, (2 * gib + 1) * GIB)
  for (let shard = 0; shard < (gib * GIB) / SHARD_BYTES; shard++) {
    const tensors = layeredTensors(SHARD_BYTES, 2).map(([name, bytes]) => [`stack${shard}.${name}`, bytes])
    writeWeights(join(dir, `part-${shard}.safetensors`), tensors, shard)
  }
}

/** Page cache that holds the small model and not the large one would be what is measured. */
function evict(dir) {
  execFileSync('sync')
  for (const file of readdirSync(dir, { withFileTypes: true }).filter((entry) => entry.isFile()))
    execFileSync('dd', [`if=${join(dir, file.name)}`, 'iflag=nocache', 'count=0', 'status=none'])
}

/** The seconds of each step, whose results are checked. */
async function timeSteps(bench, model, { tensors, isCold, loops = [] }) {
  const dir = bench.folder()
  const [home, out] = [join(dir, 'home'), join(dir, 'out')]
  const peer = (...args) => [...FEW_DESCRIPTORS, ...bench.peerCommand([...args, '--home', home])]
  const taken = {}
  const step = async (name, reads, action) => {
    if (isCold && reads) evict(reads)
    let result
    taken[name] = await seconds(async () => {
      result = await action()
    })
    return result
  }
  let sharer
  const { ticket, root, bytes } = await step('share', model, () => {
    sharer = bench.start(peer('share', model))
    return sharer.event('sharing')
  })
  const get = async () => (await run(peer('get', ticket, '-o', out))).events.at(-1)
  assert.equal((await step('get', model, get)).bytes, bytes)
  assert.equal((await step('get again', out, get)).wireBytes, 0)
  await step('verify', out, () => run([...FEW_DESCRIPTORS, ...TENSORSWAP, 'verify', out, '--root', root]))
  if (isCold) await step(PLAIN_READ, out, () => run(['bash', '-c', 'cat "$0"/* >/dev/null', out]))
  // Counted by wc, so that this process's reading is not timed.
  const counted = ['bash', '-c', 'set -o pipefail; "$@" | wc -l', 'ls', ...peer('ls', ticket, '--tensors')]
  assert.equal(Number((await step('ls --tensors', undefined, () => run(counted))).stdout), tensors + 1)
  for (const loop of loops) {
    const walk = () => run([...FEW_DESCRIPTORS, process.execPath, WALKER, ticket, home, loop])
    assert.equal((await step(`open and ${loop}()`, undefined, walk)).events.at(-1).tensors, tensors)
  }
  await sharer.kill('SIGTERM')
  rmSync(dir, { recursive: true })
  return taken
}

async function compare(bench, { unit, usual, write, tensorsOf, ...options }) {
  const spelled = (size) => `${size.toLocaleString('en-US')} ${unit}`
  const measure = async (size, rounds) => {
    const model = bench.folder()
    write(model, size)
    execFileSync('sync')
    const all = []
    while (all.length < rounds) all.push(await timeSteps(bench, model, { tensors: tensorsOf(size), ...options }))
    rmSync(model, { recursive: true })
    return Object.fromEntries(Object.keys(all[0]).map((step) => [step, median(all.map((taken) => taken[step]))]))
  }
  const [small, large] = [await measure(usual, ROUNDS), await measure(TIMES * usual, 1)]
  for (const step of Object.keys(small)) {
    bench.note(`${step}, ${spelled(usual)}`, small[step], 's')
    bench.note(`${step}, ${spelled(TIMES * usual)}`, large[step], 's')
    const label = `${step}, time for ${spelled(TIMES * usual)} over that for ${spelled(usual)}`
    if (step === PLAIN_READ) bench.note(label, large[step] / small[step], 'times')
    else bench.target(label, large[step] / small[step], { atMost: MAX_RATIO })
  }
}

export async function scale(bench) {
  await compare(bench, {
    unit: 'GiB',
    usual: 2 * PART,
    write: (dir, gib) => writeGibs(bench, dir, gib),
    tensorsOf: (gib) => Math.ceil((gib * GIB) / SHARD_BYTES) * 8,
    isCold: true,
  })
}

export async function counts(bench) {
  const loops = ['stream', 'layers']
  await compare(bench, { unit: 'tensors', usual: 50_000 * PART, write: writeExperts, tensorsOf: (all) => all, loops })
  await compare(bench, { unit: 'files', usual: 1000 * PART, write: writeManyFiles, tensorsOf: (files) => files - 1 })
}
