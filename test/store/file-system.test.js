import { statfs } from 'node:fs/promises'
import { expect, it, vi } from 'vitest'
import { freeSpace } from '../../dist/store/file-system.js'
import { scratch } from '../support/scratch.js'

vi.mock('node:fs/promises', async (original) => {
  const real = await original()
  return { ...real, statfs: vi.fn(real.statfs) }
})

const FUSE = 0x65735546

it('counts free space in fragments where the block size is 256 times theirs, as on virtiofs', async () => {
  const dir = scratch()
  const real = await statfs(dir)
  statfs.mockResolvedValueOnce({ ...real, type: FUSE, bsize: 256 * real.bsize, bavail: 3, bfree: 5 })
  expect(await freeSpace(dir)).toEqual({ availableBytes: 3 * real.bsize, freeBytes: 5 * real.bsize })
})

it('knows no free space where the file system reports no size', async () => {
  statfs.mockResolvedValueOnce({ type: FUSE, bsize: 512, blocks: 0, bavail: 0, bfree: 0 })
  expect(await freeSpace(scratch())).toBeUndefined()
})
