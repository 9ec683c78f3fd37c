import { simulate } from '../test/support/swarm-simulator.js'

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
}
