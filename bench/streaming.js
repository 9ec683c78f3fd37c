import { fileURLToPath } from 'node:url'
import { layeredTensors } from '../test/support/weights.js'
import { GIB, MIB, median, ROUNDS, run } from './support/bench.js'

const CONSUMER = fileURLToPath(new URL('./support/consumer.js', import.meta.url))
const LAYERS = 32

/** Two hosts at 1 Gbit/s. Returns a function that shares a model on one, and gives a runner of scenarios on the other. */
function gigabit(bench) {
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  return async (dir) => {
    const { ticket } = await bench.share(dir, { host: from })
    return async (scenario, ...rest) =>
      (await run([...to.prefix, process.execPath, CONSUMER, scenario, ticket, ...rest])).events[0]
  }
}

export async function urgent(bench) {
  const probes = Array.from({ length: 28 }, (_, index) => [`lm_head.${index}.weight`, 4 * MIB])
  const consume = await gigabit(bench)(
    bench.model(GIB, { name: 'with-probes', tensors: [...layeredTensors(GIB), ...probes] }),
  )
  const runs = []
  for (let round = 0; round < ROUNDS; round++) runs.push(await consume('urgent', bench.folder()))
  const [idle, save, stream] = ['idleMs', 'saveMs', 'streamMs'].map((field) => median(runs.map((each) => each[field])))
  bench.note('4 MiB on the idle link', idle, 'ms')
  bench.note('4 MiB during a save', save, 'ms')
  bench.note('4 MiB during a stream', stream, 'ms')
  bench.target('an urgent tensor during a save, time over idle', save / idle, { atMost: 4 })
  bench.target('an urgent tensor during a stream, time over idle', stream / idle, { atMost: 4 })
}

export async function overlap(bench) {
  const consume = await gigabit(bench)(bench.model(2 * GIB))
  const firsts = []
  let computeMs
  const [download, , streamed] = await bench.takeTurns({
    download: async (out) => (await consume('save', out)).whole,
    'layers, no compute': async () => {
      const { first, whole } = await consume('layers', 0)
      firsts.push(first)
      computeMs ??= (1000 * whole) / LAYERS
      return whole
    },
    'layers, computing on the main thread': async () => (await consume('layers', computeMs)).whole,
  })
  bench.note('first layer', median(firsts), 's')
  bench.note('compute for each layer', computeMs, 'ms')
  bench.target('first of 32 layers, share of the whole download', median(firsts) / download, { atMost: 0.06 })
  bench.target(
    'streaming with compute, time over download-then-run',
    streamed / (download + (LAYERS * computeMs) / 1000),
    { atMost: 0.6 },
  )
}

export async function small(bench) {
  const share = gigabit(bench)
  const bytes = 100_000 * 4096
  const tensors = Array.from({ length: 100_000 }, (_, at) => [
    `model.layers.${Math.floor(at / 1000)}.mlp.experts.${at % 1000}.weight`,
    4096,
  ])
  const [many, few] = [
    await share(bench.model(bytes, { name: 'small-tensors', tensors })),
    await share(bench.model(bytes)),
  ]
  const [smallTime, largeTime] = await bench.takeTurns({
    '100,000 tensors of 4 KiB': async () => (await many('stream')).whole,
    '128 tensors of the same bytes': async () => (await few('stream')).whole,
  })
  bench.target('small tensors, byte rate over large ones, from open', largeTime / smallTime, { atLeast: 0.5 })
}

export async function stall(bench) {
  const consume = await gigabit(bench)(bench.model(2 * GIB))
  const contestants = {
    'default watermarks': async () => (await consume('stall')).addedMib,
    'no watermarks, so the budget alone': async () => (await consume('stall', 'wide')).addedMib,
  }
  const [added] = await bench.takeTurns(contestants, { unit: 'MiB', rounds: Math.min(ROUNDS, 3) })
  bench.target('a consumer that stops for 10 s, resident MiB added', added, { atMost: 256 })
}
