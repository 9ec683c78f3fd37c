// Members of a team in one process. test/interop/origin-faults.test.js has the cases that need processes of their own.
import { afterEach, expect, it, vi } from 'vitest'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { startLocalPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { NAME, startHub, useHub } from './stand-in.js'

const FILES = {
  'config.json': '{}',
  empty: '',
  'model.safetensors': tensorFile({ a: 9 * MIB, b: 3, c: 7 * MIB + 5 }),
  'extra.dat': seededBytes(8 * MIB, 'extra'),
}
const TOTAL_BYTES = Object.values(FILES).reduce((sum, { length }) => sum + length, 0)
const HEAD_BYTES = 16_384

afterEach(() => vi.unstubAllEnvs())

/** Its hubs send only heads until `open` is called, so that every member has joined before any has a block. */
function team() {
  const secretFile = teamKey()
  const gate = Promise.withResolvers()
  const peers = []
  const hub = (change = () => {}) =>
    startHub(FILES, undefined, {
      async onChunk(bytes, chunk) {
        if (chunk.end === HEAD_BYTES) return undefined
        await gate.promise
        return change(bytes, chunk)
      },
    })
  async function join(origin, options = {}, variables = {}) {
    const warnings = []
    const named = peers.flatMap(({ addrs }) => addrs)
    const peer = await startLocalPeer({ secretFile, peers: named, onWarning: (text) => warnings.push(text) })
    peers.push(peer)
    // A call reads its variables as it begins, so each member has a cache of its own.
    useHub(origin, variables)
    const dir = scratch()
    const done = peer.openFiles(NAME, { ...options, saveTo: { dir } }).then((model) => model.save(dir))
    done.catch(() => {})
    const isIn = () => peer.report().models.some(({ repo, sessions }) => repo && sessions >= named.length)
    await vi.waitFor(() => expect(isIn()).toBe(true), 20_000)
    return { dir, done, warnings, peer }
  }
  return { hub, join, open: gate.resolve }
}

it('takes about one copy from the origin, and gives every member the files and the root of a share', async () => {
  const { hub, join, open } = team()
  const origin = await hub()
  const members = [await join(origin), await join(origin), await join(origin)]
  open()
  const results = await Promise.all(members.map(({ done }) => done))
  const { root } = await members[0].peer.share(folderOf(FILES))
  for (const [index, { dir, warnings }] of members.entries()) {
    const { originBytes, wireBytes, reusedBytes } = results[index]
    expect([results[index].root, digestsOf(dir), warnings.slice(1)]).toEqual([root, digestsOf(folderOf(FILES)), []])
    expect([originBytes + wireBytes >= TOTAL_BYTES, reusedBytes]).toEqual([true, 0])
  }
  expect(origin.counts.payloadBytes).toBeLessThan(2 * TOTAL_BYTES)
})

it('gives a member that may not ask the origin everything, the listing included', async () => {
  const { hub, join, open } = team()
  const origin = await hub()
  await join(origin)
  const offline = await join(origin, { exclude: ['extra.dat'] }, { HF_HUB_OFFLINE: '1' })
  open()
  const { 'extra.dat': _, ...picked } = FILES
  expect((await offline.done).originBytes).toBe(0)
  expect(digestsOf(offline.dir)).toEqual(digestsOf(folderOf(picked)))
})

it('mends what a member has vouched for wrongly, and bans that member', async () => {
  const { hub, join, open } = team()
  // The liar never gets the end of a file, so it does not find its own mistake first.
  const spoil = (bytes, { path, offset }) =>
    offset + bytes.length === FILES[path].length ? new Promise(() => {}) : Buffer.from(bytes).fill(7)
  const liar = await join(await hub(spoil))
  const misled = Promise.withResolvers()
  const origin = await hub(() => misled.promise)
  const [honest, offline] = [await join(origin), await join(origin, {}, { HF_HUB_OFFLINE: '1' })]
  open()
  for (const { peer } of [honest, offline])
    await vi.waitFor(() => expect(peer.stats().bytes.received).toBeGreaterThan(MIB / 2), 30_000)
  misled.resolve()
  for (const { done, dir } of [honest, offline]) {
    await done
    expect(digestsOf(dir)).toEqual(digestsOf(folderOf(FILES)))
  }
  const bans = honest.warnings.filter((warning) => warning.includes('vouched for wrong bytes'))
  expect(bans.length).toBeGreaterThan(0)
  expect(bans.filter((warning) => !warning.includes(liar.peer.id))).toEqual([])
})
