import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { readdirSync, rmSync } from 'node:fs'
import { get as httpGet } from 'node:http'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { PYTHON } from '../test/support/tools.js'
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
const PYTHON_SOURCE = fileURLToPath(new URL('../python/src', import.meta.url))
const LISTER = fileURLToPath(new URL('support/lister.py', import.meta.url))
const POLL_MS = 20
/** Kubernetes' default timeout for a probe. */
const MAX_HEALTH_SECONDS = 1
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

/** Asks on a new connection, as a probe does. */
function askHealth(address) {
  return new Promise((resolve, reject) => {
    const request = httpGet(`http://${address}/healthz`, { agent: false }, (response) => {
      if (response.statusCode === 200) response.resume().on('end', resolve)
      else reject(new Error(`/healthz answered ${response.statusCode}`))
    })
    request.on('error', reject)
  })
}

/** The longest that /healthz takes to answer while `action` runs, in seconds. */
async function worstWait(address, action) {
  let [worst, isRunning] = [0, true]
  const poll = async () => {
    for (; isRunning; await sleep(POLL_MS)) worst = Math.max(worst, await seconds(() => askHealth(address)))
  }
  const act = () =>
    action().finally(() => {
      isRunning = false
    })
  await Promise.all([poll(), act()])
  return worst
}

async function startDaemon(bench, home) {
  const socket = join(home, 'sock')
  const where = ['--home', home, '--socket', socket]
  // On loopback the default codes nothing, and coding makes the sender read every header.
  const child = bench.start(bench.peerCommand(['daemon', ...where, '--http', '127.0.0.1:0', '--compress', 'on']))
  const { http } = await child.event('ready')
  const ask = async (...args) => (await run([...TENSORSWAP, ...args, ...where, '--json'])).events.at(-1)
  return { child, http, socket, ask }
}

/** Takes a model through every way in which a daemon opens one. */
async function checkHealth(bench, what, tensors, write) {
  const [model, ...homes] = [bench.folder(), bench.folder(), bench.folder()]
  write(model)
  const measure = async (path, { http }, action) =>
    bench.target(`${what}, ${path}: longest wait, s`, await worstWait(http, action), { atMost: MAX_HEALTH_SECONDS })
  const [first, second] = await Promise.all(homes.map((home) => startDaemon(bench, home)))
  let ticket
  await measure('add of a folder', first, async () => {
    ;({ ticket } = await first.ask('add', model))
  })
  await measure('serving it', first, () => measure('add of a ticket', second, () => second.ask('add', ticket)))
  await measure('a list from Python', second, async () => {
    const env = { PYTHONPATH: PYTHON_SOURCE, TENSORSWAP_SOCKET: second.socket }
    assert.equal((await run([PYTHON, LISTER, ticket], { env })).events[0].tensors, tensors)
  })
  await Promise.all([first, second].map(({ child }) => child.kill('SIGTERM')))
  for (const [index, held] of ['shared', 'fetched'].entries()) {
    const daemon = await startDaemon(bench, homes[index])
    await measure(`a restart with it ${held}`, daemon, async () => {
      for (let state; state !== 'held'; await sleep(1000)) {
        ;({ state } = (await daemon.ask('status')).models[0])
        assert.notEqual(state, 'failed')
      }
    })
    await daemon.child.kill('SIGTERM')
  }
  await bench.close()
}

export async function health(bench) {
  const [tensors, files] = [500_000 * PART, 10_000 * PART]
  const [many, spelled] = [`${tensors.toLocaleString('en-US')} tensors`, files.toLocaleString('en-US')]
  await checkHealth(bench, many, tensors, (dir) => writeExperts(dir, tensors))
  await checkHealth(bench, `${many} in one file`, tensors, (dir) => writeExperts(dir, tensors, { perShard: tensors }))
  await checkHealth(bench, `${spelled} files`, files - 1, (dir) => writeManyFiles(dir, files))
}
