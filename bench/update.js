import { deepStrictEqual, strictEqual } from 'node:assert'
import { execFileSync } from 'node:child_process'
import { closeSync, openSync, writeSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { snapshot } from '../test/support/hub.js'
import { PYTHON } from '../test/support/tools.js'
import { GIB, median, ROUNDS, run, seconds } from './support/bench.js'
import { nginx } from './support/peers.js'

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url))
const FILE = 'model.safetensors'
/** They make a Llama of 1 GiB. */
const LAYERS = 9
/** Until then, one side or the other has no retired version whose files it could write over. */
const FIRST_UPDATES = 3
const TRAINING_STEPS = 10
/** A training step lasts at least this long, and each side tidies up meanwhile. */
const STEP_MS = 1000

/** Starts a trainer or an engine on a host, and returns a function that calls it. */
function startSide(bench, role, model, host) {
  const pipe = join(bench.folder(), 'calls')
  execFileSync('mkfifo', [pipe])
  const fd = openSync(pipe, 'r+')
  const env = {
    PYTHONPATH: pathOf('../python/src'),
    TENSORSWAP_BIN: TENSORSWAP[1],
    TENSORSWAP_HOME: bench.folder(),
    TENSORSWAP_LISTEN: `${host.address}:0`,
    TENSORSWAP_LANE_PORT: '0',
    HF_HUB_OFFLINE: '1',
  }
  const child = bench.start([...host.prefix, PYTHON, pathOf('support/updater.py'), role, pipe, String(model)], { env })
  // At the end of its calls it closes its peer, which must have gone before its home is deleted.
  bench.defer(async () => {
    closeSync(fd)
    await Promise.race([child.ended, sleep(30_000, undefined, { ref: false })])
  })
  let calls = 0
  return (...call) => {
    const asked = ++calls
    writeSync(fd, `${JSON.stringify(call)}\n`)
    return child.event('answer', ({ number }) => number === asked)
  }
}

/** A trainer and an engine that follows it, each behind a link of 1 Gbit/s. */
async function startPair(bench, model) {
  bench.needSpace(bench.cache, 8 * GIB)
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  const [trainer, engine] = [startSide(bench, 'trainer', model, from), startSide(bench, 'engine', model, to)]
  const { ticket } = await trainer('open')
  await engine('open', ticket)

  /** Publishes the trainer's model, and checks that the engine's then has the same bits. `others` wait for a version. */
  const update = async (others = []) => {
    execFileSync('sync')
    await sleep(STEP_MS)
    const sentBefore = from.sentBytes()
    const [applied, published] = await Promise.all([engine('update'), trainer('publish')])
    strictEqual(applied.version, published.version)
    await Promise.all(others.map((other) => other(applied)))
    const [{ digest, bytes }, live] = await Promise.all([trainer('digest'), engine('digest')])
    deepStrictEqual([live.digest, live.bytes], [digest, bytes])
    const [taken, sentBytes] = [applied.ended - published.started, from.sentBytes() - sentBefore]
    return { taken, sentBytes, bytes, published, applied }
  }
  const step = async (others) => {
    await trainer('nudge')
    return update(others)
  }
  const steps = async (count, others) => {
    const all = []
    while (all.length < count) all.push(await step(others))
    return all
  }
  return { network, from, to, ticket, trainer, engine, update, steps }
}

/** Prints each figure, and returns their median. */
function noteAll(bench, label, values, unit = 's') {
  bench.note(label, median(values), `${unit}  (${values.map((value) => value.toFixed(2)).join(' ')})`)
  return median(values)
}

/** Starts a `tensorswap follow`. Returns a function that waits until it has the same file as the engine. */
function startFollower(bench, ticket, host) {
  const args = ['follow', ticket, '-o', bench.folder(), '--home', bench.folder(), '--compress', 'auto']
  const child = bench.start(bench.peerCommand(args, host))
  return async ({ version, path }) => {
    const got = await child.event('version', (event) => event.version === version)
    await run(['cmp', join(path, FILE), join(got.path, FILE)])
  }
}

/** Times run from the call of `publish` until `apply_to` has returned. */
export async function update(bench, layers = LAYERS) {
  const { network, from, to, ticket, trainer, update, steps } = await startPair(bench, layers)
  const saved = bench.folder()
  await trainer('save', saved)
  const curl = await nginx(bench, saved, from)
  const download = (out) => seconds(() => run([...to.prefix, ...curl(FILE, join(out, FILE))]))
  const [downloaded] = await bench.takeTurns({ 'whole, by curl, and not loaded': download }, { rounds: 1 })
  const { taken: first, bytes } = await update()
  bench.note('whole, as the first version', first, 's')
  const whole = Math.min(downloaded, first)

  const [early, later] = [await steps(FIRST_UPDATES), await steps(ROUNDS)]
  const takenBy = (updates) => updates.map(({ taken }) => taken)
  noteAll(bench, 'the first updates, into blank files', takenBy(early))
  const steady = noteAll(bench, 'later updates', takenBy(later))
  const delta = median(later.map(({ applied }) => applied.wireBytes))
  bench.note('a delta', (100 * delta) / bytes, '% of the bytes')
  bench.target('the first update, time over the faster whole', early[0].taken / whole, { atMost: 0.25 })
  bench.target('a later update, time over the faster whole', steady / whole, { atMost: 0.25 })

  bench.needSpace(bench.cache, 10 * GIB)
  const others = [0, 1, 2].map(() => startFollower(bench, ticket, network.addHost({ mbit: 1000 })))
  await Promise.all(others.map((other) => other(later.at(-1).applied)))
  const deltas = (await steps(ROUNDS, others)).map(({ sentBytes }) => sentBytes / delta)
  const sent = noteAll(bench, "4 followers, all that left the trainer's host", deltas, 'deltas')
  bench.target('4 followers, deltas that the publisher sends', sent, { atMost: 1.5 })
}

/** The engine follows while the trainer is timed, and takes its share of the same cores. */
export async function pause(bench, layers = LAYERS) {
  const { trainer, engine, update, steps } = await startPair(bench, layers)
  await update()
  const early = await steps(FIRST_UPDATES)
  let last
  const [saved, published, applied, reloaded, copied] = await bench.takeTurns({
    save_pretrained: async (out) => (await trainer('save', out)).taken,
    publish: async () => {
      last = (await steps(1))[0]
      return last.published.taken
    },
    apply_to: () => last.applied.taken,
    'from_pretrained, from the page cache': async () => (await engine('reload', last.applied.path)).taken,
    'load_state_dict, from the page cache': async () => (await engine('load_state_dict', last.applied.path)).taken,
  })
  noteAll(
    bench,
    'publish of the first updates, into blank files',
    early.map((each) => each.published.taken),
  )
  bench.target("the trainer's pause, over save_pretrained", published / saved, { atMost: 0.5 })
  bench.target("the engine's pause, over from_pretrained", applied / reloaded, { atMost: 0.5 })
  bench.target("the engine's pause, over load_state_dict", applied / copied, { atMost: 0.5 })
}

/** The bytes are all that left the trainer's host, so they include the hashes and every header. */
export async function trained(bench, steps = TRAINING_STEPS) {
  const model = snapshot('HuggingFaceTB/SmolLM2-135M-Instruct', ['*.json', 'merges.txt', FILE])
  const { trainer, update } = await startPair(bench, model)
  await update()
  const [elements, sent] = [[], []]
  while (sent.length < steps) {
    elements.push(100 * (await trainer('train')).changed)
    const { sentBytes, bytes } = await update()
    sent.push((100 * sentBytes) / bytes)
  }
  noteAll(bench, 'SmolLM2-135M, elements that a step changes', elements, '%')
  noteAll(bench, "SmolLM2-135M, an update's share of the bytes", sent, '%')
}
