import { mkdtempSync, realpathSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'

const made = []

/** An empty folder that is removed when the running test ends. */
export function scratch() {
  const dir = realpathSync(mkdtempSync(join(tmpdir(), 'tensorswap-test-')))
  made.push(dir)
  return dir
}

export function removeScratch() {
  for (const dir of made.splice(0)) rmSync(dir, { recursive: true, force: true, maxRetries: 3 })
}
