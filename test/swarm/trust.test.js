import { expect, it, vi } from 'vitest'
import { readManifest } from '../../dist/store/fetched/folder-state.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const BASE = { 'model.safetensors': tensorFile({ a: 2 * MIB, b: 2 * MIB }) }
const TUNED = { 'other.safetensors': tensorFile({ b: 2 * MIB, c: MIB, a: 2 * MIB }) }

it("copies blocks from the team's other models", async () => {
  const [secretFile, source, out] = [teamKey(), folderOf(TUNED), scratch()]
  const [sharer, peer] = await Promise.all([startPeer({ secretFile }), startPeer({ secretFile })])
  await peer.share(folderOf(BASE))
  const { wireBytes, reusedBytes } = await (await peer.open((await sharer.share(source)).ticket)).save(out)
  expect([wireBytes < MIB + 1000, reusedBytes, digestsOf(out)]).toEqual([true, 4 * MIB, digestsOf(source)])
})

it.each([
  ['lists blocks of', TUNED],
  ['is the very one of', BASE],
])("gives no block to a stranger whose manifest %s a team's model", async (_, files) => {
  const stranger = await ScriptedPeer.start(files, { allowance: 0 })
  const peer = await startPeer({ secretFile: teamKey() })
  await peer.share(folderOf(BASE))
  const model = await peer.open(stranger.ticket)
  const saving = model.save(scratch())
  stranger.allow()
  expect((await saving).reusedBytes).toBe(0)
  expect(new Set(stranger.sent).size).toBe(stranger.blocks.length)
})

it("offers a model from outside to the team, and never the team's key to its source", async () => {
  const [secretFile, source, out] = [teamKey(), folderOf(BASE), scratch()]
  const outsider = await startPeer()
  const { ticket, root } = await outsider.share(source)
  const daemon = await startLocalPeer({ secretFile })
  const model = await daemon.open(ticket)
  await model.save(scratch())
  const offer = await daemon.republish(model, false)
  await outsider.stop()
  await (await (await startPeer({ secretFile, peers: daemon.addrs })).open(root)).save(out)
  expect(digestsOf(out)).toEqual(digestsOf(source))
  expect((await (await startPeer()).open(offer.ticket)).root).toBe(root)
})

it('does not make a private folder public when it is opened by its root alone', async () => {
  const [sharer, dir] = [await startPeer(), scratch()]
  const { ticket, root } = await sharer.share(folderOf(BASE))
  await (await (await startPeer()).open(ticket)).save(dir)
  const peer = await startLocalPeer()
  await (await peer.openFiles(root, {}, await readManifest(dir, root))).save(dir)
  const stranger = await startPeer({ peers: peer.addrs, waitMs: 1000 })
  const opening = stranger.open(root)
  await Promise.all([
    vi.waitFor(() => expect(peer.stats().sessions).toBe(1), 20_000),
    expect(opening).rejects.toThrow('no source'),
  ])
})
