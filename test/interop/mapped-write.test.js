import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, onTestFinished, test } from 'vitest'
import { folderOf, MIB } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { PYTHON } from '../support/tools.js'

test.each([tmpdir(), '/dev/shm'])('a share in %s has what was last written through a mapping', async (parent) => {
  const dir = folderOf({ w: Buffer.alloc(2 * MIB) }, mkdtempSync(join(parent, 'tensorswap-test-')))
  const script = fileURLToPath(new URL('./mapped-writer.py', import.meta.url))
  const writer = spawn(PYTHON, [script, join(dir, 'w')], { stdio: ['pipe', 'pipe', 'inherit'] })
  onTestFinished(() => {
    writer.kill()
    rmSync(dir, { recursive: true })
  })
  const peer = await startPeer()
  for (const byte of [1, 2, 3]) {
    writer.stdin.write(`${byte}\n`)
    await once(writer.stdout, 'data')
    const expected = await peer.share(folderOf({ w: Buffer.alloc(2 * MIB, byte) }))
    expect((await peer.share(dir)).root).toBe(expected.root)
  }
})
