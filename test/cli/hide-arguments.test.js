import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { expect, it } from 'vitest'
import { folderOf } from '../support/folders.js'
import { cli, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

/** `node`, or from Node 24 on `MainThread`. */
const nodesOwnName = () =>
  String(execFileSync(process.execPath, ['-p', "fs.readFileSync('/proc/self/comm', 'utf8')"])).trim()

it.runIf(process.platform === 'linux')("other users cannot read a running command's ticket", async () => {
  const { ticket } = await (await startPeer()).share(folderOf({ weights: 'weights' }))
  const child = cli(['get', ticket, '-o', scratch(), '--json', '--seed-for', '1h'])
  await child.event('done')
  const shown = (file) => readFileSync(`/proc/${child.process.pid}/${file}`, 'utf8')
  expect(shown('cmdline').replaceAll('\0', ' ')).toMatch(/tensorswap\.js get <secret> -o \S+ --json --seed-for 1h\s*$/)
  expect(shown('comm').trim()).toBe(nodesOwnName())
})
