import { renameSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it, vi } from 'vitest'
import { digestsOf, flipByte, MIB } from '../support/folders.js'
import { openShared } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

/** Starts a save while the shared folder is away, as on a mount that has dropped, and resolves once that has shown. */
async function saveWhileAway() {
  const { source, sharer, model } = await openShared({ weights: seededBytes(2 * MIB, 1) })
  const [out, away] = [scratch(), join(scratch(), 'away')]
  renameSync(source, away)
  const saving = model.save(out)
  const paused = expect.stringMatching(/^weights cannot be read .*offered again/)
  await vi.waitFor(() => expect(sharer.warnings).toContainEqual(paused), { timeout: 20_000 })
  return { source, sharer, out, away, saving }
}

it('serves a file again that could not be read for a while, to the fetch that was waiting', async () => {
  const { source, sharer, out, away, saving } = await saveWhileAway()
  renameSync(away, source)
  await saving
  expect(digestsOf(out)).toEqual(digestsOf(source))
  expect(sharer.warnings.join()).not.toContain('no longer offered')
})

it('withdraws such a file if it comes back with other bytes', async () => {
  const { source, away, saving } = await saveWhileAway()
  for (const offset of [0, MIB]) flipByte(join(away, 'weights'), offset)
  renameSync(away, source)
  await expect(saving).rejects.toMatchObject({ code: 'SOURCE_CHANGED' })
})
