import { createHash } from 'node:crypto'
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import * as dagPb from '@ipld/dag-pb'
import { UnixFS } from 'ipfs-unixfs'
import { CID } from 'multiformats/cid'
import { create } from 'multiformats/hashes/digest'
import { describe, expect, it } from 'vitest'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const FILES = { 'weights.bin': seededBytes(8 * MIB, 1) }
const DIGESTS = { 'weights.bin': sha256(FILES['weights.bin']) }
const failure = (code, ...parts) => ({
  code,
  retryable: true,
  message: expect.stringMatching(new RegExp(parts.join('.*'))),
})
const flipOneBit = (bytes) => Buffer.concat([bytes.subarray(0, -1), Buffer.of(bytes.at(-1) ^ 1)])

describe('a block with one bit flipped', () => {
  it('reaches neither a consumer nor a file, and with no good source the error names the sender', async () => {
    const liar = await ScriptedPeer.start(FILES, {
      tamper: (bytes, block) => (block === 3 ? flipOneBit(bytes) : bytes),
    })
    const [model, out] = [await (await startPeer()).open(liar.ticket), scratch()]
    const expected = failure('BAD_BLOCK', liar.host.id, 'weights.bin that failed its hash')
    await Promise.all(
      [model.save(out), model.file('weights.bin')].map((call) => expect(call).rejects.toMatchObject(expected)),
    )
    expect(digestsOf(out)).toEqual({})
  })

  it('is fetched elsewhere, and its sender is dropped for good', async () => {
    const liar = await ScriptedPeer.start(FILES, { tamper: flipOneBit })
    const honest = await ScriptedPeer.start(FILES, { secret: liar.secret, allowance: 0 })
    const [model, out] = [await (await startPeer({ peers: [honest.address] })).open(liar.ticket), scratch()]
    const saving = model.save(out)
    await liar.until(({ sessions }) => sessions[0]?.isOpen === false)
    honest.allow()
    await saving
    expect([digestsOf(out), liar.sessions.length]).toEqual([DIGESTS, 1])
  })
})

describe('a source that takes wants and never answers', () => {
  it('loses them to another', async () => {
    const mute = await ScriptedPeer.start(FILES, { allowance: 0 })
    const other = await ScriptedPeer.start(FILES, { secret: mute.secret, allowance: 0 })
    const [model, out] = [
      await (await startPeer({ peers: [other.address], timeoutMs: 600_000 })).open(mute.ticket),
      scratch(),
    ]
    const saving = model.save(out)
    await mute.until(({ held }) => held.size > 0)
    other.allow()
    await saving
    expect(digestsOf(out)).toEqual(DIGESTS)
  })

  it('is named in the error when it is the only one', async () => {
    const mute = await ScriptedPeer.start(FILES, { allowance: 0 })
    const model = await (await startPeer({ timeoutMs: 1500, waitMs: 30_000 })).open(mute.ticket)
    await expect(model.save(scratch())).rejects.toMatchObject(failure('TIMEOUT', 'weights.bin', mute.host.id))
  })

  it('is named too if it withholds the manifest', async () => {
    const mute = await ScriptedPeer.start(FILES, { entries: [] })
    const peer = await startPeer({ timeoutMs: 500, waitMs: 3000 })
    await expect(peer.open(mute.ticket)).rejects.toMatchObject(
      failure('TIMEOUT', mute.host.id, 'did not send the manifest'),
    )
  })
})

describe('the only source', () => {
  it('may drop and return: the wants are sent again, and nothing comes twice', async () => {
    const source = await ScriptedPeer.start(FILES, { allowance: 3 })
    const [peer, out] = [await startPeer(), scratch()]
    const saving = (await peer.open(source.ticket)).save(out)
    await expect.poll(() => peer.stats().bytes.received, { timeout: 30_000 }).toBe(3 * MIB)
    source.sessions[0].abort('power cut')
    await source.until(({ sessions }) => sessions.length === 2)
    source.allow()
    expect([(await saving).wireBytes, digestsOf(out)]).toEqual([8 * MIB, DIGESTS])
  })

  it('may go for good: the error names it, and what was fetched is kept for the next try', async () => {
    const source = await ScriptedPeer.start(FILES, { allowance: 3 })
    const [peer, out] = [await startPeer({ timeoutMs: 3000, waitMs: 30_000 }), scratch()]
    const saving = (await peer.open(source.ticket)).save(out)
    await expect.poll(() => peer.stats().bytes.received, { timeout: 30_000 }).toBe(3 * MIB)
    await source.host.stop()
    await expect(saving).rejects.toMatchObject(
      failure('UNREACHABLE', 'weights.bin', source.host.id, 'connection refused'),
    )
    const again = await ScriptedPeer.start(FILES)
    expect(await (await peer.open(again.ticket)).save(out)).toMatchObject({ wireBytes: 5 * MIB, reusedBytes: 3 * MIB })
  })

  it('may be one that only dials out, with lanes opened from its side', async () => {
    const server = await startPeer()
    const laptop = await startPeer({ listen: [], peers: server.addrs })
    const [{ ticket }, out] = [await laptop.share(folderOf(FILES)), scratch()]
    const model = await server.open(ticket)
    await expect.poll(() => server.stats().lanes, { timeout: 30_000 }).toBe(1)
    expect([(await model.save(out)).transport, digestsOf(out)]).toEqual(['lane', DIGESTS])
  })
})

describe('a peer that breaks the rules', () => {
  it('by sending what was not asked for is dropped', async () => {
    const source = await ScriptedPeer.start(FILES)
    const peer = await startPeer()
    await peer.open(source.ticket)
    source.send(0)
    await source.until(({ sessions }) => !sessions[0].isOpen)
    expect(source.wants).toEqual([])
  })

  it.each(['..', '/etc', 'a/../../b', '.tensorswap'])('by naming a file %s writes nothing', async (name) => {
    const cidOf = (codec, bytes) => CID.createV1(codec, create(0x12, createHash('sha256').update(bytes).digest()))
    const Links = [{ Name: name, Hash: cidOf(0x55, 'x'), Tsize: 1 }]
    const node = dagPb.encode({ Data: new UnixFS({ type: 'directory' }).marshal(), Links })
    const source = await ScriptedPeer.start({ a: 'x' }, { root: cidOf(0x70, node), entries: [node] })
    const [peer, parent] = [await startPeer(), scratch()]
    const saving = peer.open(source.ticket).then((model) => model.save(join(parent, 'out')))
    await expect(saving).rejects.toMatchObject({ code: 'BAD_MANIFEST', message: expect.stringContaining(name) })
    expect(readdirSync(parent)).toEqual([])
  })
})
