import { execFile } from 'node:child_process'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'
import { expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { scratch } from '../support/scratch.js'

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))
const run = promisify(execFile)

const UNITS = ['job-queue', 'cpu', 'crc32', 'floats', 'floats-avx2', 'floats-avx512', 'floats-neon']
const FLAGS = ['-std=c++17', '-O1', '-g1', '-ffp-contract=off', '-fsanitize=thread', '-pthread']

it.skipIf(!addon?.startJobQueue)(
  'rounds finish, are cancelled and are stopped with no race for ThreadSanitizer',
  async () => {
    const program = join(scratch(), 'job-queue')
    const sources = [pathOf('../fuzz/native/job-queue.cc'), ...UNITS.map((name) => pathOf(`../../native/${name}.cc`))]
    await run('g++', [...FLAGS, ...sources, '-o', program])
    // A report makes it exit with an error.
    const { stdout } = await run(program, ['1', '150', '250'], { env: { TSAN_OPTIONS: 'halt_on_error=1' } })
    expect(JSON.parse(stdout)).toEqual({ tried: 150, accepted: 50 })
  },
)
