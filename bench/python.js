import { deepStrictEqual, ok } from 'node:assert'
import { copyFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { snapshot } from '../test/support/hub.js'
import { PYTHON } from '../test/support/tools.js'
import { GIB, median, run, seconds } from './support/bench.js'
import { nginx } from './support/peers.js'

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url))
const FILES = ['config.json', 'model.safetensors']
/** What iperf3 reads on the link. */
const LINK_BYTES_PER_SECOND = 957e6 / 8

async function gigabit(bench, dir) {
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  const { ticket } = await bench.share(dir, { host: from, flags: ['--compress', 'off'] })
  const env = {
    PYTHONPATH: pathOf('../python/src'),
    TENSORSWAP_BIN: TENSORSWAP[1],
    TENSORSWAP_COMPRESS: 'off',
    TENSORSWAP_HOME: bench.folder(),
    HF_HUB_OFFLINE: '1',
  }
  const onReceiver = async (...command) => (await run([...to.prefix, ...command.map(String)], { env })).events[0]
  return { from, ticket, onReceiver, python: (...args) => onReceiver(PYTHON, pathOf('support/loader.py'), ...args) }
}

/** Each contestant is a new Python, which times itself from after its imports until it has summed every tensor. */
export async function torch(bench, bytes = 2 * GIB) {
  const dir = bench.model(bytes)
  const file = join(dir, 'model.safetensors')
  const env = {
    PYTHONPATH: pathOf('../python/src'),
    TENSORSWAP_BIN: TENSORSWAP[1],
    TENSORSWAP_COMPRESS: 'off',
    TENSORSWAP_LISTEN: '127.0.0.1:0',
    TENSORSWAP_LANE_PORT: '0',
    AWS_EC2_METADATA_DISABLED: 'true',
  }
  let expected
  const load = async (home, ...args) => {
    const command = [PYTHON, pathOf('support/loader.py'), 'resident', ...args]
    const [{ taken, ...loaded }] = (await run(command, { env: { ...env, TENSORSWAP_HOME: home } })).events
    expected ??= { ...loaded, bytes }
    deepStrictEqual(loaded, expected)
    return taken
  }

  bench.needSpace('/dev/shm', bytes)
  const [{ ticket, child }, curl, emptyHome] = [await bench.share(dir), await nginx(bench, dir), bench.folder()]
  const [downloaded, fetched] = await bench.takeTurns(
    {
      'curl to tmpfs, then safetensors': (out) =>
        load(emptyHome, 'safetensors', join(out, 'file'), ...curl('model.safetensors', join(out, 'file'))),
      'iter_weights from a peer, with its child': () => load(emptyHome, 'tensorswap', ticket),
    },
    { under: '/dev/shm' },
  )
  bench.target('from a peer, time over curl and safetensors', fetched / downloaded, { atMost: 1 })
  await child.kill('SIGTERM')

  const home = bench.folder()
  await bench.start(bench.peerCommand(['daemon', '--home', home])).event('ready')
  const added = (await run([...TENSORSWAP, 'add', dir, '--home', home, '--json'])).events.at(-1)
  const [mapped, streamed, held] = await bench.takeTurns({
    'safetensors on the file': () => load(home, 'safetensors', file),
    'Run:ai Model Streamer on the file': () => load(home, 'runai', file),
    "iter_weights from this host's daemon": () => load(home, 'tensorswap', added.ticket),
  })
  bench.note('Run:ai Model Streamer, time over safetensors', streamed / mapped, '')
  bench.target('from the daemon, time over safetensors', held / mapped, { atMost: 2 })
}

export async function weights(bench) {
  const { ticket, onReceiver, python } = await gigabit(bench, bench.model(GIB))
  const starts = []
  const [node, iterated] = await bench.takeTurns({
    "Node's stream": async () =>
      (await onReceiver(process.execPath, pathOf('support/consumer.js'), 'stream', ticket)).whole,
    iter_weights: async () => {
      const { whole, start, bytes } = await python('stream', ticket)
      ok(bytes > 0.99 * GIB)
      starts.push(start)
      return whole
    },
  })
  bench.note('starting the child, before that', median(starts), 's')
  bench.target("iter_weights, rate over the Node stream's", node / iterated, { atLeast: 0.9 })
}

export async function token(bench) {
  const [cached, dir] = [snapshot('openai-community/gpt2', FILES), bench.folder()]
  for (const name of FILES) copyFileSync(join(cached, name), join(dir, name))
  const { from, ticket, python } = await gigabit(bench, dir)
  const curl = await nginx(bench, dir, from)
  const { prompts } = await python('calibrate', dir, statSync(join(dir, FILES[1])).size / LINK_BYTES_PER_SECOND)

  const race = async (label, count, options) => {
    const answers = []
    const timed = (...args) => seconds(async () => answers.push((await python(...args, count)).tokens))
    const contestants = {
      [`${label}, download then load`]: (out) =>
        timed('download', out, JSON.stringify(FILES.map((name) => curl(name, join(out, name))))),
      [`${label}, lazy`]: () => timed('lazy', ticket),
    }
    const [downloaded, lazy] = await bench.takeTurns(contestants, options)
    for (const answer of answers) deepStrictEqual(answer, answers[0])
    return lazy / downloaded
  }
  const batch = await race(`${prompts} prompts of 64 tokens`, prompts)
  bench.note('one token, time over download-then-load', await race('one token', 0, { rounds: 1 }), '')
  bench.target("GPT-2's first token, time over download-then-load", batch, { atMost: 0.7 })
}
