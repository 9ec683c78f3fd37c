import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it, vi } from 'vitest'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const until = (check) => vi.waitFor(check, { timeout: 45_000, interval: 50 })
const bytesOf = (seed) => seededBytes(MIB, seed)

/** Has each peer share its own copy of each model, and waits until their sessions have come and been parked. */
async function shareAndPark(peers, seeds) {
  const share = async (peer, seed) => {
    const dir = folderOf({ weights: bytesOf(seed) })
    const shared = await peer.share(dir)
    return { seed, dir, root: shared.root, ticket: shared.ticket, close: () => shared.close() }
  }
  const shares = await Promise.all(peers.map((peer) => Promise.all(seeds.map((seed) => share(peer, seed)))))
  for (const sessions of [seeds.length, 0])
    await until(() => expect(peers.map((peer) => peer.stats().sessions)).toEqual(peers.map(() => sessions)))
  return shares
}

async function expectFetched(peer, { root, seed }) {
  const out = scratch()
  const { wireBytes } = await (await peer.open(root)).save(out)
  expect([wireBytes > 0, digestsOf(out)]).toEqual([true, { weights: sha256(bytesOf(seed)) }])
}

it('wakes parked sessions when either end needs blocks again, although one end only dials out', async () => {
  const secretFile = teamKey()
  const server = await startPeer({ secretFile })
  const laptop = await startPeer({ secretFile, listen: [], peers: server.addrs })
  const [ofServer, ofLaptop] = await shareAndPark([server, laptop], [1, 2, 3, 4])
  expect([server.stats().lanes, laptop.stats().lanes]).toEqual([0, 0])

  writeFileSync(join(ofServer[0].dir, 'weights'), bytesOf('changed'))
  await expectFetched(server, ofServer[0])
  writeFileSync(join(ofLaptop[1].dir, 'weights'), bytesOf('changed'))
  await expectFetched(laptop, ofLaptop[1])
  await ofServer[2].close()
  await expectFetched(server, ofServer[2])

  const listen = server.addrs.map((address) => address.replace(/\/p2p\/.*/, ''))
  await server.stop()
  await expectFetched(await startPeer({ secretFile, listen }), ofServer[3])
}, 120_000)

it('tells a newcomer of a peer whose session is parked', async () => {
  const secretFile = teamKey()
  const first = await startPeer({ secretFile })
  const second = await startPeer({ secretFile, peers: first.addrs })
  const [[share]] = await shareAndPark([first, second], [1])
  const newcomer = await startPeer()
  const model = await newcomer.open(share.ticket)
  await first.stop()
  expect(sha256(await model.file('weights'))).toBe(sha256(bytesOf(1)))
}, 120_000)

it('closes the lanes of an idle session, and opens one again for the next blocks', async () => {
  const [sharer, peer] = [await startPeer(), await startPeer()]
  const model = await peer.open((await sharer.share(folderOf({ weights: bytesOf(1) }))).ticket)
  const counts = () => [sharer, peer].map((each) => [each.stats().sessions, each.stats().lanes].join())
  await until(() => expect(counts()).toEqual(['1,1', '1,1']))
  await until(() => expect(counts()).toEqual(['1,0', '1,0']))
  expect(sha256(await model.file('weights'))).toBe(sha256(bytesOf(1)))
  await until(() => expect(counts()).toEqual(['1,1', '1,1']))
  expect([sharer.warnings, peer.warnings]).toEqual([[], []])
}, 120_000)
