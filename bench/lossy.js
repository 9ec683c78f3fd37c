import { ours } from './reduce.js'
import { MIB, run, seconds } from './support/bench.js'
import { delay } from './support/delay.js'
import { iperf3 } from './support/peers.js'

const STREAMS = 8
const FETCH_BYTES = 256 * MIB
const JOB = { elements: (32 * MIB) / 4, rounds: 6 }

/** Runs a contestant while watching the sender's sockets. It fails if any of them breaks the lock. */
function watched(name, sender, isLocked, contestant) {
  return async (out) => {
    const [controls, counts] = [new Set(), []]
    const timer = setInterval(() => {
      const busy = sender.busyConnections()
      counts.push(busy.length)
      for (const { control } of busy) controls.add(control)
    }, 1000)
    const mbit = await contestant(out).finally(() => clearInterval(timer))
    const seen = [...controls].join(' and ')
    if (isLocked && seen !== 'cubic') throw new Error(`${name} should have run cubic, and ran ${seen || 'nothing'}`)
    console.log(`    ${name}: ${Math.max(0, ...counts)} connections under ${seen}`)
    return mbit
  }
}

/** iperf3 moves as many bytes as the fetch, and the fetch's time includes the command's start. */
export async function lossy(bench) {
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 200 }), network.addHost({ mbit: 200 })]
  bench.note('round trip', await delay(bench, network, to, from, 25, 0.1), 'ms')
  const { ticket, bytes } = await bench.share(bench.model(FETCH_BYTES), { host: from })
  const streams = await iperf3(bench, from, to, ['-P', STREAMS, '-n', FETCH_BYTES])
  const get = (out) => run(bench.peerCommand(['get', ticket, '-o', out], to))
  const round = ours(bench, [from, to], JOB)
  for (const [setting, isLocked] of Object.entries({ 'cubic locked': true, 'cubic by default': false })) {
    for (const host of [from, to]) host.useCubic(isLocked)
    const [line, fetched, reduced] = await bench.takeTurns(
      {
        [`${setting}, ${STREAMS} iperf3 streams`]: watched(
          'iperf3',
          from,
          true,
          async () => (8 * (await streams())) / 1e6,
        ),
        [`${setting}, tensorswap get`]: watched(
          'get',
          from,
          isLocked,
          async (out) => (8 * bytes) / (await seconds(() => get(out))) / 1e6,
        ),
        // Each of two workers sends half its input and half the result, so as many bytes as its input has.
        [`${setting}, all-reduce of 32 MiB`]: watched(
          'all-reduce',
          from,
          isLocked,
          async () => (8 * 4 * JOB.elements) / (await round()) / 1e3,
        ),
      },
      { unit: 'Mbit/s' },
    )
    const link = `200 Mbit/s, 50 ms, 0.1% loss, ${setting}`
    bench.target(`${link}, a fetch's share of ${STREAMS} streams' rate`, fetched / line, { atLeast: 0.9 })
    bench.target(`${link}, a round's share of ${STREAMS} streams' rate`, reduced / line, { atLeast: 0.9 })
  }
}
