import fc from 'fast-check'
import { CID } from 'multiformats/cid'
import { expect, test } from 'vitest'
import { binaryText, decodeMessage, digestIn, encodeMessage, prefixOf } from '../../dist/bitswap/message.js'
import { refusal } from '../dag/models.js'

const hex = (text) => Buffer.from(text.replaceAll(' ', ''), 'hex')
const bodyOf = (message) => new Uint8Array(Buffer.concat(encodeMessage(message).slice(1)))

test('a message is laid out as the specification says', () => {
  const message = {
    wants: [{ cid: 'ab', priority: 300, kind: 'have', sendDontHave: true }],
    isFull: true,
    blocks: [{ prefix: '\x01\x55\x12\x20', data: Uint8Array.of(7) }],
    presences: [{ cid: 'c', isHeld: false }],
  }
  expect(Buffer.concat(encodeMessage(message))).toEqual(
    hex('25  0a11 0a0d 0a026162 10ac02 1800 2001 2801 1001  2205 0a0163 1001  1a09 0a0401551220 120107'),
  )
})

test('any message comes back as it went', () => {
  const cid = fc.uint8Array({ maxLength: 128 }).map(binaryText)
  const kind = fc.constantFrom('block', 'have', 'cancel')
  const messages = fc.record({
    wants: fc.array(fc.record({ cid, kind, priority: fc.nat(), sendDontHave: fc.boolean() })),
    isFull: fc.boolean(),
    blocks: fc.array(fc.record({ prefix: cid, data: fc.uint8Array({ maxLength: 300, size: 'max' }) })),
    presences: fc.array(fc.record({ cid, isHeld: fc.boolean() })),
  })
  fc.assert(
    fc.property(messages, (message) => void expect(decodeMessage(bodyOf(message))).toEqual(message)),
    { seed: 1, numRuns: 50 },
  )
})

test('absent fields take their defaults, unknown ones are skipped, and a negative priority is the lowest', () => {
  const { wants, blocks } = decodeMessage(
    hex('0a15 0a03 0a0161 0a0e 0a0162 10ffffffffffffffffff01  2805 1a00 7d00000000'),
  )
  expect(wants).toEqual(['a', 'b'].map((cid) => ({ cid, priority: 0, kind: 'block', sendDontHave: false })))
  expect(blocks.map(({ data }) => data.length)).toEqual([0])
})

test('a message that is cut short is refused, and one of a million entries is cut down', () => {
  expect(() => decodeMessage(hex('1a09 0a04015512'))).toThrow(refusal('PROTOCOL_ERROR', 'not protobuf'))
  expect(decodeMessage(Buffer.alloc(2_000_000, hex('2200'))).presences).toHaveLength(8192)
})

test('both versions of a CID have one digest, and a prefix that says which', () => {
  const v0 = CID.parse('QmbFMke1KXqnYyBBWxB74N4c5SBnJMVAiMNRcGu6x1AwQH')
  const texts = [v0, v0.toV1()].map(({ bytes }) => binaryText(bytes))
  expect(texts.map(digestIn)).toEqual(Array(2).fill(binaryText(v0.multihash.digest)))
  expect(texts.map(prefixOf)).toEqual(['\x00\x70\x12\x20', '\x01\x70\x12\x20'])
  expect(['', texts[0].slice(1), texts[1].replace('\x12', '\x1e')].map(digestIn)).toEqual(Array(3).fill(undefined))
})
