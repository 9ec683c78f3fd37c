import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { connect as connectTcp } from 'node:net'
import { connect } from 'node:tls'
import { describe, expect, it } from 'vitest'
import { encodeRuns } from '../../dist/exchange/runs.js'
import { requestAdmission } from '../../dist/session/admission.js'
import { deriveKey, proofOf } from '../../dist/session/secrets.js'
import { encodeTicket, parseTicket } from '../../dist/session/ticket.js'
import { folderOf } from '../support/folders.js'
import { AnyMessage, listenToAll } from '../support/messages.js'
import { cliShare, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { dial, startHost } from '../support/scripted-peer.js'

const WANT = { want: { runs: encodeRuns([0]), priority: 300, order: 0 } }

async function shared(env) {
  const sharing = await cliShare(folderOf({ 'secret.bin': seededBytes(5000, 1) }), [], { env })
  const { root, secret, peers } = parseTicket(sharing.ticket)
  const host = await startHost()
  return {
    ...sharing,
    cid: root,
    secret,
    peers,
    dial: () => dial(host, peers[0].addresses[0]),
    key: deriveKey(secret, 'proof', root.bytes),
  }
}

function everythingFrom(stream) {
  const messages = []
  return new Promise((resolve) =>
    listenToAll(
      stream,
      (message) => messages.push(message),
      () => resolve(messages),
    ),
  )
}

/** Resolves to the socket, or to undefined if the handshake fails. */
function dialLane(port, { identity, key }) {
  const options = { host: '127.0.0.1', port, minVersion: 'TLSv1.3', ciphers: 'TLS_AES_128_GCM_SHA256' }
  const socket = connect({ ...options, pskCallback: () => ({ identity, psk: key }), checkServerIdentity: () => {} })
  return new Promise((resolve) =>
    socket.on('secureConnect', () => resolve(socket)).on('error', () => resolve(undefined)),
  )
}

async function bytesUntilClosed(socket) {
  let count = 0
  socket
    .on('error', () => {})
    .on('data', (bytes) => {
      count += bytes.length
    })
  await new Promise((resolve) => socket.on('close', resolve))
  return count
}

describe('a peer with the root but not the secret', () => {
  it('gets no byte and no have on the stream, and cannot tell that the model is there', async () => {
    const { dial, cid, key } = await shared()
    const hello = (makeProof) => (link) => ({ hello: { proofs: [makeProof(link.localId, link.remoteId)] } })
    const openings = [
      () => WANT,
      () => ({ manifestRequest: true }),
      () => ({ hello: { proofs: [] } }),
      hello((...ids) => proofOf(deriveKey(randomBytes(32), 'proof', cid.bytes), 'dialer', ...ids)),
      hello((...ids) => proofOf(deriveKey(new Uint8Array(32), 'proof', cid.bytes), 'dialer', ...ids)),
      // Proofs that someone with the secret made, but for another role or another peer.
      hello((...ids) => proofOf(key, 'listener', ...ids)),
      hello((_, sharerId) => proofOf(key, 'dialer', 'somebody else', sharerId)),
    ]
    for (const opening of openings) {
      const link = await dial()
      for (const message of [opening(link), { manifestRequest: true }, WANT]) link.stream.send(AnyMessage, message)
      expect(await everythingFrom(link.stream)).toEqual([{ goodbye: { reason: 'refused', router: false } }])
    }
  })

  it.each([{}, { TENSORSWAP_NATIVE: '0' }])('gets nothing on the lane port, even with a used key (%o)', async (env) => {
    const { dial, key, lanePort } = await shared(env)
    const { stream } = await requestAdmission(await dial(), { keys: [key], featuresFor: () => ['lanes'] })
    const offer = await new Promise((resolve) =>
      listenToAll(stream, ({ laneOffer }) => laneOffer && resolve(laneOffer)),
    )
    const [laneKey] = offer.keys

    expect(await dialLane(lanePort, { identity: laneKey.identity, key: randomBytes(32) })).toBeUndefined()
    expect(await dialLane(lanePort, { identity: 'made up', key: laneKey.key })).toBeUndefined()
    expect(await bytesUntilClosed(connectTcp(lanePort, '127.0.0.1').end('GET / HTTP/1.1\r\n\r\n'))).toBeLessThan(8)

    const lane = await dialLane(lanePort, laneKey)
    stream.send(AnyMessage, WANT)
    const [frame] = await once(lane, 'data')
    expect(frame.subarray(12)).toEqual(seededBytes(5000, 1))
    const replay = await dialLane(lanePort, laneKey)
    stream.send(AnyMessage, WANT)
    expect(replay === undefined ? 0 : await bytesUntilClosed(replay)).toBe(0)
    lane.destroy()
  })

  it('is told at once that it was refused', async () => {
    const { cid, peers, root, addrs } = await shared()
    const peer = await startPeer({ peers: addrs, waitMs: 3_600_000 })
    for (const text of [root, encodeTicket({ root: cid, secret: randomBytes(32), peers })]) {
      await expect(peer.open(text)).rejects.toMatchObject({
        code: 'REFUSED',
        message: expect.stringContaining(peers[0].id),
      })
    }
  })
})

describe('a session', () => {
  it('is refused by a dialer when the listener cannot prove the secret', async () => {
    const impostor = await startHost(async ({ stream }) =>
      stream.send(AnyMessage, await stream.first(AnyMessage, 10_000)),
    )
    const link = await dial(await startHost(), impostor.contact.addresses[0])
    await expect(requestAdmission(link, { keys: [randomBytes(32)] })).rejects.toMatchObject({
      code: 'REFUSED',
    })
  })

  it.each([
    [undefined, 'it speaks version 1 of the protocol, and this peer version 2; upgrade TensorSwap on that peer'],
    [3, 'it speaks version 3 of the protocol, and this peer version 2; upgrade TensorSwap on this one'],
  ])('is refused at once, by name, when the listener has version %s', async (version, words) => {
    const { cid: root, secret, key } = await shared()
    const other = await startHost(async ({ stream, localId, remoteId }) => {
      await stream.first(AnyMessage, 10_000)
      stream.send(AnyMessage, { hello: { proofs: [proofOf(key, 'listener', remoteId, localId)], version } })
    })
    const peer = await startPeer({ waitMs: 3_600_000 })
    await expect(peer.open(encodeTicket({ root, secret, peers: [other.contact] }))).rejects.toMatchObject({
      code: 'UNSUPPORTED_FORMAT',
      message: expect.stringContaining(words),
    })
  })

  it('tells a dialer of another version why it ends, and offers it nothing', async () => {
    const { dial, key } = await shared()
    const { stream, localId, remoteId } = await dial()
    stream.send(AnyMessage, { hello: { proofs: [proofOf(key, 'dialer', localId, remoteId)] } })
    const reason = 'it speaks version 2 of the protocol, and this peer version 1; upgrade TensorSwap on this one'
    expect(await everythingFrom(stream)).toMatchObject([{ hello: { version: 2 } }, { goodbye: { reason } }])
  })

  it('has only the features that both sides name', async () => {
    const { dial, key } = await shared()
    const { features } = await requestAdmission(await dial(), {
      keys: [key],
      featuresFor: () => ['lanes', 'from-the-future'],
    })
    expect([...features]).toEqual(['lanes'])
  })

  it('reaches no block outside its root', async () => {
    const { dial, key } = await shared()
    const { stream } = await requestAdmission(await dial(), { keys: [key] })
    stream.send(AnyMessage, { want: { runs: encodeRuns([1]) } })
    expect((await everythingFrom(stream)).filter(({ frames }) => frames)).toEqual([])
  })

  it('is had by twenty dialers from one address at once', async () => {
    const { peers, key } = await shared()
    const hosts = await Promise.all(Array.from({ length: 20 }, () => startHost()))
    const join = async (host) => requestAdmission(await dial(host, peers[0].addresses[0]), { keys: [key] })
    const sessions = await Promise.all(hosts.map(join))
    expect(new Set(sessions.map(({ localId }) => localId)).size).toBe(20)
  })
})
