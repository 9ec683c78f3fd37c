import { circuitRelayServer } from '@libp2p/circuit-relay-v2'
import { describe, expect, it, vi } from 'vitest'
import { PROTOCOL } from '../../dist/host/names.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { startHost } from '../support/scripted-peer.js'

const FILES = { weights: seededBytes(3 * MIB, 'weights') }
const DIGESTS = { weights: sha256(FILES.weights) }
const startDaemon = (options, role) => startLocalPeer(options, { isDaemon: true, ...role })
const eventually = (look) => vi.waitFor(look, { timeout: 50_000, interval: 50 })

async function fetchWith(peer, text) {
  const out = scratch()
  const result = await (await peer.open(text)).save(out)
  return { ...result, digests: digestsOf(out) }
}

describe('the DHT', () => {
  it('leads from a daemon that lacks the model, over another, to a sharer', async () => {
    const secretFile = teamKey()
    const first = await startDaemon()
    const second = await startDaemon({ peers: first.addrs })
    const { root } = await (await startPeer({ secretFile, peers: first.addrs })).share(folderOf(FILES))
    expect((await fetchWith(await startPeer({ secretFile, peers: second.addrs }), root)).digests).toEqual(DIGESTS)
  })

  it('finds a public model by its root, for a team member too, and nothing for one without the key', async () => {
    const daemon = await startDaemon({ secretFile: teamKey() })
    const open = await daemon.share(folderOf(FILES), { public: true })
    const closed = await daemon.share(folderOf({ secret: 'bytes' }))
    const peers = (await startDaemon({ peers: daemon.addrs })).addrs
    expect((await fetchWith(await startPeer({ peers, secretFile: teamKey() }), open.root)).digests).toEqual(DIGESTS)
    await expect((await startPeer({ peers, waitMs: 1000 })).open(closed.root)).rejects.toMatchObject({
      code: 'REFUSED',
      message: expect.stringContaining('needs its ticket'),
    })
  })
})

describe('a relay', () => {
  it('lets a ticket reach a member that only dials out, and is dialled again after a restart', async () => {
    const [identity, secretFile] = [{ key: seededBytes(32, 'relay'), name: 'relay' }, teamKey()]
    const relay = await startDaemon({ secretFile }, { relay: true, identity })
    const address = relay.addrs[0].replace(/\/p2p\/.*/, '')
    const sharer = await startPeer({ listen: [], via: [address], secretFile })
    const { ticket } = await sharer.share(folderOf(FILES))
    await relay.stop()
    await startDaemon({ listen: [address], secretFile }, { relay: true, identity })
    expect(await fetchWith(await startPeer({ listen: [] }), ticket)).toMatchObject({
      digests: DIGESTS,
      transport: 'stream',
    })
  })

  const refusal = (key) => ({
    code: 'REFUSED',
    message: expect.stringMatching(`only to its team, and this peer has ${key}.*--secret-file.*--relay-open`),
  })

  it('refuses a place at once to a peer outside its team', async () => {
    const options = { via: (await startDaemon({ secretFile: teamKey() }, { relay: true })).addrs, waitMs: 3_600_000 }
    await expect(startPeer(options)).rejects.toMatchObject(refusal('no key'))
    await expect(startPeer({ ...options, secretFile: teamKey() })).rejects.toMatchObject(refusal('another key'))
  })

  it('that has no team gives no place', async () => {
    const relay = await startDaemon({}, { relay: true })
    await expect(startPeer({ via: relay.addrs })).rejects.toMatchObject(refusal('no key'))
  })

  it('that is open gives a place to a peer of no team, and to one of another', async () => {
    const via = (await startDaemon({ secretFile: teamKey() }, { relay: true, relayOpen: true })).addrs
    for (const secretFile of [undefined, teamKey()]) {
      const { ticket } = await (await startPeer({ listen: [], via, secretFile })).share(folderOf(FILES))
      expect((await fetchWith(await startPeer({ listen: [] }), ticket)).digests).toEqual(DIGESTS)
    }
  })

  it('that comes back closed is named in a warning', async () => {
    const [relay, warnings] = [await startDaemon({}, { relay: true, relayOpen: true }), []]
    const address = relay.addrs[0].replace(/\/p2p\/.*/, '')
    await startPeer({ listen: [], via: [address], onWarning: (message) => warnings.push(message) })
    await relay.stop()
    await startDaemon({ listen: [address], secretFile: teamKey() }, { relay: true })
    await eventually(() => expect(warnings).toContainEqual(refusal('no key').message))
  })

  it('that caps its circuits is named as the cause', async () => {
    const relay = await startHost()
    await relay.extend('relay', circuitRelayServer())
    await relay.node.unhandle(PROTOCOL)
    const sharer = await startPeer({ listen: [], via: relay.addresses.map(String), secretFile: teamKey() })
    const { ticket } = await sharer.share(folderOf(FILES))
    await expect((await startPeer({ timeoutMs: 3_600_000 })).open(ticket)).rejects.toMatchObject({
      code: 'LIMIT_EXCEEDED',
      message: expect.stringMatching(/the relay caps a circuit at about 12\d KiB/),
    })
  })

  it('that is none, or is not there, is an error at the start', async () => {
    const daemon = await startDaemon()
    const via = daemon.addrs
    await expect(startPeer({ via })).rejects.toThrow(/does not relay; run its daemon with --relay/)
    await daemon.stop()
    await expect(startPeer({ via, waitMs: 200 })).rejects.toThrow(/through 127.0.0.1:\d+: connection refused/)
  })
})

it("a team's daemons meet through one of them, and show their capabilities to each other alone", async () => {
  const secretFile = teamKey()
  const hub = await startDaemon({ secretFile })
  const [a, b] = await Promise.all(['a', 'b'].map((zone) => startDaemon({ secretFile, zone, peers: hub.addrs })))
  const stranger = await startDaemon({ secretFile: teamKey(), peers: hub.addrs })
  await stranger.open((await hub.share(folderOf(FILES))).ticket)
  const member = { id: b.id, state: 'healthy', zone: 'b', capabilities: { cores: expect.any(Number) } }
  await eventually(() => expect(a.knownPeers().find(({ id }) => id === b.id)).toMatchObject(member))
  expect(stranger.knownPeers().map(({ id, capabilities }) => [id, capabilities])).toEqual([[hub.id, undefined]])
  await b.stop()
  await eventually(() => expect(a.knownPeers().find(({ id }) => id === b.id).state).toBe('gone'))
})
