import {
  mkdirSync,
  readdirSync,
  renameSync,
  statSync,
  symlinkSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it, vi } from 'vitest'
import { LocalPeer } from '../../dist/peer/peer.js'
import { parseTicket } from '../../dist/session/ticket.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, tensorFile } from '../support/folders.js'
import { openShared, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { rawSafetensorsFile, safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

const failure = (code, message) => ({ code, message: expect.stringMatching(message) })
const index = (weightMap) => JSON.stringify({ weight_map: weightMap })

async function pathsShared(dir, options) {
  const peer = await startPeer()
  return [...(await peer.open((await peer.share(dir, options)).ticket)).files.keys()]
}

describe('sharing', () => {
  it('gives the same root for ever, and writes nothing into the folder', async () => {
    const dir = folderOf(awkwardModel())
    const before = readdirSync(dir, { recursive: true })
    expect((await (await startPeer()).share(dir)).root).toBe(
      'bafybeigymhlnsz4tprr26et466ijbcjjevloyke3lvgdv24c5nbt32mbpa',
    )
    expect(readdirSync(dir, { recursive: true })).toEqual(before)
  })

  it('leaves out .git, .cache, .env and .tensorswap at any depth', async () => {
    const dir = folderOf({
      a: '1',
      '.git/HEAD': '2',
      'sub/.cache/x': '3',
      'sub/.env': '4',
      '.tensorswap/y': '5',
      'sub/.envrc': '6',
    })
    expect(await pathsShared(dir)).toEqual(['a', 'sub/.envrc'])
  })

  it('takes a single file, under the name that it was given by', async () => {
    const dir = folderOf({ blob: tensorFile({ a: 10 }) })
    symlinkSync('blob', join(dir, 'model.safetensors'))
    expect(await pathsShared(join(dir, 'model.safetensors'))).toEqual(['model.safetensors'])
  })

  it('filters, and then does not miss a shard that was left out on purpose', async () => {
    const files = {
      'a.safetensors': tensorFile({ a: 1 }),
      'b.safetensors': 'broken',
      'm.safetensors.index.json': index({ a: 'a.safetensors', b: 'b.safetensors' }),
    }
    expect(await pathsShared(folderOf(files), { exclude: ['b.*'] })).toEqual([
      'a.safetensors',
      'm.safetensors.index.json',
    ])
  })

  it('warns of an unknown dtype, which travels all the same', async () => {
    const { sharer, model } = await openShared({
      'm.safetensors': safetensorsFile([{ name: 'w', dtype: 'F2_NEW', shape: [12], data: Buffer.from('abc') }]),
    })
    expect(sharer.warnings).toContainEqual(expect.stringMatching(/m.safetensors has the unknown dtype F2_NEW/))
    expect(Buffer.from((await model.tensor('w')).data).toString()).toBe('abc')
  })

  it.each([
    [
      'a shape that disagrees with its span',
      {
        'm.safetensors': rawSafetensorsFile(
          '{"w":{"dtype":"F32","shape":[1000,1000],"data_offsets":[0,4]}}',
          Buffer.alloc(4),
        ),
      },
      'BAD_SAFETENSORS',
      /\bw\b.*4,000,000/,
    ],
    [
      'a short shard',
      { 'm.safetensors': tensorFile({ w: 2 * MIB }).subarray(0, -MIB) },
      'BAD_SAFETENSORS',
      /m.safetensors is 1,048,576 bytes shorter/,
    ],
    [
      'missing shards',
      { 'm.safetensors.index.json': index({ a: 'one.safetensors', b: 'two.safetensors' }) },
      'BAD_INDEX',
      /one.safetensors.*two.safetensors/,
    ],
    [
      'a shard outside the folder',
      { 'm.safetensors.index.json': index({ a: '../x.safetensors' }) },
      'BAD_INDEX',
      /\.\.\/x/,
    ],
    [
      'a shard at an absolute path',
      { 'm.safetensors.index.json': index({ a: '/etc/x.safetensors' }) },
      'BAD_INDEX',
      /\/etc\/x/,
    ],
    ['a folder with no file', {}, 'NO_MATCH', /holds no file/],
  ])('refuses %s', async (_, files, code, message) => {
    await expect(pathsShared(folderOf(files))).rejects.toMatchObject(failure(code, message))
  })
})

describe('links', () => {
  function hubCache() {
    const cache = folderOf({
      'blobs/ab/shared': tensorFile({ w: 5000 }),
      'models--org--name/blobs/1234': '{}',
      token: 'private',
    })
    const snapshot = join(cache, 'models--org--name/snapshots/c0ffee')
    mkdirSync(join(snapshot, 'sub'), { recursive: true })
    symlinkSync('../../blobs/ab/shared', join(cache, 'models--org--name/blobs/5678'))
    symlinkSync('../../blobs/5678', join(snapshot, 'model.safetensors'))
    symlinkSync('../../../blobs/1234', join(snapshot, 'sub/config.json'))
    return { cache, snapshot }
  }

  it("of a Hub snapshot, chained ones too, arrive as real bytes under the snapshot's names", async () => {
    const { snapshot } = hubCache()
    const [sharer, peer, out] = [await startPeer(), await startPeer(), scratch()]
    await (await peer.open((await sharer.share(snapshot)).ticket)).save(out)
    expect(digestsOf(out)).toEqual(digestsOf(snapshot))
    expect(readdirSync(out, { withFileTypes: true }).filter((entry) => entry.isSymbolicLink())).toEqual([])
  })

  it('that dangle are an error, unless excluded', async () => {
    const { snapshot } = hubCache()
    symlinkSync('../../blobs/gone', join(snapshot, 'vocab.txt'))
    await expect(pathsShared(snapshot)).rejects.toMatchObject(
      failure('BAD_PATH', /vocab.txt is a link to .*gone, which does not exist/),
    )
    expect(await pathsShared(snapshot, { exclude: ['vocab.txt'] })).toHaveLength(2)
  })

  it('that lead elsewhere need followLinks', async () => {
    const { cache, snapshot } = hubCache()
    symlinkSync(join(cache, 'token'), join(snapshot, 'notes'))
    await expect(pathsShared(snapshot)).rejects.toMatchObject(
      failure('BAD_PATH', /notes is a link to .*token.*--follow-links/),
    )
    expect(await pathsShared(snapshot, { followLinks: true })).toContain('notes')
  })

  it('to folders are followed inside the source, but not out of it or round in a circle', async () => {
    const dir = folderOf({ 'v2/a': '1' })
    symlinkSync('v2', join(dir, 'latest'))
    expect(await pathsShared(dir)).toEqual(['latest/a', 'v2/a'])
    symlinkSync(folderOf({ b: '2' }), join(dir, 'away'))
    await expect(pathsShared(dir)).rejects.toMatchObject(failure('BAD_PATH', /away is a link/))
    symlinkSync('..', join(dir, 'v2/up'))
    await expect(pathsShared(dir, { exclude: ['away/'] })).rejects.toMatchObject(
      failure('BAD_PATH', /up is a link to a folder that holds it/),
    )
  })
})

describe('the home', () => {
  async function hashedFiles(dir, home) {
    const peer = new LocalPeer({ home })
    const spy = vi.spyOn(peer.pool, 'hashFile')
    const { manifest } = await peer.read(dir, {}).finally(() => peer.stop())
    return [manifest.root.toString(), spy.mock.calls.length]
  }

  it('spares hashing again, but not after an edit that puts the time back, nor if its cache is damaged', async () => {
    const [dir, home] = [folderOf({ big: seededBytes(2 * MIB, 1) }), scratch()]
    utimesSync(join(dir, 'big'), 1000, 1000)
    const [root] = await hashedFiles(dir, home)
    expect(await hashedFiles(dir, home)).toEqual([root, 0])
    const cache = join(home, 'hashes', readdirSync(join(home, 'hashes'))[0])
    const { ino, size } = statSync(cache)
    for (const damage of [() => flipByte(cache, -1), () => truncateSync(cache, size - 32)]) {
      damage()
      expect(await hashedFiles(dir, home)).toEqual([root, 1])
      // It is mended where it lies, so that a kill can leave no temporary file.
      expect(statSync(cache)).toMatchObject({ ino, size })
    }
    flipByte(join(dir, 'big'), 0)
    utimesSync(join(dir, 'big'), 1000, 1000)
    expect((await hashedFiles(dir, home))[0]).not.toBe(root)
  })

  it('gives a source the same secret, even to peers that start at once, until a new one is asked for', async () => {
    const [dir, home] = [folderOf({ a: '1', b: '2' }), scratch()]
    const secretOf = async (options) =>
      Buffer.from(parseTicket((await (await startPeer({ home })).share(dir, options)).ticket).secret).toString('hex')
    const [first, ...others] = await Promise.all([secretOf(), secretOf(), secretOf()])
    expect(others).toEqual([first, first])
    expect(await secretOf({ include: ['a'] })).not.toBe(first)
    const renewed = await secretOf({ newSecret: true })
    expect(renewed).not.toBe(first)
    expect(await secretOf()).toBe(renewed)
    expect(statSync(join(home, 'secrets', readdirSync(join(home, 'secrets'))[0])).mode & 0o077).toBe(0)
  })

  it('need not be writable', async () => {
    const peer = await startPeer({ home: join(folderOf({ file: '' }), 'file/home') })
    await peer.share(folderOf({ a: '1' }))
    expect(peer.warnings).toContainEqual(
      expect.stringMatching(/cannot write to the home.*good only until this share ends/),
    )
  })
})

describe('a shared file', () => {
  const FILES = { 'weights.bin': seededBytes(3 * MIB, 1), 'config.json': '{}' }
  const replace = (path) => {
    writeFileSync(`${path}.new`, seededBytes(3 * MIB, 2))
    renameSync(`${path}.new`, path)
  }

  it.each([
    ['edited in place', (path) => flipByte(path, 2 * MIB + 5)],
    ['cut short', (path) => truncateSync(path, MIB)],
    ['replaced', replace],
  ])('that is %s stops being offered, and both sides name it', async (_, change) => {
    const { source, sharer, model } = await openShared(FILES, { peer: { timeoutMs: 2000 } })
    change(join(source, 'weights.bin'))
    const out = scratch()
    await expect(model.save(out)).rejects.toMatchObject(failure('SOURCE_CHANGED', /weights.bin has changed/))
    expect(sharer.warnings).toContainEqual(expect.stringMatching(/^weights.bin has .* no longer offered/))
    expect(digestsOf(out)).toEqual({})
    expect(Buffer.from(await model.file('config.json')).toString()).toBe('{}')
  })

  it('that has changed fails its fetches without the timeout, later ones too, unless another peer is due', async () => {
    const patient = { timeoutMs: 3_600_000 }
    const { source, share, model } = await openShared(FILES, { peer: patient })
    flipByte(join(source, 'weights.bin'), 5)
    const changed = failure('SOURCE_CHANGED', /weights.bin has changed since it was shared/)
    await expect(model.save(scratch())).rejects.toMatchObject(changed)
    await model.close()
    const later = await (await startPeer(patient)).open(share.ticket)
    await expect(later.save(scratch())).rejects.toMatchObject(changed)
    await later.close()

    const gone = await startPeer()
    const [away] = gone.addrs
    await gone.stop()
    const hopeful = await (await startPeer({ timeoutMs: 2000, peers: [away] })).open(share.ticket)
    const startedAt = performance.now()
    await expect(hopeful.save(scratch())).rejects.toMatchObject(changed)
    expect(performance.now() - startedAt).toBeGreaterThan(1700)
  })

  it('that is only touched goes on being served', async () => {
    const { source, model } = await openShared(FILES)
    utimesSync(join(source, 'weights.bin'), 1, 1)
    expect(Buffer.from(await model.file('weights.bin')).equals(FILES['weights.bin'])).toBe(true)
  })

  it('that changed under the same stamp is caught by the receiver, and then named by the sharer', async () => {
    const [source, warnings] = [folderOf(FILES), []]
    const sharer = new LocalPeer({
      home: scratch(),
      listen: ['127.0.0.1:0'],
      lanePort: 0,
      onWarning: (text) => warnings.push(text),
    })
    await sharer.start()
    const read = await sharer.read(source, {})
    const path = join(source, 'weights.bin')
    flipByte(path, 7)
    const { size, mtimeNs, ctimeNs, ino } = statSync(path, { bigint: true })
    read.layouts[1].file.stamp = `${size}:${mtimeNs}:${ctimeNs}:${ino}`
    try {
      const model = await (await startPeer()).open((await sharer.offer(read, false)).ticket)
      await expect(model.file('weights.bin')).rejects.toMatchObject(
        failure('BAD_BLOCK', /weights.bin that failed its hash/),
      )
      await vi.waitFor(() => expect(warnings).toContainEqual(expect.stringMatching(/^weights.bin has changed/)), 20_000)
    } finally {
      await sharer.stop()
    }
  })
})
