import { GradientStreamSession } from '../dist/gradient/index.js'
import { seededBytes } from '../test/support/random.js'
import { MIB, median, seconds } from './support/bench.js'

const GRADIENT_BYTES = 32 * MIB
const REPEATS = 15

/** Encoding plus decoding on one thread, with checksums, into fresh memory. */
export async function chunks(bench) {
  const bytes = seededBytes(GRADIENT_BYTES, 'gradient')
  const values = new Float32Array(Uint8Array.from(bytes).buffer)
  const session = new GradientStreamSession('bench')
  const times = []
  for (let repeat = 0; repeat < REPEATS; repeat++) {
    let decoded
    times.push(
      await seconds(() => {
        decoded = session.decode(session.encode(values))
      }),
    )
    if (!bytes.equals(new Uint8Array(decoded.buffer))) throw new Error('the decoded gradient differs')
  }
  bench.note('encode and decode 32 MiB of f32', 1000 * median(times), 'ms')
  bench.target('encoding plus decoding, in GB/s', GRADIENT_BYTES / median(times) / 1e9, { atLeast: 2 })
}
