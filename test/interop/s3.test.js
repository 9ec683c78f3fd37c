// S3 as an origin, against SeaweedFS.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, beforeAll, expect, it } from 'vitest'
import { list, open, readAll, setEnv } from '../origin/s3-stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cli, cliGet, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { startS3 } from '../support/s3.js'
import { scratch } from '../support/scratch.js'

const FILES = {
  "a b/+%20@é日本 (1)!'&=?#.txt": Buffer.from('odd'),
  empty: Buffer.alloc(0),
  'weights.bin': seededBytes(11 * MIB + 1, 1),
}
const failure = (code, text) => ({ code, message: expect.stringContaining(text) })
let s3

beforeAll(async () => {
  s3 = await startS3()
})
afterAll(() => s3?.stop())

async function upload(files, name) {
  await s3.s5cmd('cp', '--part-size', '5', `${folderOf(files)}/`, `${name}/`)
  setEnv(s3.env)
}

it('lists a prefix, and reads its files in many ranges at once', async () => {
  await upload(FILES, 's3://models/my model+1')
  await upload({ other: 'x' }, 's3://models/my model+12')
  const { files } = await list('s3://models/my model+1')
  expect(files.map(({ path, size }) => [path, size])).toEqual(
    Object.entries(FILES).map(([path, { length }]) => [path, length]),
  )
  // A member that has the listing from its team reads without having listed.
  const origin = await open('s3://models/my model+1')
  for (const file of files) {
    const cut = (index) => Math.floor((file.size * index) / 16)
    const pieces = await Promise.all(Array.from({ length: 16 }, (_, at) => readAll(origin, file, cut(at), cut(at + 1))))
    expect(Buffer.concat(pieces).equals(FILES[file.path])).toBe(true)
  }
  expect(origin.ignoresRanges).toBe(false)
})

it('takes one object, also from a user who may not list', async () => {
  await upload({ 'w.bin': 'one' }, 's3://models/single')
  for (const env of [s3.env, s3.readerEnv]) {
    setEnv(env)
    const origin = await open('s3://models/single/w.bin')
    const { files } = await origin.list(() => true)
    expect(files).toMatchObject([{ path: 'w.bin', size: 3, isWholeKey: true }])
    expect(String(await readAll(origin, files[0]))).toBe('one')
  }
  await expect(list('s3://models/single')).rejects.toMatchObject(failure('REFUSED', 's3:ListBucket'))
})

it('reads no other version than the listed one', async () => {
  await upload({ a: 'old', b: 'old' }, 's3://models/moving')
  const origin = await open('s3://models/moving')
  const { files } = await origin.list(() => true)
  await upload({ a: 'new' }, 's3://models/moving')
  await s3.s5cmd('rm', 's3://models/moving/b')
  await expect(readAll(origin, files[0])).rejects.toMatchObject(failure('SOURCE_CHANGED', 'moving/a has changed'))
  await expect(readAll(origin, files[1])).rejects.toMatchObject(failure('SOURCE_CHANGED', 'moving/b has'))
})

it('reads a public bucket with no credentials', async () => {
  await s3.s5cmd('mb', 's3://public')
  await upload({ a: 'free' }, 's3://public')
  setEnv({ AWS_ACCESS_KEY_ID: undefined, AWS_SECRET_ACCESS_KEY: undefined, AWS_REGION: undefined })
  const origin = await open('s3://public')
  const { files } = await origin.list(() => true)
  expect(String(await readAll(origin, files[0]))).toBe('free')
  await expect(list('s3://models')).rejects.toMatchObject(failure('REFUSED', 'no AWS credentials were found'))
})

it.each([
  ['s3://models/m', { AWS_SECRET_ACCESS_KEY: 'wrong' }, 'REFUSED', 'check the secret key'],
  ['s3://models/m', { AWS_ACCESS_KEY_ID: 'wrong' }, 'REFUSED', 'the access key is not known'],
  ['s3://models/missing', {}, 'NOT_FOUND', 'there is nothing at s3://models/missing'],
  ['s3://missing/m', {}, 'NOT_FOUND', 'has no bucket missing'],
])('explains %s with %j', async (name, env, code, text) => {
  setEnv({ ...s3.env, ...env })
  await expect(list(name)).rejects.toMatchObject(failure(code, text))
})

it.runIf(IS_LONG)('lists more keys than one page holds', async () => {
  const names = Array.from({ length: 1003 }, (_, index) => `${index % 7}/${index}`)
  await upload(Object.fromEntries(names.map((name) => [name, name])), 's3://models/many')
  expect((await list('s3://models/many')).files.map(({ path }) => path)).toEqual(names.sort())
})

const MODEL = {
  'config.json': '{}',
  'sub dir/é+.txt': 'text',
  'model.safetensors': tensorFile({ 'model.layers.0.weight': 3 * MIB, 'model.layers.1.weight': 4 * MIB }),
}

it('gets the files that s5cmd gets, with the root of a share, and then only what has changed', async () => {
  await upload(MODEL, 's3://models/whole')
  const [ours, theirs] = [scratch(), scratch()]
  await s3.s5cmd('cp', 's3://models/whole/*', `${theirs}/`)
  const { root } = await (await startPeer()).share(theirs)
  expect(await cliGet('s3://models/whole/', ours)).toMatchObject({ root })
  expect(digestsOf(ours)).toEqual(digestsOf(theirs))
  await upload({ 'config.json': '[]' }, 's3://models/whole')
  const again = await cliGet('s3://models/whole', ours)
  expect(again.originBytes).toBeLessThan(MIB)
  expect(readFileSync(join(ours, 'config.json'), 'utf8')).toBe('[]')
})

it('opens a prefix, and one object', async () => {
  await upload(MODEL, 's3://models/opened')
  const peer = await startPeer()
  const expected = MODEL['model.safetensors'].subarray(-4 * MIB)
  for (const [name, early] of [
    ['s3://models/opened', true],
    ['s3://models/opened/model.safetensors', false],
  ]) {
    const model = await peer.open(name, { early })
    const { data } = await model.tensor('model.layers.1.weight')
    expect(Buffer.compare(data, expected)).toBe(0)
    await model.close()
  }
})

it.runIf(IS_LONG)('gives a member that S3 refuses the model from its team', async () => {
  await upload(MODEL, 's3://models/team')
  const secret = ['--secret-file', teamKey()]
  const { addrs } = await cli(['share', 's3://models/team', '--json', ...secret]).event('sharing')
  const [out, env] = [scratch(), { AWS_SECRET_ACCESS_KEY: 'wrong' }]
  const done = await cliGet('s3://models/team', out, [...secret, '--peer', addrs[0]], { env })
  expect(done.originBytes).toBe(0)
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(MODEL)))
})
