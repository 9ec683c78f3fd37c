import { expect, it, vi } from 'vitest'
import { MAX_NEIGHBOURS } from '../../dist/exchange/neighbours.js'
import { requestAdmission } from '../../dist/session/admission.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { contactToWire, parseTicket } from '../../dist/session/ticket.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { AnyMessage, listenToAll } from '../support/messages.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { dial, ScriptedPeer, startHost } from '../support/scripted-peer.js'

const FILES = { weights: seededBytes(8 * MIB, 'weights') }
const DIGESTS = { weights: sha256(FILES.weights) }

// A limit gives a least time, which no load on the machine can break.
it.each([
  ['upload', { maxUploadBytesPerSecond: 8 * MIB }, {}],
  ['upload over the stream', { maxUploadBytesPerSecond: 8 * MIB, lanes: false }, {}],
  ['download', {}, { maxDownloadBytesPerSecond: 5 * MIB }],
])('keeps to a limit on %s', async (_, sharing, fetching) => {
  const [sharer, peer, out] = [await startPeer(sharing), await startPeer(fetching), scratch()]
  const { seconds } = await (await peer.open((await sharer.share(folderOf(FILES))).ticket)).save(out)
  expect([seconds > 0.9, digestsOf(out)]).toEqual([true, DIGESTS])
})

it('prefers its own zone, then the cheaper source, and reports what crossed', async () => {
  const [secretFile, source] = [teamKey(), folderOf(FILES)]
  const places = [{ zone: 'b', egressCostPerGb: 0.09 }, { zone: 'c', egressCostPerGb: 0.02 }, { zone: 'a' }]
  const sharers = await Promise.all(places.map((place) => startLocalPeer({ secretFile, ...place })))
  const [{ root }] = await Promise.all(sharers.map((sharer) => sharer.share(source)))
  const fetchFrom = async (count) => {
    const peer = await startLocalPeer({
      secretFile,
      zone: 'a',
      peers: sharers.slice(0, count).flatMap(({ addrs }) => addrs),
    })
    const model = await peer.open(root)
    const ready = () =>
      peer.parts.swarms.all[0].sessions().filter(({ has, lanes }) => has?.every(Boolean) && lanes.count > 0)
    await vi.waitFor(() => expect(ready()).toHaveLength(count), 20_000)
    return model.save(scratch()).finally(() => peer.stop())
  }
  expect(await fetchFrom(3)).toMatchObject({ crossZoneBytes: 0, egressCost: 0 })
  expect(await fetchFrom(2)).toMatchObject({
    crossZoneBytes: 8 * MIB,
    egressCost: expect.closeTo((8 * MIB * 0.02) / 1e9, 9),
  })
  expect(sharers.map((sharer) => sharer.report().crossZone.sentBytes)).toEqual([0, 8 * MIB, 0])
})

it('turns a newcomer away once it has its fill of neighbours, and says where else to go', async () => {
  const sharer = await startPeer()
  const { ticket } = await sharer.share(folderOf(FILES))
  const { root, secret, peers } = parseTicket(ticket)
  const admitter = { keys: [deriveKey(secret, 'proof', root.bytes)] }
  const [late, ...hosts] = await Promise.all(Array.from({ length: MAX_NEIGHBOURS / 4 + 1 }, () => startHost()))
  const join = async (host) => {
    const { stream } = await requestAdmission(await dial(host, peers[0].addresses[0]), admitter)
    const messages = []
    listenToAll(stream, (message) => messages.push(message))
    stream.send(AnyMessage, { here: contactToWire(host.contact) })
    stream.send(AnyMessage, { ping: 1 })
    return messages
  }
  // Every neighbour says where it listens, because any that has been idle for long may be the one that must go.
  const heard = await Promise.all([...hosts, ...hosts, ...hosts, ...hosts].map(join))
  await vi.waitFor(() => expect(heard.every((messages) => messages.some(({ pong }) => pong))).toBe(true), 20_000)
  heard.push(...(await Promise.all([late, late, late, late].map(join))))
  const sentAway = () => heard.filter((messages) => messages.at(-1)?.goodbye?.full)
  await vi.waitFor(() => expect([sentAway().length, sharer.stats().sessions]).toEqual([4, MAX_NEIGHBOURS]), 20_000)
  for (const messages of sentAway()) expect(messages.at(-2).peers.peers.length).toBeGreaterThan(0)
})

it('marks a peer that takes wants and never answers as unhealthy, and one that lies as banned', async () => {
  const mute = await ScriptedPeer.start(FILES, { allowance: 0 })
  const liar = await ScriptedPeer.start(FILES, { tamper: (bytes) => Buffer.from(bytes).reverse() })
  const peer = await startLocalPeer({ timeoutMs: 1500 })
  const models = await Promise.all([mute, liar].map(({ ticket }) => peer.open(ticket)))
  const codes = await Promise.all(models.map((model) => model.save(scratch()).catch(({ code }) => code)))
  const stateOf = ({ host }) => peer.knownPeers().find(({ id }) => id === host.id).state
  await vi.waitFor(() => expect([mute, liar].map(stateOf)).toEqual(['unhealthy', 'banned']), 5000)
  expect(codes).toEqual(['TIMEOUT', 'BAD_BLOCK'])
})
