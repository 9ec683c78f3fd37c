// One machine, with no team and no daemon, that reads a model from its origin.
import { deepStrictEqual, equal } from 'node:assert'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { REPO } from '../test/support/stand-in-hub.js'
import { PYTHON, S5CMD } from '../test/support/tools.js'
import { GIB, MIB, median, run, seconds } from './support/bench.js'
import { hubOrigin, LAYERS, llama, s3Origin } from './support/origins.js'

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url))

function twoHosts(bench, mbit) {
  const network = bench.network()
  return [network.addHost({ mbit }), network.addHost({ mbit })]
}

/** A contestant that runs the command that `commandOf` gives for a folder, and then checks what it put there. */
function downloader(model, source, commandOf, onEnd = () => {}) {
  return async (out) => {
    const to = join(out, 'model')
    const taken = await seconds(async () => onEnd(await run(commandOf(to), { env: source.envOf(out) })))
    model.check(to)
    return taken
  }
}

export async function early(bench, modelBytes = 512 * MIB) {
  const [origin, host] = twoHosts(bench, 200)
  const model = llama(bench, modelBytes)
  const hub = await hubOrigin(bench, model, origin)
  const percentSent = (argsOf, check) => async (out) => {
    const before = origin.sentBytes()
    check(await run(bench.peerCommand([...argsOf(join(out, 'model')), '--early'], host), { env: hub.envOf(out) }))
    return (100 * (origin.sentBytes() - before)) / model.bytes
  }
  const layersIn = ({ events }) => new Set(events.flatMap(({ layer }) => layer ?? [])).size
  const [listed, quarter] = await bench.takeTurns(
    {
      'ls --tensors': percentSent(
        () => ['ls', hub.name, '--tensors'],
        (ls) => equal(layersIn(ls), LAYERS),
      ),
      'get of a quarter of the layers': percentSent(
        (to) => ['get', hub.name, '-o', to, '--layers', `${LAYERS / 4}-${LAYERS / 2 - 1}`],
        ({ events }) => equal(events.at(-1).event, 'done'),
      ),
    },
    { unit: '%' },
  )
  const untilFirst = []
  const [first, whole] = await bench.takeTurns({
    'a new process, until it has layer 0': async (out) => {
      const command = [...host.prefix, process.execPath, pathOf('support/consumer.js'), 'early', hub.name]
      const before = origin.sentBytes()
      const { events } = await run(command, { env: hub.envOf(out) })
      untilFirst.push((100 * (origin.sentBytes() - before)) / model.bytes)
      return events[0].first
    },
    'get of the whole model': downloader(model, hub, (to) => bench.peerCommand(['get', hub.name, '-o', to], host)),
  })
  bench.note('sent by the origin until that process ends', median(untilFirst), '%')
  bench.target('ls --tensors --early, percent of the model that the origin sends', listed, { atMost: 2 })
  bench.target('a quarter of the layers, percent of the model that the origin sends', quarter, { atMost: 30 })
  bench.target("layer 0 at 200 Mbit/s, time over the download's", first / whole, { atMost: 0.15 })
}

/** The other programs have their default options, so they neither hash nor sync what they download. */
export async function gigabit(bench, modelBytes = GIB) {
  const [origin, host] = twoHosts(bench, 1000)
  const model = llama(bench, modelBytes)
  const [hub, s3] = [await hubOrigin(bench, model, origin), await s3Origin(bench, model, origin)]
  const peaks = { hub: [], s3: [] }
  const get = (source, mibs) =>
    downloader(
      model,
      source,
      (to) => ['/usr/bin/time', '-f', '%M', ...bench.peerCommand(['get', source.name, '-o', to], host)],
      ({ stderr }) => mibs.push(Number(stderr.trim().split('\n').at(-1)) / 1024),
    )
  const hf = [...host.prefix, join(dirname(PYTHON), 'hf'), 'download', REPO, '--local-dir']
  const s5cmd = [...host.prefix, S5CMD, '--endpoint-url', s3.url, 'cp', `${s3.name}/*`]
  const [fromHub, hfs, fromS3, s5cmds] = await bench.takeTurns({
    'tensorswap get hf://': get(hub, peaks.hub),
    'hf download': downloader(model, hub, (to) => [...hf, to]),
    'tensorswap get s3://': get(s3, peaks.s3),
    's5cmd cp': downloader(model, s3, (to) => [...s5cmd, `${to}/`]),
  })
  bench.target('the Hub at 1 Gbit/s, time over hf download', fromHub / hfs, { atMost: 1 })
  bench.target('S3 at 1 Gbit/s, time over s5cmd', fromS3 / s5cmds, { atMost: 1.1 })
  bench.target("the Hub, the fetcher's peak resident MiB", median(peaks.hub), { atMost: 200 })
  bench.target("S3, the fetcher's peak resident MiB", median(peaks.s3), { atMost: 200 })
}

/** Each contestant is a new Python, which times itself from after its imports until it has summed every tensor. */
export async function streamer(bench, modelBytes = GIB) {
  // No test needs it, and it brings boto3, so it is not among the tools that CI installs.
  await run([PYTHON, '-m', 'pip', 'install', '-q', 'runai-model-streamer-s3==0.18.0'])
  const [origin, host] = twoHosts(bench, 1000)
  const s3 = await s3Origin(bench, llama(bench, modelBytes), origin)
  const env = {
    PYTHONPATH: pathOf('../python/src'),
    TENSORSWAP_BIN: TENSORSWAP[1],
    RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING: '0',
  }
  let expected
  const firsts = { runai: [], tensorswap: [], early: [] }
  const load = (loader) => async (out) => {
    const command = [...host.prefix, PYTHON, pathOf('support/loader.py'), 'from_s3', loader, s3.name]
    const [{ taken, first, sums }] = (await run(command, { env: { ...s3.envOf(out), ...env } })).events
    expected ??= sums
    deepStrictEqual(sums, expected)
    firsts[loader].push(first)
    return taken
  }
  const [streamed, verified, unverified] = await bench.takeTurns({
    'Run:ai Model Streamer': load('runai'),
    iter_weights: load('tensorswap'),
    'iter_weights with early=True': load('early'),
  })
  bench.note('Run:ai Model Streamer, first tensor', median(firsts.runai), 's')
  bench.note('iter_weights, first tensor', median(firsts.tensorswap), 's')
  bench.note('with early=True, first tensor', median(firsts.early), 's')
  bench.note('iter_weights, time over the streamer', verified / streamed, 'times')
  bench.note('with early=True, time over the streamer', unverified / streamed, 'times')
}
