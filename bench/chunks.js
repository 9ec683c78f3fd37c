import { GradientStreamSession } from '../dist/gradient/index.js'
import { seededBytes } from '../test/support/random.js'
import { MIB, median } from './support/bench.js'

const REPEATS = 31

function gigabytesPerSecond(length) {
  const bytes = seededBytes(length, 'gradient')
  const values = new Float32Array(Uint8Array.from(bytes).buffer)
  const session = new GradientStreamSession('bench')
  const timesMs = Array.from({ length: REPEATS }, () => {
    const startedAt = performance.now()
    const decoded = session.decode(session.encode(values))
    const timeMs = performance.now() - startedAt
    if (!bytes.equals(new Uint8Array(decoded.buffer))) throw new Error('the decoded gradient differs')
    return timeMs
  })
  return length / median(timesMs) / 1e6
}

/** Encoding plus decoding on one thread, with checksums. Allocating and collecting the arrays is part of the time. */
export async function chunks(bench) {
  bench.target('encode plus decode 32 MiB of f32, in GB/s', gigabytesPerSecond(32 * MIB), { atLeast: 2 })
  bench.target('encode plus decode 1,000,000 f32, in GB/s', gigabytesPerSecond(4_000_000), { atLeast: 2 })
}
