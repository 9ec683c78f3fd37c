import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { startStandInS3 } from '../origin/s3-stand-in.js'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { cli, cliGet, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const LAYERS = Object.fromEntries([0, 1, 2, 3].map((layer) => [`layers.${layer}.w`, 2 * MIB]))
const FILES = { 'config.json': '{}', 'model.safetensors': tensorFile(LAYERS) }
const BYTES = 2 + FILES['model.safetensors'].length

const eventsOf = ({ events }, name) => events.filter(({ event }) => event === name)

it('counts a download once, with the origin as its source, and not again for the save', async () => {
  const hub = await startHub(FILES)
  const [out, env] = [scratch(), hubVariables(hub.url)]
  const child = cli(['get', NAME, '-o', out, '--json'], { env })
  hub.onChunk = async (_, { offset }) => {
    if (offset > 4 * MIB) await child.event('progress', ({ originBytes }) => originBytes > 0)
  }
  await child.succeeded()
  const progress = eventsOf(child, 'progress')
  const counts = progress.map(({ doneBytes }) => doneBytes)
  expect(counts).toEqual(counts.toSorted((a, b) => a - b))
  for (const event of progress) expect(event).toMatchObject({ totalBytes: BYTES, peerBytes: 0, sources: 1 })
  expect(counts.at(-1)).toBe(BYTES)
  const done = await child.event('done')
  expect(done).toMatchObject({ bytes: BYTES, wireBytes: 0, reusedBytes: 0, root: expect.any(String) })
  expect(done.originBytes / BYTES).toBeCloseTo(1, 1)
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
})

it('opens no port for a download that no peer can share in, unless it is to seed', async () => {
  const [hub, peer] = [await startHub({ a: '1' }), await startPeer()]
  const [env, taken] = [hubVariables(hub.url), ['--listen', peer.addrs[0].replace(/\/p2p\/.*/, '')]]
  expect((await cliGet(NAME, scratch(), taken, { env })).originBytes).toBe(1)
  const seeding = await cli(['get', NAME, '-o', scratch(), '--seed-for', '1s', '--json', ...taken], { env }).ended
  expect(seeding.events.at(-1).code).toBe('ADDRESS_UNAVAILABLE')
})

it('reads only the headers, or the picked layers, with --early, and prints no root', async () => {
  const hub = await startHub(FILES)
  const env = hubVariables(hub.url)
  const listed = await cli(['ls', NAME, '--tensors', '--early', '--json'], { env }).succeeded()
  expect(eventsOf(listed, 'model')).toEqual([{ event: 'model', bytes: BYTES, files: 2 }])
  expect(eventsOf(listed, 'tensor').map(({ name, cid }) => cid ?? name)).toEqual(Object.keys(LAYERS))
  expect(hub.counts.payloadBytes).toBeLessThan(MIB)

  const out = scratch()
  const done = await cliGet(NAME, out, ['--layers', '1', '--early'], { env })
  expect(done).not.toHaveProperty('root')
  expect(done.originBytes).toBeGreaterThan(MIB)
  expect(hub.counts.payloadBytes).toBeLessThan(3 * MIB)
  const peer = await startPeer()
  const [model, expected] = [await peer.open((await peer.share(folderOf(FILES))).ticket), scratch()]
  await model.save(expected, { layers: { first: 1, last: 1 } })
  expect(digestsOf(out)).toEqual(digestsOf(expected))
})

it.each([NAME, 's3://b/m'])('downloads only the pick of %s to list it, with the warnings of get', async (name) => {
  const hub = await startHub(FILES)
  await startStandInS3(Object.fromEntries(Object.entries(FILES).map(([path, bytes]) => [`m/${path}`, bytes])))
  const [env, globs] = [hubVariables(hub.url), ['--include', '*.json', '--include', '*.bin', '--json']]
  const listed = await cli(['ls', name, ...globs], { env }).succeeded()
  expect(eventsOf(listed, 'file').map(({ path }) => path)).toEqual(['config.json'])
  expect(new Set(eventsOf(listed, 'progress').map(({ totalBytes }) => totalBytes))).toEqual(new Set([2]))
  const got = await cli(['get', name, '-o', scratch(), ...globs], { env }).succeeded()
  expect([eventsOf(listed, 'warning').length, hub.counts.payloadBytes < MIB]).toEqual([1, true])
  expect(eventsOf(listed, 'warning')).toEqual(eventsOf(got, 'warning'))
  expect((await listed.event('model')).root).toBe((await got.event('done')).root)
})

it('takes the options for an origin with a ticket too, and says that they do nothing', async () => {
  const peer = await startPeer()
  const { ticket, root } = await peer.share(folderOf({ a: '1' }), { refresh: true })
  const done = await cliGet(ticket, join(scratch(), 'out'), ['--early', '--refresh'])
  expect(done).toMatchObject({ root, originBytes: 0 })
  expect(done.stderr.match(/--\w+ has no effect/g)).toEqual(['--early has no effect', '--refresh has no effect'])
  expect((await peer.open(ticket, { early: true, refresh: true })).root).toBe(root)
  for (const options of [{ early: 'yes' }, { refresh: 1 }, { onProgress: true }])
    await expect(peer.open(ticket, options)).rejects.toThrow(`${Object.keys(options)} must be`)
  await expect(peer.share(NAME, { refresh: 'no' })).rejects.toThrow('refresh must be true or false')
})

it('tells a peer that is down from one that lacks the model', async () => {
  const [hub, key] = [await startHub({ a: '1' }), join(scratch(), 'key')]
  await cli(['keygen', '-o', key]).succeeded()
  const flags = ['--secret-file', key, '--peer', '127.0.0.1:1']
  const { stderr } = await cliGet(NAME, scratch(), flags, { env: hubVariables(hub.url) })
  expect(stderr).toMatch(/--peer cannot be reached/)
})

it.each([
  ['all', ['ls'], 0],
  ['some', ['get', '-o', '<out>', '--layers', '0-2', '--early'], 3 * MIB],
])('does not read from S3 again when the home has %s of a model, and frees that by name', async (_, words, most) => {
  await startStandInS3(Object.fromEntries(Object.entries(FILES).map(([path, bytes]) => [`m/${path}`, bytes])))
  const [home, out] = [['--home', scratch()], scratch()]
  await cli([...words.map((word) => word.replace('<out>', scratch())), 's3://b/m', ...home]).succeeded()
  expect((await cliGet('s3://b/m', out, home)).originBytes).toBeLessThanOrEqual(most)
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
  await cli(['rm', 's3://b/m/', ...home]).succeeded()
  expect(readdirSync(join(home[1], 'origins'))).toEqual([])
})
