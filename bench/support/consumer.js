// A program that uses the library, run in a network namespace: consumer.js <scenario> <ticket> [argument].
import { readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { createPeer } from 'tensorswap'
import { MIB, median, seconds } from './bench.js'

const [scenario, ticket, argument] = process.argv.slice(2)
const peer = await createPeer({ listen: [], compress: 'off' })

/** Keeps the main thread busy, as a real computation does. */
function compute(ms) {
  for (const until = performance.now() + ms; performance.now() < until; );
}

async function drain(loop, each = () => {}) {
  for await (const item of loop) await each(item)
}

const statusMib = (field) =>
  Number(new RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync('/proc/self/status', 'utf8'))[1]) / 1024

const SCENARIOS = {
  /** Medians of the time for a 4 MiB tensor: on an idle link, during a save, and during a stream. */
  async urgent() {
    const model = await peer.open(ticket)
    const probes = [...model.tensors.keys()].filter((name) => name.startsWith('lm_head.'))
    const probe = async (count) => {
      const times = []
      for (const name of probes.splice(0, count)) {
        await sleep(150)
        times.push(1000 * (await seconds(() => model.tensor(name, { priority: 'urgent' }))))
      }
      return median(times)
    }
    const during = async (start) => {
      const controller = new AbortController()
      const bulk = start(controller.signal).then(() => Promise.reject(new Error('the bulk fetch ended too soon')))
      await sleep(1000)
      const ms = await Promise.race([probe(9), bulk])
      controller.abort()
      return ms
    }
    await probe(1)
    const idleMs = await probe(9)
    const streamMs = await during((signal) => drain(model.stream({ signal })))
    return { idleMs, streamMs, saveMs: await during((signal) => model.save(argument, { signal })) }
  },

  /** Seconds from `open` to the first layer and to the last, with `argument` ms of work on each. */
  async layers() {
    const startedAt = performance.now()
    let first
    await drain((await peer.open(ticket)).layers(), () => {
      first ??= (performance.now() - startedAt) / 1000
      compute(Number(argument))
    })
    return { first, whole: (performance.now() - startedAt) / 1000 }
  },

  /** Seconds from the start of the process until it has layer 0 of a model at an origin. */
  async early() {
    for await (const { name } of (await peer.open(ticket, { early: true })).layers())
      if (name === 'model.layers.0') return { first: performance.now() / 1000 }
  },

  async save() {
    return { whole: await seconds(async () => (await peer.open(ticket)).save(argument)) }
  },

  async stream() {
    return { whole: await seconds(async () => drain((await peer.open(ticket)).stream())) }
  },

  /** The growth of resident memory, at its peak, from before the loop to the end of a 10 s stop in it. */
  async stall() {
    const model = await peer.open(ticket)
    const before = statusMib('VmRSS')
    const backpressure = argument === 'wide' ? { highBlocks: 2 ** 20, highBytes: 2 ** 20 * MIB } : undefined
    const stream = model.stream({ backpressure })
    const { value } = await stream.next()
    await sleep(10_000)
    return { addedMib: statusMib('VmHWM') - before - value.data.length / MIB }
  },
}

console.log(JSON.stringify(await SCENARIOS[scenario]()))
await peer.stop()
