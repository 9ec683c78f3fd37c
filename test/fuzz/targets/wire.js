// What peers send each other about models.
import assert from 'node:assert/strict'
import { sign } from 'node:crypto'
import { generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import { binaryText, decodeMessage, encodeMessage } from '../../../dist/bitswap/message.js'
import { readMessages } from '../../../dist/bitswap/streams.js'
import { ownChannel, signVersion, verifyVersion } from '../../../dist/channel/record.js'
import { checkPath } from '../../../dist/dag/names.js'
import { decodeRuns, encodeRuns } from '../../../dist/exchange/runs.js'
import { FrameBuffer, FrameReader } from '../../../dist/lane/frames.js'
import { MessageStream } from '../../../dist/session/message-stream.js'
import { BATCH_BYTES } from '../../../dist/store/blocks/block-io.js'
import { ofRevision, openEntry, versionOf } from '../../../dist/team/catalog-entry.js'
import { AnyMessage, listenToAll } from '../../support/messages.js'
import { bytewise, delimited, jsonwise, piecesOf, protowise } from '../mutate.js'
import { isCount, isText, json, MANIFEST, SECRET } from './samples.js'

const CID_TEXT = binaryText(MANIFEST.root.bytes)
const BITSWAP = {
  wants: ['block', 'have', 'cancel'].map((kind) => ({ cid: CID_TEXT, priority: 5, kind, sendDontHave: true })),
  isFull: true,
  blocks: [{ prefix: CID_TEXT.slice(0, 4), data: Buffer.from('block') }],
  presences: [{ cid: CID_TEXT, isHeld: false }],
}
const bitswapBody = (message) => Buffer.concat(encodeMessage(message).slice(1))

/** As much of a libp2p stream as a reader of messages touches. */
class Feed extends EventTarget {
  isAborted = false
  async close() {}

  abort() {
    this.isAborted = true
  }

  async play(pieces) {
    for (const data of pieces) this.dispatchEvent(Object.assign(new Event('message'), { data }))
    this.dispatchEvent(new Event('close'))
    await new Promise(setImmediate)
  }
}

/** However the bytes are cut, the same messages come out. */
const framing = (seed, listen) => () => ({
  seeds: [seed],
  mutate: bytewise,
  async read(bytes) {
    const outcomes = []
    for (const pieces of [[bytes], piecesOf(bytes)]) {
      const [feed, messages] = [new Feed(), []]
      listen(feed, (message) => void messages.push(Buffer.from(message).toString('hex')))
      await feed.play(pieces)
      outcomes.push({ messages, isAborted: feed.isAborted })
    }
    assert.deepEqual(outcomes[0], outcomes[1])
    return !outcomes[0].isAborted
  },
})

export const WIRE = {
  runs: () => ({
    seeds: [encodeRuns([0, 1, 2, 500, 200, 201, 999])],
    mutate: bytewise,
    codes: ['PROTOCOL_ERROR'],
    read(bytes) {
      const blocks = decodeRuns(bytes, 1000)
      assert(blocks.length <= 1000 && blocks.every((block) => isCount(block) && block < 1000))
      assert.deepEqual(decodeRuns(encodeRuns(blocks), 1000), blocks)
    },
  }),
  'message-framing': framing(
    Buffer.concat(
      [{ ping: 1 }, { noLane: 'x'.repeat(200) }, {}].map((message) => delimited(AnyMessage.encode(message))),
    ),
    (feed, take) => listenToAll(new MessageStream(feed), (one) => take(AnyMessage.encode(one))),
  ),
  'bitswap-framing': framing(Buffer.concat([...encodeMessage(BITSWAP), ...encodeMessage(BITSWAP)]), (feed, take) =>
    readMessages(feed, { reserve: () => () => {}, heard() {}, message: async (bytes) => take(bytes) }, 60_000),
  ),
  bitswap: () => ({
    seeds: [bitswapBody(BITSWAP)],
    mutate: protowise,
    codes: ['PROTOCOL_ERROR'],
    read(bytes) {
      const again = bitswapBody(decodeMessage(bytes))
      assert(again.equals(bitswapBody(decodeMessage(again))))
    },
  }),
  'lane-frames'() {
    const lengths = Uint32Array.of(5, 40, 1 << 20, 1)
    const [writer, room] = [new FrameBuffer(), Buffer.alloc(BATCH_BYTES)]
    writer.payload.fill(7, 0, 100)
    const coded = [0, 1, 2].map((method) => ({ block: method, length: 5, method }))
    return {
      seeds: [Buffer.concat([Buffer.from(writer.seal([1, 0, 3], 46)), writer.sealCoded(coded, 15)])],
      mutate: bytewise,
      codes: ['PROTOCOL_ERROR'],
      read(bytes) {
        let at = 0
        const frame = (blocks, payload, entries) => {
          writer.payload.set(payload)
          const again = entries ? writer.sealCoded(entries, payload.length) : writer.seal(blocks, payload.length)
          // Neither a pause nor a flag reaches the sink.
          while (bytes[at] === 3) at += 8
          again[1] = bytes[at + 1]
          assert(bytes.subarray(at, at + again.length).equals(again))
          assert(blocks.reduce((sum, block) => sum + lengths[block], 0) <= BATCH_BYTES)
          at += again.length
        }
        const reader = new FrameReader({ lengths: () => lengths, buffer: () => room, frame })
        for (const piece of piecesOf(bytes)) reader.push(piece)
      },
    }
  },
  'channel-record'() {
    const channel = ownChannel(SECRET)
    const prefix = Buffer.from('tensorswap/1 channel version\0')
    return {
      seeds: [signVersion(channel, { number: 3, root: MANIFEST.root, metadata: { step: '7' } }).signed.body],
      mutate: protowise,
      cost: 4,
      read(body) {
        const signature = sign(null, Buffer.concat([prefix, body]), channel.privateKey)
        const record = verifyVersion(channel, { body, signature })
        if (record === undefined) return false
        assert(isCount(record.number - 1) && Object.values(record.metadata).every(isText) && String(record.root))
      },
    }
  },
  async 'catalog-entry'() {
    const key = await generateKeyPairFromSeed('Ed25519', SECRET)
    const prefix = Buffer.concat([Buffer.from('tensorswap/1 catalog entry'), SECRET])
    const files = [{ path: 'a/b', size: 1, gitOid: 'b'.repeat(40), lfsSha256: 'c'.repeat(64), held: true }]
    const checksum = { algorithm: 'sha256', value: 'c'.repeat(64) }
    const objects = [{ path: 'a', size: 1, etag: 'b-2', checksum, isWholeKey: true, held: false }]
    const root = String(MANIFEST.root)
    const common = { repo: 'a/b', commit: 'a'.repeat(40), refs: ['main'], resolvedAt: 1, root, files }
    return {
      seeds: [json(common), json({ ...common, repo: 's3://a/B', files: objects, isProvisional: true })],
      mutate: jsonwise,
      cost: 4,
      async read(body) {
        const signature = await key.sign(Buffer.concat([prefix, body]))
        const entry = await openEntry({ body, signer: key.publicKey.raw, signature }, SECRET)
        if (entry === undefined) return false
        for (const { path, size } of entry.files) assert(isText(path) && isCount(size) && !checkPath(path))
        // A Hub file's version becomes a name in the cache, and an object's goes into a header.
        const version = entry.repo.startsWith('s3://') ? /^[ -~]+$/ : /^[0-9a-f]+$/
        for (const file of entry.files) assert.match(versionOf(file), version)
        assert.deepEqual(ofRevision([entry], entry.commit), [entry])
        json(entry)
      },
    }
  },
}
