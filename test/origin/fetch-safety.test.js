// What a fetch from an origin does when other programs, other fetches or wrong bytes get in its way.
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, expect, it, vi } from 'vitest'
import { journalPath, partPath, partsFolder, statePath } from '../../dist/store/fetched/folder-state.js'
import { digestsOf, flipByte, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { cli, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { startStandInS3 } from './s3-stand-in.js'
import { hubVariables, NAME, startHub, useHub } from './stand-in.js'

const WEIGHTS = tensorFile({ a: MIB, b: MIB + 1 })
const FILES = { 'a.safetensors': WEIGHTS, 'late.txt': 'late' }
const S3_NAME = 's3://b/m'
const WAIT = { timeout: 30_000, interval: 100 }

const startS3 = (files) => startStandInS3(Object.fromEntries(Object.entries(files).map(([k, v]) => [`m/${k}`, v])))
const isReadOf = (path, { key, method }) => key === `m/${path}` && method === 'GET'

afterEach(() => vi.unstubAllEnvs())

/** Each starts an origin that holds late.txt back until `allowed` resolves, and gives a name and its variables. */
const ORIGINS = {
  async 'the Hub'(allowed) {
    const hub = await startHub(FILES, undefined, {
      onChunk: (_, { path }) => (path === 'late.txt' ? allowed : undefined),
    })
    return [NAME, hubVariables(hub.url)]
  },
  async S3(allowed) {
    const s3 = await startS3(FILES)
    s3.intercept = (request, response) => {
      const end = response.end.bind(response)
      if (isReadOf('late.txt', request)) response.end = (bytes) => allowed.then(() => end(bytes))
    }
    return [S3_NAME, s3.env]
  },
}

it.each(Object.keys(ORIGINS))('gives no name to a part from %s that another program has changed', async (origin) => {
  const [out, allowed] = [scratch(), Promise.withResolvers()]
  const [name, env] = await ORIGINS[origin](allowed.promise)
  const child = cli(['get', name, '-o', out], { env })
  const part = partPath(out, 'a.safetensors')
  await vi.waitFor(() => expect(sha256(readFileSync(part))).toBe(sha256(WEIGHTS)), WAIT)
  flipByte(part, MIB)
  allowed.resolve()
  // It may mend the part or fail, and then the next run must mend it.
  await child.succeeded().catch(() => {
    expect(digestsOf(out)).toEqual({})
    return cli(['get', name, '-o', out], { env }).succeeded()
  })
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
})

it('finishes a switch that was cut short before it writes to the parts', async () => {
  const [hub, out] = [await startHub(FILES), scratch()]
  useHub(hub)
  await (await (await startPeer()).open(NAME)).save(out)
  const state = JSON.parse(readFileSync(statePath(out)))
  mkdirSync(partsFolder(out))
  renameSync(join(out, 'a.safetensors'), partPath(out, 'a.safetensors'))
  rmSync(statePath(out))
  writeFileSync(journalPath(out), `${JSON.stringify({ format: 1, remove: [], rename: ['a.safetensors'], state })}\n`)

  const commit = hub.addCommit({ 'a.safetensors': tensorFile({ c: MIB, d: MIB + 1 }) })
  const stalled = Promise.withResolvers()
  hub.onChunk = (_, { offset }) =>
    offset > 2 * MIB - 2 ** 16 ? (stalled.resolve() ?? new Promise(() => {})) : undefined
  const child = cli(['get', `${NAME}@${commit}`, '-o', out], { env: hubVariables(hub.url) })
  await stalled.promise
  child.kill()
  expect(readdirSync(join(out, '.tensorswap'))).not.toContain('journal.json')
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
})

it('takes over a folder from a fetch that gives up before its first byte', async () => {
  const [s3, peer] = [await startS3({ 'a.bin': WEIGHTS }), await startPeer()]
  const [asked, first] = [Promise.withResolvers(), new AbortController()]
  s3.intercept = (request) => isReadOf('a.bin', request) && !first.signal.aborted && (asked.resolve() ?? true)
  const givenUp = expect(peer.share(S3_NAME, { signal: first.signal })).rejects.toMatchObject({ code: 'ABORTED' })
  await asked.promise
  const second = peer.share(S3_NAME)
  await vi.waitFor(() => expect(peer.warnings.join()).toContain('waiting for'), WAIT)
  first.abort()
  await givenUp
  expect((await second).root).toBe((await peer.share(folderOf({ 'a.bin': WEIGHTS }))).root)
})

it('checks a file of which only the tensors were read early', async () => {
  const onChunk = (bytes, { offset }) => (offset > MIB ? Buffer.alloc(bytes.length) : bytes)
  useHub(await startHub(FILES, undefined, { onChunk }))
  const model = await (await startPeer()).open(NAME, { early: true })
  const load = async () => {
    for (const name of model.tensors.keys()) await model.tensor(name)
    await model.close()
  }
  await expect(load()).rejects.toMatchObject({ code: 'BAD_CHECKSUM' })
})

it('gives one root to an early model, its save and two shares at once, and leaves no partial file', async () => {
  const files = { ...FILES, 'twin/a.safetensors': WEIGHTS, empty: '' }
  const [cache, out] = [useHub(await startHub(files)), scratch()]
  const peer = await startPeer({ secretFile: teamKey() })
  const model = await peer.open(NAME, { early: true })
  await model.tensor('a')
  const [share] = await Promise.all([peer.share(NAME), peer.share(NAME, { include: ['*.txt'] }), model.save(out)])
  expect([model.root, share.root]).toEqual(Array(2).fill((await peer.share(folderOf(files))).root))
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(files)))
  expect(readdirSync(join(cache, 'blobs'))).toHaveLength(3)
})
