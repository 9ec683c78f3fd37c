// The handlers of a running peer's sessions. No input may lead it to a socket that the target did not make.
import assert from 'node:assert/strict'
import { hash } from 'node:crypto'
import { once } from 'node:events'
import { mkdirSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { multiaddr } from '@multiformats/multiaddr'
import { CID } from 'multiformats/cid'
import { signHeading, signPiece } from '../../../dist/channel/patch/pieces.js'
import { ownChannel, signVersion } from '../../../dist/channel/record.js'
import { encodeRuns } from '../../../dist/exchange/runs.js'
import { Host } from '../../../dist/host/host.js'
import { CODING_FEATURE, LANES_FEATURE } from '../../../dist/host/names.js'
import { LocalPeer } from '../../../dist/peer/peer.js'
import { linkOf, requestAdmission } from '../../../dist/session/admission.js'
import { deriveKey } from '../../../dist/session/secrets.js'
import { contactToWire, parseChannelTicket, parseTicket } from '../../../dist/session/ticket.js'
import { repoTag } from '../../../dist/team/fetch-notice.js'
import { AnyMessage, listenToAll } from '../../support/messages.js'
import { REPO, startStandInHub } from '../../support/stand-in-hub.js'
import { itemsOf, listOf, protowise } from '../mutate.js'
import { CONTACT, MANIFEST, SECRET, WEIGHTS } from './samples.js'

const LAST_PING = 123_456_789
/** The words of an error that no code of ours chose to throw. */
const ACCIDENT = /Cannot read prop|is not a function|is not iterable|Invalid (typed )?array length|call stack/

export async function startPeer(dir, name, options, role) {
  mkdirSync(join(dir, 'model'), { recursive: true })
  if (name !== 'fetcher') writeFileSync(join(dir, 'model', 'model.safetensors'), WEIGHTS)
  const peer = new LocalPeer({
    home: join(dir, name),
    listen: ['127.0.0.1:0'],
    lanePort: 0,
    onWarning() {},
    ...options,
  })
  await peer.start(role)
  return peer
}

function keyFileIn(dir) {
  writeFileSync(join(dir, 'key'), `tskey1${Buffer.from(SECRET).toString('hex')}`)
  return join(dir, 'key')
}

const contact = contactToWire(CONTACT)
const GREETING = [{ here: contact }, { place: { zone: 'a', egressCostPerGb: 1 } }, { peers: { peers: [contact] } }]

function modelSession(peer, ticket) {
  const { root, secret } = parseTicket(ticket)
  const runs = encodeRuns([0, 1, 2])
  const frames = Buffer.concat([Buffer.from('010001000800000002000000', 'hex'), WEIGHTS.subarray(-8)])
  const laneOffer = { port: 1, keys: [{ identity: `lane-${'0'.repeat(32)}`, key: SECRET }] }
  return session(peer, secret, root.bytes, [
    [...GREETING, { morePeers: true }],
    [{ manifestRequest: true }, { noLane: 'none' }, { want: { runs, priority: 1, msLeft: 5 } }, { cancel: { runs } }],
    [{ have: { runs } }, { spread: { runs } }, { pong: 1 }, { lost: { runs, reason: 'changed' } }],
    [{ coding: 1 }, { base: { proofs: [SECRET] } }, { hasBase: true }, { noDelta: { runs } }, { want: { runs } }],
    [{ laneOffer }, { manifestPart: { entries: [WEIGHTS], last: true } }, { leaving: true }, { release: true }],
    [{ have: { runs } }, { frames }, { goodbye: { reason: 'bye', badBlock: 1, full: true } }],
  ])
}

/** An input is the messages of one session. The peer must answer a ping after them, or end the session. */
async function session(peer, secret, about, seeds) {
  const admitter = { keys: [deriveKey(secret, 'proof', about)], featuresFor: () => [LANES_FEATURE, CODING_FEATURE] }
  const sink = createServer((socket) => socket.destroy())
  await once(sink.listen(0, '127.0.0.1'), 'listening')
  const { port } = sink.address()
  const tamed = (message) => {
    if (message.laneOffer) message.laneOffer.port = port
    const holders = message.catalogAnswer?.listings.flatMap(({ holders }) => holders) ?? []
    const fetchers = message.fetchNews?.notices.flatMap(({ holder }) => holder ?? []) ?? []
    for (const contact of [message.here ?? [], message.peers?.peers ?? [], holders, fetchers].flat()) {
      // One that cannot be read is left as it is, since it leads nowhere.
      contact.addresses = contact.addresses.map((bytes) => {
        try {
          return multiaddr(bytes) && multiaddr(`/ip4/127.0.0.1/tcp/${port}`).bytes
        } catch {
          return bytes
        }
      })
    }
    return message
  }
  let host
  const enter = async () => {
    host ??= await Host.start({ listen: [], announce: [], onStream() {} })
    const signal = AbortSignal.timeout(20_000)
    return (
      await requestAdmission(
        linkOf(await host.openStream(await host.connect(multiaddr(peer.addrs[0]), signal), signal)),
        admitter,
      )
    ).stream
  }
  return {
    seeds: seeds.map((messages) => listOf(messages.map((message) => AnyMessage.encode(message)))),
    mutate: protowise,
    cost: 20,
    async read(bytes) {
      // After a bad block, only another identity is let in.
      const stream = await enter().catch(async () => {
        await host.stop()
        host = undefined
        return enter()
      })
      const answered = Promise.withResolvers()
      listenToAll(stream, ({ pong }) => pong === LAST_PING && answered.resolve(''), answered.resolve)
      let isSent = true
      for (const item of itemsOf(bytes).slice(0, 100)) {
        try {
          stream.send(AnyMessage, tamed(AnyMessage.decode(item)))
        } catch {
          isSent = false
        }
      }
      stream.send(AnyMessage, { ping: LAST_PING })
      await answered.promise
      stream.close('done')
      await stream.gone
      for (const { peerErrors } of peer.parts.swarms.all)
        assert.doesNotMatch(peerErrors.explain('', 'UNREACHABLE').message, ACCIDENT)
      return isSent
    },
    close: () => Promise.all([host?.stop(), peer.stop(), sink.close()]),
  }
}

/** The peer is fetching from a Hub that has sent it the header, and never sends the rest. */
async function provisionalSession(dir) {
  const stalled = Promise.withResolvers()
  const intercept = ({ url }) => url.endsWith('.bin') && (stalled.resolve() ?? true)
  const files = { 'model.safetensors': WEIGHTS, 'a.bin': 'plain', 'b.bin': Buffer.alloc(3 * 2 ** 20) }
  const hub = await startStandInHub(files, { redirects: false, intercept })
  const { env } = process
  process.env = { HF_ENDPOINT: hub.url, HF_HOME: join(dir, 'hf') }
  const peer = await startPeer(dir, 'fetcher', { secretFile: keyFileIn(dir), timeoutMs: 3_600_000 })
  let failure
  const fetching = peer.share(`hf://${REPO}`).catch((error) => {
    failure = error
  })
  await Promise.race([stalled.promise, fetching]).finally(() => Object.assign(process, { env }))
  const [{ root }] = peer.parts.swarms.all
  const [have, runs] = [{ have: { runs: new Uint8Array() } }, encodeRuns([0])]
  const vouch = (text, basis) => ({ vouch: { runs, digests: hash('sha256', text, 'buffer'), basis } })
  const frames = Buffer.concat([Buffer.from('010001000500000000000000', 'hex'), Buffer.from('wrong')])
  const claim = { owner: 1, serial: 1, version: 1, first: 1, count: 2, msLeft: 50, isDone: false }
  const claims = (change) => ({ claims: { claims: [{ ...claim, ...change }], told: [2] } })
  const target = await session(peer, deriveKey(SECRET, 'provisional', root.bytes), root.bytes, [
    [...GREETING, { manifestRequest: true }, have, { want: { runs: encodeRuns([4, 5]) } }],
    [have, vouch('wrong', 1), { frames }, vouch('other', 0), vouch('plain', 2), { lost: { runs, reason: 'changed' } }],
    [have, { vouch: { runs: encodeRuns([1, 2, 4]), digests: Buffer.alloc(96, 1), basis: 1 } }],
    [have, claims({}), claims({ version: 2, isDone: true }), claims({ version: 3, count: 0 })],
    [have, claims({ owner: 0, version: 0, isDone: true }), { leaving: true }],
  ])
  return {
    ...target,
    async read(bytes) {
      const isSent = await target.read(bytes)
      assert.ifError(failure)
      return isSent
    },
    close: () => target.close().finally(hub.close),
  }
}

export const SESSIONS = {
  'provisional-session': provisionalSession,
  async 'source-session'(dir) {
    const peer = await startPeer(dir, 'source')
    return modelSession(peer, (await peer.share(join(dir, 'model'))).ticket)
  },
  async 'fetcher-session'(dir) {
    const source = await startPeer(dir, 'source')
    const peer = await startPeer(dir, 'fetcher', { timeoutMs: 3_600_000 })
    const { ticket } = await source.share(join(dir, 'model'))
    const model = await peer.open(ticket)
    await source.stop()
    for (const name of model.tensors.keys()) model.tensor(name).catch(() => {})
    return modelSession(peer, ticket)
  },
  async 'channel-session'(dir) {
    const peer = await startPeer(dir, 'publisher')
    const { ticket } = await peer.publish('run', join(dir, 'model'), { keyFile: keyFileIn(dir) })
    const { secret, publicKey } = parseChannelTicket(ticket)
    const { signed } = signVersion(ownChannel(SECRET), { number: 2, root: MANIFEST.root, metadata: {} })
    const standing = { publishing: false, holds: [1], needs: [1, 2] }
    return session(peer, secret, publicKey, [GREETING, [{ standing }, { version: signed }]])
  },
  async 'patch-session'(dir) {
    const [publisher, peer] = [await startPeer(dir, 'publisher'), await startPeer(dir, 'follower')]
    const { ticket, root } = await publisher.publish('run', join(dir, 'model'), { keyFile: keyFileIn(dir) })
    await peer.follow(ticket).next()
    await publisher.stop()
    const channel = ownChannel(deriveKey(SECRET, 'channel', Buffer.from('run')))
    const heading = signHeading(channel, 1, { number: 1, root: CID.parse(root) })
    const pieceOf = (index, body, deltas) => ({
      piece: { id: 1, index, deltas, signed: signPiece(channel, heading, index, body, deltas).signed },
    })
    const havePatch = { heading: heading.signed, count: 2 }
    const files = [{ path: 'model.safetensors', size: WEIGHTS.length }]
    const blocks = [{ length: 8, baseBlock: 2, deltaAt: 0, deltaLength: 3 }]
    return session(peer, channel.secret, channel.publicKey, [
      [{ havePatch }, pieceOf(0, { files }, new Uint8Array()), pieceOf(1, { blocks }, Uint8Array.of(1, 0, 7))],
      [{ havePatch }, { wantPiece: { id: 1, index: 1 } }, { dropPatch: 1 }],
    ])
  },
  async 'team-session'(dir) {
    const peer = await startPeer(dir, 'member', { secretFile: keyFileIn(dir) }, { isDaemon: true })
    const about = Buffer.from('members')
    const capabilities = { cores: 2, memoryBytes: 1, fastPaths: ['avx2'], gpus: [{ vendor: 'a', memoryBytes: 1 }] }
    const listings = [{ entry: { body: SECRET, signer: SECRET, signature: SECRET }, holders: [contact] }]
    const commit = 'a'.repeat(40)
    const notice = {
      repoTag: repoTag('a/b'),
      rootTag: 'b'.repeat(32),
      commit,
      refs: ['main'],
      order: 1,
      holder: contact,
    }
    return session(peer, deriveKey(SECRET, 'team', about), about, [
      [...GREETING, { capabilities }],
      [
        { catalogQuestion: { id: 1, repo: 'a/b', revision: 'main', onBehalf: true } },
        { catalogAnswer: { id: 1, listings } },
      ],
      [
        { fetchNews: { notices: [notice] } },
        { catalogQuestion: { id: 2, watch: { repoTags: [notice.repoTag] } } },
        { catalogQuestion: { id: 3, repo: 'a/b', revision: commit, rootTag: notice.rootTag, provisional: true } },
        { catalogAnswer: { id: 1, listings } },
        { fetchNews: { notices: [{ ...notice, ended: true }] } },
        { catalogChanged: true },
      ],
    ])
  },
}
