import { execFileSync, spawnSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { closeSync, openSync, readSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it, onTestFinished, vi } from 'vitest'
import { addon } from '../../../dist/kernels/addon.js'
import { BlockIo } from '../../../dist/store/blocks/block-io.js'
import { createHolding } from '../../../dist/store/blocks/holding.js'
import { seededBytes } from '../../support/random.js'
import { scratch } from '../../support/scratch.js'

it('writes, reads and hashes across the offsets 2^31 and 2^32', () => {
  const path = join(scratch(), 'sparse')
  writeFileSync(path, '')
  const length = 300_000
  const blocks = [seededBytes(length, 0), seededBytes(length, 1), seededBytes(length, 2)]
  const offsets = [2 ** 31 - 5, 2 ** 32 - 5, 2 ** 32 + 2 ** 31]
  const digests = Buffer.concat(blocks.map((block) => createHash('sha256').update(block).digest()))
  const model = { id: 1, digests, lengths: new Uint32Array(3).fill(length) }
  const holding = createHolding(model, 'unfinished', [{ file: { name: 'sparse', path }, blocks: [0, 1, 2], offsets }])
  holding.has.fill(0)
  const io = new BlockIo()
  io.holdings.set(holding.id, holding)

  expect(io.write(model, [0, 1, 2], Buffer.concat(blocks))).toEqual([])
  const fd = openSync(path, 'r')
  for (const [index, offset] of offsets.entries()) {
    const found = Buffer.alloc(length)
    readSync(fd, found, 0, length, offset)
    expect(found.equals(blocks[index])).toBe(true)
    expect(Buffer.from(io.hashFile(path, offset, Uint32Array.of(length)))).toEqual(
      digests.subarray(32 * index, 32 * index + 32),
    )
  }
  closeSync(fd)
  const sent = Buffer.alloc(2 * length)
  expect(io.readToSend(model, holding, [2, 1], sent)).toBeUndefined()
  expect(sent.equals(Buffer.concat([blocks[2], blocks[1]]))).toBe(true)
  io.release(holding.id)
})

describe('a check that spares the page cache', () => {
  const length = 2 ** 20 - 3
  const blocks = Array.from({ length: 8 }, (_, seed) => seededBytes(length, seed))
  const checks = {
    digests: Buffer.concat(blocks.map((block) => createHash('sha256').update(block).digest())),
    lengths: new Uint32Array(8).fill(length),
  }
  const fileOf = (bytes) => {
    const path = join(scratch(), 'blocks')
    writeFileSync(path, Buffer.concat([Buffer.from('lead'), bytes]), { flush: true })
    return path
  }
  const check = (path) => [...new BlockIo().checkFile(path, 4, checks, true)]
  const evict = (path) => execFileSync('dd', [`if=${path}`, 'iflag=nocache', 'count=0', 'status=none'])
  const cachedBytes = (path) => Number(execFileSync('fincore', ['-bno', 'RES', path]))

  it('finds a wrong block and a short end', () => {
    const bytes = Buffer.concat(blocks).subarray(0, -1)
    bytes[2 * length] ^= 1
    expect(check(fileOf(bytes))).toEqual([1, 1, 0, 1, 1, 1, 1, 0])
  })

  it.skipIf(addon?.readUncached === undefined)('reads as usual what the system will not read so', () => {
    const refusing = vi.spyOn(addon, 'readUncached').mockReturnValue(0)
    onTestFinished(() => refusing.mockRestore())
    expect(check(fileOf(Buffer.concat(blocks)))).toEqual(Array(8).fill(1))
    expect(refusing).toHaveBeenCalled()
  })

  it('does not bring the file into the cache', ({ skip }) => {
    skip(spawnSync('fincore', ['--version']).status !== 0, 'it needs fincore')
    const path = fileOf(Buffer.concat(blocks))
    const fd = openSync(path, 'r')
    const isSupported = addon?.readUncached?.(fd, new Uint8Array(1), 0) === 1
    closeSync(fd)
    evict(path)
    skip(!isSupported || cachedBytes(path) > 0, 'this kernel or file system has no uncached reads')
    expect(check(path)).toEqual(Array(8).fill(1))
    expect(cachedBytes(path)).toBeLessThan(4 * length)
  })
})
