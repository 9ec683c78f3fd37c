import { afterEach, expect, it, vi } from 'vitest'
import { startHub, useHub } from '../origin/stand-in.js'
import { digestOf, startPuller } from '../origin/start-puller.js'
import { Samples } from './guard.js'
import { layoutOf, plant, treeOf } from './tree.js'

afterEach(() => vi.unstubAllEnvs())

it('serves the pulls that an earlier daemon has stored, and asks nobody', async () => {
  const hub = await startHub({ 'config.json': '{}', 'model.bin': 'x' }, undefined, { card: { library_name: 'peft' } })
  useHub(hub)
  const puller = await startPuller()
  await puller.get('config.json')
  await puller.settled()
  await puller.stop()
  const today = Object.fromEntries(
    Object.entries(treeOf(puller.folder)).filter(([path]) => /^(pulls|hub)\b/.test(path)),
  )
  const sample = new Samples('pulls').get('a pull', today)
  expect(layoutOf(today)).toEqual(layoutOf(sample))

  const earlier = await startPuller({ folder: plant(sample), policy: { hubPull: false } })
  expect(await earlier.lookUp()).toMatchObject({ card: { libraryName: 'peft' }, files: { length: 2 } })
  expect(await earlier.get('config.json')).toBe(digestOf('{}'))
})
