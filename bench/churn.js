import { readdirSync, readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { writeKeyFile } from '../dist/store/home/key-file.js'
import { MIB, median } from './support/bench.js'
import { Round, standInHub } from './support/churners.js'

const MINUTES = Number(process.env.BENCH_CHURN_MINUTES ?? 20)
const ROUND_MS = 10_000
/** Between a round and its sample, for connections to close. */
const SETTLE_MS = 2500
/** As parts of the run. Before the first, code is still being loaded and compiled, and bounded caches fill. */
const [EARLY, LATE] = [
  [0.25, 0.5],
  [0.75, 1.01],
]
const PROBE = new URL('support/heap-probe.js', import.meta.url)

/** `slack` is how far the late median may be above the early one. */
const FIGURES = {
  resident: { name: 'resident memory', unit: 'MiB', slack: 16 },
  heap: { name: 'live heaps and buffers', unit: 'MiB', slack: 2 },
  descriptors: { name: 'descriptors', unit: 'open', slack: 2 },
  threads: { name: 'threads', unit: 'running', slack: 0 },
}

async function sampleOf(child) {
  const proc = `/proc/${child.process.pid}`
  const status = readFileSync(`${proc}/status`, 'utf8')
  const field = (name) => Number(new RegExp(`${name}:\\s*(\\d+)`).exec(status)[1])
  const descriptors = readdirSync(`${proc}/fd`).length
  child.events.length = 0
  child.process.kill('SIGUSR2')
  const heap = (await child.event('heap')).bytes / MIB
  return { resident: field('VmRSS') / 1024, heap, descriptors, threads: field('Threads') }
}

/** By least squares. */
function slopeOf(points) {
  const sum = (term) => points.reduce((total, point) => total + term(point), 0)
  const middle = sum(([x]) => x) / points.length
  return sum(([x, y]) => (x - middle) * y) / sum(([x]) => (x - middle) ** 2)
}

function report(bench, samples) {
  const series = Object.entries(FIGURES).map(([key, { name, unit, slack }]) => {
    const points = samples.map((sample) => [sample.minute, sample[key]])
    const within = ([from, to]) => points.filter(([minute]) => minute >= from * MINUTES && minute < to * MINUTES)
    const [early, late] = [EARLY, LATE].map((window) => median(within(window).map(([, value]) => value)))
    bench.note(`${name}, early`, early, unit)
    bench.note(`${name}, late`, late, unit)
    bench.note(`${name}, slope after warm-up`, slopeOf(within([EARLY[0], LATE[1]])), 'a minute')
    bench.target(`${MINUTES} minutes of churn, growth of ${name} (${unit})`, late - early, { atMost: slack })
    return { name, unit, points }
  })
  bench.chart?.('churn', { title: 'A daemon under steady churn', kind: 'lines', xLabel: 'minutes', series })
}

export async function churn(bench) {
  const dir = bench.folder()
  const [secretFile, cache] = [join(dir, 'team.key'), join(dir, 'hub')]
  await writeKeyFile(secretFile)
  const hub = await standInHub(bench)
  const flags = ['--home', join(dir, 'home'), '--socket', join(dir, 'sock'), '--secret-file', secretFile]
  const [node, ...command] = bench.peerCommand(['daemon', ...flags, '--http', '127.0.0.1:0', '--hub', '127.0.0.1:0'])
  const child = bench.start([node, '--expose-gc', ...command], {
    // Workers are not given the command line's options.
    env: {
      NODE_OPTIONS: `--import=${PROBE}`,
      HF_ENDPOINT: hub.url,
      HF_HUB_CACHE: cache,
      HF_HUB_OFFLINE: '0',
      HF_HUB_DISABLE_IMPLICIT_TOKEN: '1',
    },
  })
  const daemon = await child.event('ready')

  const [counts, samples, startedAt] = [{}, [], performance.now()]
  const elapsedMs = () => performance.now() - startedAt
  for (let number = 0; elapsedMs() < MINUTES * 60_000; number++) {
    const nextAtMs = elapsedMs() + ROUND_MS
    await new Round({ bench, daemon, hub, secretFile, counts, number, dir: join(dir, `${number}`) }).run()
    rmSync(cache, { recursive: true })
    await sleep(SETTLE_MS)
    samples.push({ minute: elapsedMs() / 60_000, ...(await sampleOf(child)) })
    await sleep(Math.max(0, nextAtMs - elapsedMs()))
  }
  for (const [what, count] of Object.entries(counts)) bench.note(what, count, '')
  report(bench, samples)
  return samples
}
