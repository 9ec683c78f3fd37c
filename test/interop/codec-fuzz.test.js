import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it } from 'vitest'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))

it('the decoders survive damaged input under AddressSanitizer and UBSan', async () => {
  const program = join(scratch(), 'fuzz')
  const sources = ['codec-fuzz.cc', ...['delta', 'float-codec', 'huffman'].map((name) => `../../native/${name}.cc`)]
  const flags = ['-std=c++17', '-O1', '-g', '-fsanitize=address,undefined', '-fno-sanitize-recover=all']
  await new Child(['g++', ...flags, ...sources.map(pathOf), '-o', program]).succeeded()
  const fuzz = new Child([program, process.env.FUZZ_ROUNDS ?? '20000'], { env: { ASAN_OPTIONS: 'detect_leaks=0' } })
  const [{ accepted, refused }] = (await fuzz.succeeded()).events
  expect([accepted > 10_000, refused > 10_000]).toEqual([true, true])
})
