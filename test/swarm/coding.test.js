import { cpSync, rmSync, truncateSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it } from 'vitest'
import { isTooBusyToCode } from '../../dist/swarm/coding.js'
import { normalFloats, nudged } from '../support/floats.js'
import { digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { cliGet, cliShare, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

const tensorOf = (name, dtype, count) => ({ name, dtype, shape: [count], data: normalFloats(dtype, count, name) })
const OLD = [tensorOf('a', 'BF16', 1.5 * MIB + 3), tensorOf('b', 'BF16', MIB), tensorOf('c', 'BF16', 7)]
const NEW = OLD.map((tensor) => ({ ...tensor, data: nudged(tensor.data, 2, 0.01, tensor.name) }))
const modelOf = (tensors, metadata) => folderOf({ 'model.safetensors': safetensorsFile(tensors, metadata) })

async function saveWith(peer, ticket, dir, options) {
  const { wireBytes, bytes } = await (await peer.open(ticket)).save(dir, options)
  return { share: wireBytes / bytes, digests: digestsOf(dir) }
}

describe('float coding', () => {
  it.each([
    ['on at the sharer', { compress: 'on' }, {}, true],
    ['on at the fetcher, over the stream', {}, { compress: 'on', lanes: false }, true],
    ['auto under an upload limit', { maxUploadBytesPerSecond: 8 * MIB }, {}, true],
    ['auto on loopback', {}, {}, false],
    ['off at one end', { compress: 'on' }, { compress: 'off' }, false],
  ])('with %s', async (_, sharing, fetching, isCoded) => {
    const [sharer, peer, source] = [await startPeer(sharing), await startPeer(fetching), modelOf(OLD)]
    const { share, digests } = await saveWith(peer, (await sharer.share(source)).ticket, scratch())
    expect([share < 0.95, share > 0.6, digests]).toEqual([isCoded, true, digestsOf(source)])
    expect(sharer.stats().bytes.sent).toBe(peer.stats().bytes.received)
  })

  it.each([
    [200, true, false],
    [2000, true, true],
    [2000, false, false],
  ])('at %i Mbit/s with busy workers %s gives way: %s', (mbit, isBusy, givesWay) => {
    for (const direction of ['sent', 'lane', 'stream']) {
      const peer = { pool: { isBusy }, bytes: { sent: 0, received: { lane: 0, stream: 0 } } }
      expect(isTooBusyToCode(peer, 0)).toBe(false)
      const counts = direction === 'sent' ? peer.bytes : peer.bytes.received
      counts[direction] += mbit * 125_000
      expect(isTooBusyToCode(peer, 1000)).toBe(givesWay)
    }
  })

  it('keeps blocks to pass on while a swarm is fetching, and no longer', async () => {
    const source = modelOf(OLD)
    const peers = await Promise.all([1, 8, 8, 8].map((rate) => startPeer({ maxUploadBytesPerSecond: rate * MIB })))
    const { ticket } = await peers[0].share(source)
    const saving = Promise.all(peers.slice(1).map((peer) => saveWith(peer, ticket, scratch())))
    const isKeeping = (peer) => peer.stats().memory.usedBytes === 24 * MIB
    await expect.poll(() => peers.every(isKeeping), { timeout: 20_000 }).toBe(true)
    for (const { digests } of await saving) expect(digests).toEqual(digestsOf(source))
    await expect.poll(() => peers.some(isKeeping), { timeout: 20_000 }).toBe(false)
    expect(peers.flatMap(({ warnings }) => warnings).join()).not.toContain('failed its hash')
  })

  it('streams unaligned tensors of every kind, and sends noise plain', async () => {
    const noise = { name: 'noise', dtype: 'F32', shape: [MIB / 4], data: seededBytes(MIB, 'noise') }
    const odd = { name: 'odd', data: seededBytes(3, 'odd') }
    const tensors = [odd, tensorOf('h', 'F16', 700_001), noise, tensorOf('f', 'F32', 300_001), OLD[2]]
    const [sharer, peer] = [await startPeer({ compress: 'on' }), await startPeer()]
    const model = await peer.open((await sharer.share(modelOf(tensors))).ticket)
    const got = {}
    for await (const { name, data } of model.stream()) got[name] = sha256(data)
    expect(got).toEqual(Object.fromEntries(tensors.map(({ name, data }) => [name, sha256(data)])))
    expect((peer.stats().bytes.received - MIB) / (1_400_002 + 1_200_004)).toBeCloseTo(0.845, 1)
  })

  it.each([
    ['F8_E4M3', 0.84],
    ['F8_E5M2', 0.72],
    ['F8_E4M3FNUZ', 0.84],
  ])('shrinks %s, and sends its next version as a delta', async (dtype, most) => {
    const old = { ...tensorOf('w', dtype.replace('FNUZ', ''), 1.5 * MIB + 3), dtype }
    const sources = [old, { ...old, data: nudged(old.data, 1, 0.01, 'next') }].map((tensor) => modelOf([tensor]))
    const [sharer, peer, out] = [await startPeer({ compress: 'on' }), await startPeer(), scratch()]
    const first = await saveWith(peer, (await sharer.share(sources[0])).ticket, out)
    const second = await saveWith(peer, (await sharer.share(sources[1])).ticket, out)
    expect([first.digests, second.digests]).toEqual(sources.map((source) => digestsOf(source)))
    expect(first.share).toBeLessThan(most)
    expect(second.share).toBeLessThan(0.03)
  })

  it('starts late for a model of very many blocks, whose headers are read in slices', async () => {
    const tiny = Array.from({ length: 20_001 }, (_, index) => ({ name: `t${index}`, data: Buffer.from(`${index}`) }))
    const [sharer, source] = [await startPeer({ compress: 'on' }), modelOf([...tiny, ...OLD])]
    const { ticket } = await sharer.share(source)
    const save = async () => saveWith(await startPeer({ listen: [] }), ticket, scratch())
    const [first, second] = [await save(), await save()]
    expect([first.digests, second.digests]).toEqual([digestsOf(source), digestsOf(source)])
    expect(second.share).toBeLessThan(0.8)
  })

  it('is left out for a peer without the addon', async () => {
    const [source, out] = [modelOf(OLD), scratch()]
    const { ticket } = await cliShare(source, ['--compress', 'on'])
    const { wireBytes, bytes } = await cliGet(ticket, out, [], { env: { TENSORSWAP_NATIVE: '0' } })
    expect([wireBytes >= bytes - 1000, digestsOf(out)]).toEqual([true, digestsOf(source)])
  })
})

describe('an older version', () => {
  /** A sharer of both versions, and a folder that has fetched the old one. */
  async function versions(next = modelOf(NEW), options = {}) {
    const [sharer, old, base] = [await startPeer(options), modelOf(OLD), scratch()]
    const [first, second] = [await sharer.share(old), await sharer.share(next)]
    const earlier = await startPeer()
    await saveWith(earlier, first.ticket, base)
    await earlier.stop()
    return { sharer, old, base, ticket: second.ticket, expected: digestsOf(next) }
  }

  it('in the folder, or named as the base, leaves only a delta to send, in whichever shard', async () => {
    const next = folderOf({
      'one.safetensors': safetensorsFile([NEW[1]]),
      'model.safetensors': safetensorsFile([NEW[2], NEW[0]]),
    })
    const { base, ticket, expected } = await versions(next)
    const before = digestsOf(base)
    const beside = await saveWith(await startPeer(), ticket, scratch(), { base })
    expect([beside.share < 0.03, beside.digests, digestsOf(base)]).toEqual([true, expected, before])
    const inPlace = await saveWith(await startPeer({ lanes: false }), ticket, base)
    expect([inPlace.share < 0.03, inPlace.digests]).toEqual([true, expected])
  })

  it('gives every block that has only moved, even from a folder that was never fetched', async () => {
    const next = folderOf({
      'x.safetensors': safetensorsFile([OLD[1], OLD[2]], { step: '2' }),
      'y.safetensors': safetensorsFile([OLD[0]]),
    })
    const { ticket } = await (await startPeer()).share(next)
    const { share, digests } = await saveWith(await startPeer(), ticket, scratch(), { base: modelOf(OLD) })
    expect([share < 0.005, digests]).toEqual([true, digestsOf(next)])
  })

  it('is the base of a delta only for one who may read it, who prefers it to a neighbour that sends plain', async () => {
    const secretFile = teamKey()
    const { old, ticket } = await versions(undefined, { secretFile })
    expect((await saveWith(await startPeer(), ticket, scratch(), { base: old })).share).toBeGreaterThan(0.99)
    expect((await saveWith(await startPeer({ secretFile }), ticket, scratch(), { base: old })).share).toBeLessThan(0.03)
  })

  it.each([
    ['has a flipped bit', (path) => flipByte(path, MIB + 999), 0.3],
    ['is cut short', (path) => truncateSync(path, MIB), 1.1],
    ['is gone', (path) => rmSync(path), 1.1],
    ['is other bytes', (path) => writeFileSync(path, seededBytes(6 * MIB, 'other')), 1.1],
  ])('that %s, at either end, costs time and nothing else', async (_, damage, most) => {
    const { old, base, ticket, expected } = await versions()
    const damaged = scratch()
    cpSync(base, damaged, { recursive: true })
    damage(join(damaged, 'model.safetensors'))
    const here = await saveWith(await startPeer({ listen: [] }), ticket, scratch(), { base: damaged })
    damage(join(old, 'model.safetensors'))
    const there = await saveWith(await startPeer({ listen: [] }), ticket, scratch(), { base })
    expect([here.digests, there.digests, here.share < most]).toEqual([expected, expected, true])
  })

  it('lets a receiver pass the delta on', async () => {
    const { sharer, base, ticket, expected } = await versions()
    const first = await startPeer()
    await saveWith(first, ticket, scratch(), { base })
    await sharer.stop()
    const { share, digests } = await saveWith(await startPeer({ peers: first.addrs }), ticket, scratch(), { base })
    expect([share < 0.03, digests]).toEqual([true, expected])
  })

  it('that is not there is an error, and one that is no model is a warning', async () => {
    const [{ ticket, expected }, peer] = [await versions(), await startPeer()]
    await expect(saveWith(peer, ticket, scratch(), { base: join(scratch(), 'typo') })).rejects.toMatchObject({
      code: 'NOT_FOUND',
    })
    const { digests } = await saveWith(peer, ticket, scratch(), { base: folderOf({ 'bad.safetensors': 'short' }) })
    expect([digests, peer.warnings]).toEqual([expected, [expect.stringContaining('is not used')]])
  })
})
