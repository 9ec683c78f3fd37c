import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { EarlySync } from '../../../dist/store/blocks/early-sync.js'
import { scratch } from '../../support/scratch.js'

const GIB = 2 ** 30
/** It can be opened, and refuses a sync. */
const UNSYNCABLE = '/dev/null'

it('leaves a small file to the final sync', async () => {
  const sync = new EarlySync()
  sync.wrote(UNSYNCABLE, 1 << 20)
  await expect(sync.finish()).resolves.toBeUndefined()
})

it('syncs sooner when little is left to come', async () => {
  const [far, near] = [new EarlySync(), new EarlySync()]
  far.wrote(UNSYNCABLE, GIB / 32, GIB)
  near.wrote(UNSYNCABLE, GIB / 32, GIB / 32)
  await expect(near.finish()).rejects.toMatchObject({ code: 'EINVAL' })
  await expect(far.finish()).resolves.toBeUndefined()
})

it('reports a failed sync at the end, even after one that worked', async () => {
  const [sync, path] = [new EarlySync(), join(scratch(), 'part')]
  writeFileSync(path, 'bytes')
  sync.wrote(UNSYNCABLE, GIB)
  await expect(sync.finish()).rejects.toMatchObject({ code: 'EINVAL' })
  sync.wrote(path, GIB)
  await expect(sync.finish()).rejects.toMatchObject({ code: 'EINVAL' })
})
