import { join } from 'node:path'
import { expect, it } from 'vitest'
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
