import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, statfsSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { Child, TENSORSWAP } from '../../test/support/child.js'
import { TestNetwork } from '../../test/support/network.js'
import { layeredTensors, writeWeights } from '../../test/support/weights.js'
import { drawChart } from './chart.js'

export const MIB = 2 ** 20
export const GIB = 2 ** 30
export const ROUNDS = Number(process.env.BENCH_ROUNDS ?? 3)

export function median(values) {
  const sorted = values.toSorted((a, b) => a - b)
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2
}

export async function seconds(action) {
  const startedAt = performance.now()
  await action()
  return (performance.now() - startedAt) / 1000
}

export function run(command, options) {
  return new Child(command, options).succeeded()
}

export function peakMib(child) {
  return Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${child.process.pid}/status`, 'utf8'))[1]) / 1024
}

/** What one benchmark starts and makes, all of which `close` undoes, and what it finds. */
export class Bench {
  misses = 0
  #cleanups = []

  /** `cache` holds the models, which several benchmarks use. Without a folder for `charts`, none is drawn. */
  constructor(cache, charts) {
    this.cache = cache
    this.charts = charts
  }

  defer(cleanup) {
    this.#cleanups.push(cleanup)
  }

  async close() {
    while (this.#cleanups.length > 0) await this.#cleanups.pop()()
  }

  folder(under = this.cache) {
    const dir = mkdtempSync(join(under, 'tensorswap-bench-'))
    this.defer(() => rmSync(dir, { recursive: true, force: true }))
    return dir
  }

  network() {
    const network = new TestNetwork()
    this.defer(() => network.close())
    return network
  }

  start(command, options) {
    const child = new Child(command, options)
    this.defer(() => child.kill('SIGTERM'))
    return child
  }

  needSpace(dir, bytes) {
    const { bavail, bsize } = statfsSync(dir)
    if (bavail * bsize < bytes) throw new Error(`this benchmark needs ${Math.ceil(bytes / GIB)} GiB free in ${dir}`)
  }

  /** The folder of a model with one file, model.safetensors. */
  model(bytes, { under = this.cache, name = `weights-${bytes}`, tensors = layeredTensors(bytes) } = {}) {
    const dir = join(under, name)
    if (!existsSync(dir)) {
      this.needSpace(under, bytes)
      writeWeights(join(dir, 'model.safetensors'), tensors)
      execFileSync('sync')
    }
    return dir
  }

  /** `host` is one of a test network's. Without one, the peer is on loopback. */
  peerCommand(args, host) {
    // Coding would hide what the transfer itself does.
    const compress = args.includes('--compress') ? [] : ['--compress', 'off']
    const listen = ['--listen', `${host?.address ?? '127.0.0.1'}:0`, '--lane-port', '0']
    return [...(host?.prefix ?? []), ...TENSORSWAP, ...args, '--json', ...listen, ...compress]
  }

  async share(dir, { host, home = this.folder(), flags = [] } = {}) {
    const child = this.start(this.peerCommand(['share', dir, '--home', home, ...flags], host))
    return { child, ...(await child.event('sharing')) }
  }

  /**
   * Runs the contestants in turn, round after round, and returns each one's median. A contestant is given an empty
   * folder and returns its figure. The disk is idle when it starts. A `chart` is a name, a title and a pattern for the
   * contestants that are ours.
   */
  async takeTurns(contestants, { under = this.cache, rounds = ROUNDS, unit = 's', chart } = {}) {
    const figures = Object.fromEntries(Object.keys(contestants).map((name) => [name, []]))
    const out = join(this.folder(under), 'out')
    for (let round = 0; round < rounds; round++) {
      for (const [name, contestant] of Object.entries(contestants)) {
        mkdirSync(out)
        execFileSync('sync')
        figures[name].push(await contestant(out))
        rmSync(out, { recursive: true })
      }
    }
    for (const [name, values] of Object.entries(figures)) {
      const all = values.map((value) => value.toFixed(2)).join(' ')
      console.log(`  ${name.padEnd(44)} ${median(values).toFixed(2).padStart(8)} ${unit}  (${all})`)
    }
    if (chart !== undefined) {
      const row = ([name, values]) => ({ name, values, median: median(values), isOurs: chart.ours.test(name) })
      this.chart(chart.name, { kind: 'bars', title: chart.title, unit, rows: Object.entries(figures).map(row) })
    }
    return Object.values(figures).map(median)
  }

  chart(name, chart) {
    if (this.charts === undefined) return
    mkdirSync(this.charts, { recursive: true })
    writeFileSync(join(this.charts, `${name}.svg`), drawChart(chart))
  }

  note(label, value, unit) {
    console.log(`  ${label.padEnd(44)} ${value.toFixed(2).padStart(8)} ${unit}`)
  }

  target(label, value, { atMost, atLeast }) {
    const isMet = atMost === undefined ? value >= atLeast : value <= atMost
    const bound = atMost === undefined ? `at least ${atLeast}` : `at most ${atMost}`
    if (!isMet) this.misses++
    console.log(`${isMet ? 'met   ' : 'MISSED'} ${label}: ${Number(value.toPrecision(3))} (${bound})`)
  }
}
