import { expect, it } from 'vitest'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { cli, cliGet, cliShare, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const FILES = { a: seededBytes(3 * MIB, 'a'), b: seededBytes(3 * MIB, 'b'), c: seededBytes(3 * MIB, 'c') }
const DIGESTS = Object.fromEntries(Object.entries(FILES).map(([name, bytes]) => [name, sha256(bytes)]))

it.each([
  ['all listen', ['127.0.0.1:0']],
  ['the first only dials out', []],
])('fetchers that hold one copy between them all finish once the origin is killed, when %s', async (_, listen) => {
  const { ticket, child } = await cliShare(folderOf(FILES))
  const peers = []
  for (const name of Object.keys(FILES)) {
    const peer = await startPeer(name === 'a' ? { listen } : {})
    await (await peer.open(ticket, { include: [name] })).save(scratch())
    peers.push(peer)
  }
  await child.kill()
  const fetchAll = async (peer) => {
    const out = scratch()
    const { wireBytes } = await (await peer.open(ticket)).save(out)
    return [wireBytes >= 6 * MIB, digestsOf(out)]
  }
  expect(await Promise.all(peers.map(fetchAll))).toEqual(peers.map(() => [true, DIGESTS]))
})

it('a finished get stays while it is a neighbour’s only source, and no longer', async () => {
  const origin = await ScriptedPeer.start(FILES, { allowance: 0 })
  const needy = await startPeer()
  const opening = needy.open(origin.ticketWithoutPeers)
  const get = cli(['get', origin.ticket, '-o', scratch(), '--peer', needy.addrs[0], '--timeout', '1h'])
  const model = await opening
  origin.allow()
  await get.until(({ stderr }) => stderr.includes('another peer has no other source'))
  const out = scratch()
  await model.save(out)
  expect([(await get.ended).status, digestsOf(out)]).toEqual([0, DIGESTS])
})

it('a finished get does not stay for a neighbour that has the origin', async () => {
  const { ticket } = await cliShare(folderOf(FILES))
  const idle = await startPeer()
  await idle.open(ticket)
  expect((await cliGet(ticket, scratch(), ['--peer', idle.addrs[0], '--timeout', '1h'])).bytes).toBe(9 * MIB)
})

it('--seed-for goes on serving, so that a later fetch outlives the origin, and ends well on a signal', async () => {
  const [origin, source] = [await startPeer(), folderOf(FILES)]
  const { ticket } = await origin.share(source)
  const seed = cli(['get', ticket, '-o', scratch(), '--seed-for', '1h', '--json'])
  await seed.event('done')
  const late = await startPeer()
  const model = await late.open(ticket)
  await model.file('a')
  await origin.stop()
  const out = scratch()
  await model.save(out)
  await late.stop()
  expect([digestsOf(out), (await seed.kill('SIGTERM')).status]).toEqual([DIGESTS, 0])
})
