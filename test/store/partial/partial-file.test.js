import { appendFileSync, readdirSync, truncateSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { afterAll, expect, it } from 'vitest'
import '../../../dist/promise-shim.js'
import { PartialFile } from '../../../dist/store/partial/partial-file.js'
import { WorkerPool } from '../../../dist/worker/pool.js'
import { flipByte, MIB, sha256 } from '../../support/folders.js'
import { seededBytes } from '../../support/random.js'
import { scratch } from '../../support/scratch.js'

const BYTES = seededBytes(10 * MIB, 'partial')
const LEAVES = [...Array(10).keys()]
const pool = new WorkerPool()
afterAll(() => pool.stop())

const digestsOf = (leaves) =>
  Buffer.from(leaves.map((leaf) => sha256(BYTES.subarray(leaf * MIB, (leaf + 1) * MIB))).join(''), 'hex')

async function open(path, version = 'one') {
  const offsets = Float64Array.from([...LEAVES, 10], (leaf) => leaf * MIB)
  const file = new PartialFile({ path, version, offsets, hash: { algorithm: 'sha256', value: sha256(BYTES) } }, pool)
  await file.make()
  return { file, ...(await file.resume(new AbortController().signal)) }
}

it('resumes only blocks that it noted, that are still right, and that are of the same version', async () => {
  const path = join(scratch(), 'part')
  const { file } = await open(path)
  writeFileSync(path, BYTES)
  file.add([9, 0, 1, 4, 5, 7], digestsOf([9, 0, 1, 4, 5, 7]))
  file.takeBack([5])
  await file.close()
  flipByte(path, MIB + 1)
  truncateSync(path, 9.5 * MIB)
  appendFileSync(`${path}.blocks`, 'torn')
  for (const _ of [1, 2]) expect(await open(path)).toMatchObject({ leaves: [0, 4, 7], digests: digestsOf([0, 4, 7]) })
  expect((await open(path, 'two')).leaves).toEqual([])
})

it('hashes again what is written again, after the pass has gone by it', async () => {
  const path = join(scratch(), 'part')
  const { file } = await open(path)
  writeFileSync(path, BYTES)
  flipByte(path, 5)
  file.add(LEAVES, digestsOf(LEAVES))
  expect([file.isFull, await file.check()]).toEqual([true, undefined])
  file.takeBack([0])
  flipByte(path, 5)
  expect(file.isFull).toBe(false)
  file.add([0], digestsOf([0]))
  expect(await file.check()).toMatch(/^10485760:/)
})

it('leaves nothing behind if nothing was written', async () => {
  const path = join(scratch(), 'part')
  await (await open(path)).file.close()
  expect(readdirSync(dirname(path))).toEqual([])
})
