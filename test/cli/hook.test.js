import { chmodSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it, onTestFinished, vi } from 'vitest'
import { Hook } from '../../dist/cli/hook.js'
import { folderOf } from '../support/folders.js'

it.each([
  ['reload', /reload is not executable \(a script needs chmod \+x\)$/],
  ['absent', /absent was not found/],
])('says why the program %s did not start', async (name, reason) => {
  const dir = folderOf({ reload: '#!/bin/sh\n', '.tensorswap/channel.json': '{}' })
  const warnings = []
  const output = { warn: (text) => warnings.push(text), result: () => {} }
  const hook = new Hook(dir, { output, signal: new AbortController().signal })
  expect(await hook.run(join(dir, name), { path: dir, version: 1 })).toBe(false)
  expect(warnings).toEqual([expect.stringMatching(reason)])
})

it('gives the program the NODE_OPTIONS that the launcher of a wheel kept from the command', async () => {
  const reload = '#!/bin/sh\necho "$NODE_OPTIONS,$WITHHELD_NODE_OPTIONS" >"$1/seen"\n'
  const dir = folderOf({ reload, '.tensorswap/channel.json': '{}' })
  chmodSync(join(dir, 'reload'), 0o755)
  vi.stubEnv('WITHHELD_NODE_OPTIONS', '--max-old-space-size=99')
  onTestFinished(() => vi.unstubAllEnvs())
  const hook = new Hook(dir, { output: { result: () => {} }, signal: new AbortController().signal })
  expect(await hook.run(join(dir, 'reload'), { path: dir, version: 1 })).toBe(true)
  expect(readFileSync(join(dir, 'seen'), 'utf8')).toBe('--max-old-space-size=99,\n')
})
