import { readFileSync, writeFileSync } from 'node:fs'
import { expect, it } from 'vitest'
import { readState, statePath } from '../../../dist/store/fetched/folder-state.js'
import { openShared } from '../../support/peers.js'
import { scratch } from '../../support/scratch.js'

it('calls a state damaged in which an object with a length stands for base64', async () => {
  const [{ model }, out] = [await openShared({ a: '1' }), scratch()]
  await model.save(out)
  const state = JSON.parse(readFileSync(statePath(out), 'utf8'))
  writeFileSync(statePath(out), JSON.stringify({ ...state, baseKey: { length: 1000 } }))
  await expect(readState(out)).rejects.toMatchObject({ code: 'DAMAGED', message: expect.stringMatching(/base64/) })
})
