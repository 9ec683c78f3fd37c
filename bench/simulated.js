import { simulate } from '../test/support/swarm-simulator.js'
import { simulateCold } from '../test/support/swarm-simulator-cold.js'

/** The clock is virtual, so these figures are the same on every machine. */
export function simulated(bench) {
  const eight = simulate({ receivers: 8 })
  bench.note('8 receivers, time over one copy', eight.lastMs / eight.oneCopyMs, 'times')
  bench.note('8 receivers, sent by the origin', eight.originCopies, 'copies')
  const from = (...seedMbits) => simulate({ receivers: 1, blocks: 256, mbit: 10_000, seedMbits }).lastMs
  const four = from(100, 100, 100, 100)
  bench.note('four sources, rate over one', from(100) / four, 'times')
  bench.note('with a slow fifth, time over without', from(100, 100, 100, 100, 10) / four, 'times')

  const large = simulate({ receivers: 1000, blocks: 512, leaving: 50, vanishing: 50 })
  bench.note('1,000 peers, median time over one copy', large.medianMs / large.oneCopyMs, 'times')
  bench.note('1,000 peers, sent by the origin', large.originCopies, 'copies')
  bench.note('1,000 peers, sent twice or cut short', 100 * large.wastedShare, '%')
  bench.target('1,000 peers, 10% leaving: those that stay and fail', large.failed, { atMost: 0 })
  bench.target('time of the last over one copy', large.lastMs / large.oneCopyMs, { atMost: 2 })
  bench.target('control traffic, % of payload', 100 * large.controlShare, { atMost: 1 })
  cold(bench)
}

/** Members that start with nothing, and share the reading of an origin. */
function cold(bench) {
  const six = simulateCold({ members: 6, originMbit: 200 })
  bench.target('6 cold members, sent by the origin in copies', six.originCopies, { atMost: 1.1 })
  bench.target('6 cold members, time over one download', six.lastMs / six.oneCopyMs, { atMost: 1.35 })
  const four = simulateCold({ members: 4, memberMbit: 50 })
  bench.target('4 cold members at 50 Mbit/s each, time over one download', four.lastMs / four.oneCopyMs, {
    atMost: 0.4,
  })

  const limits = { 'one uplink': { originMbit: 200 }, '50 Mbit/s each': { memberMbit: 50 } }
  for (const [name, limit] of Object.entries(limits)) {
    const crowd = simulateCold({ members: 500, mbit: 200, startWithinMs: 1000, ...limit })
    bench.note(`500 cold members, ${name}: time over one download`, crowd.lastMs / crowd.oneCopyMs, 'times')
    bench.target(`500 cold members, ${name}: those that fail`, crowd.failed, { atMost: 0 })
    bench.target(`500 cold members, ${name}: sent by the origin in copies`, crowd.originCopies, { atMost: 1.2 })
  }
}
