// Cross-compiles the addon, and runs the tests of its kernels and its lanes, in an arm64 Node under qemu.
import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it } from 'vitest'
import { Child } from '../support/child.js'
import { IS_LONG } from '../support/long.js'
import { scratch } from '../support/scratch.js'

const ROOT = fileURLToPath(new URL('../..', import.meta.url))
const SYSTEM = join(ROOT, '.tools/arm64')
const TESTS = ['test/codec', 'test/kernels', 'test/lane/tls.test.js']
const COPIED = ['binding.gyp', 'package.json', 'native', 'dist', 'test/support', ...TESTS]
const LIMIT_MS = 20 * 60_000

/** Every test of these suites must pass. A suite exists only if the addon has that kernel. */
const ARM_SUITES = ['sha2 x1', 'sha2 x2', 'sha2 x4', 'the Arm crc32', 'the Neon float kernels']

/** A copy of the project whose addon is for arm64, and whose `node` is a script that starts the emulator. */
async function buildForArm(dir) {
  for (const name of COPIED) cpSync(join(ROOT, name), join(dir, name), { recursive: true })
  symlinkSync(join(ROOT, 'node_modules'), join(dir, 'node_modules'))
  const prefix = dirname(dirname(process.execPath))
  const gyp = join(prefix, 'lib/node_modules/npm/node_modules/node-gyp/bin/node-gyp.js')
  const build = [process.execPath, gyp, 'rebuild', '--arch=arm64', '--jobs=2', `--nodedir=${prefix}`]
  await new Child(build, { cwd: dir, env: { CC: 'aarch64-linux-gnu-gcc', CXX: 'aarch64-linux-gnu-g++' } }).succeeded()
  // The oldest common core, so that an instruction that only later ones have is a failure.
  const emulator = `qemu-aarch64 -cpu cortex-a53 -L '${SYSTEM}'`
  const node = join(dir, 'node')
  writeFileSync(node, `#!/bin/sh\nexec ${emulator} '${SYSTEM}/usr/bin/node' "$@"\n`, { mode: 0o755 })
  return node
}

/** Vitest itself stays on this processor. It and the tests start their processes by `process.execPath`. */
async function runTestsIn(node, dir) {
  const test = {
    include: ['test/**/*.test.js'],
    setupFiles: ['use-emulator.js', 'test/support/setup.js'],
    pool: 'forks',
    maxWorkers: 2,
    testTimeout: LIMIT_MS,
  }
  writeFileSync(join(dir, 'use-emulator.js'), `process.execPath = ${JSON.stringify(node)}`)
  writeFileSync(join(dir, 'vitest.config.js'), `import './use-emulator.js'\nexport default ${JSON.stringify({ test })}`)
  const vitest = [process.execPath, 'node_modules/vitest/vitest.mjs', 'run', '--reporter=default', '--reporter=json']
  await new Child([...vitest, '--outputFile=report.json'], { cwd: dir }).succeeded()
  const { testResults } = JSON.parse(readFileSync(join(dir, 'report.json'), 'utf8'))
  return testResults.flatMap(({ assertionResults }) => assertionResults)
}

it.runIf(IS_LONG)('the arm64 kernels agree with their portable twins', { timeout: LIMIT_MS }, async () => {
  const dir = scratch()
  const node = await buildForArm(dir)

  const describeAddon = `const { instructionSets } = require('./build/Release/tensorswap.node')
    JSON.stringify({ arch: process.arch, instructionSets })`
  const { events } = await new Child([node, '-p', describeAddon], { cwd: dir }).succeeded()
  expect(events).toEqual([{ arch: 'arm64', instructionSets: ['sha2', 'crc32', 'neon'] }])

  const results = await runTestsIn(node, dir)
  expect(results.filter(({ status }) => status !== 'passed').map(({ fullName }) => fullName)).toEqual([])
  expect(results.map(({ ancestorTitles }) => ancestorTitles[0])).toEqual(expect.arrayContaining(ARM_SUITES))
})
