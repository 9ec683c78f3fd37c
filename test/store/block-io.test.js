import { createHash } from 'node:crypto'
import { closeSync, openSync, readSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { BlockIo } from '../../src/store/block-io.js'
import { createHolding } from '../../src/store/holding.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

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
