import { multiaddr } from '@multiformats/multiaddr'
import { expect, it } from 'vitest'
import { binaryText, decodeMessage, encodeMessage, prefixOf } from '../../dist/bitswap/message.js'
import { ManifestCollector } from '../../dist/dag/collect.js'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'
import { addon } from '../../dist/kernels/addon.js'
import * as ticketModule from '../../dist/session/ticket.js'
import { atOnce } from '../../dist/slices.js'
import { build } from '../dag/models.js'
import { normalFloats, nudged } from '../support/floats.js'
import { tensorFile } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import { hex, Samples, unhex } from './guard.js'

const tickets = { ...ticketModule }
const samples = new Samples('wire')
const { manifest } = build({ 'config.json': Buffer.from('{}'), 'unet/model.safetensors': tensorFile({ a: 5, b: 9 }) })
const key = (seed) => new Uint8Array(seededBytes(32, seed))

/** Bytes are spelled `0x…`. */
const spelled = (value) =>
  JSON.parse(
    JSON.stringify(value, function (name, item) {
      return this[name] instanceof Uint8Array ? `0x${hex(this[name])}` : item
    }),
  )

const peers = [
  { id: '12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA', addresses: [multiaddr('/ip4/192.0.2.1/tcp/7447')] },
]
const terms = { secret: key(1), minWorkers: 3, onFailure: 'throw' }
const TICKETS = [
  ['a model', '', { root: manifest.root, secret: key(1), peers }],
  ['a public model', '', { root: manifest.root, secret: new Uint8Array(32), peers }],
  ['a group', 'Group', { ...terms, peers, etcd: [] }],
  ['a group on etcd', 'Group', { ...terms, onFailure: 'continue', peers: [], etcd: ['http://192.0.2.1:2379'] }],
  ['a channel', 'Channel', { secret: key(1), publicKey: key(2), peers }],
]

it('reads and writes every kind of ticket', () => {
  const encoders = Object.keys(tickets).filter((name) => /^encode\w*Ticket$/.test(name))
  expect(new Set(TICKETS.map(([, kind]) => `encode${kind}Ticket`))).toEqual(new Set(encoders))
  for (const [name, kind, meaning] of TICKETS) {
    const text = samples.same(`ticket of ${name}`, tickets[`encode${kind}Ticket`](meaning))
    expect(spelled(tickets[`parse${kind}Ticket`](text))).toEqual(spelled(meaning))
  }
})

it('reads and writes runs, and the entries of a manifest', () => {
  const blocks = [0, 1, 2, 300, 7]
  expect(decodeRuns(unhex(samples.same('runs', hex(encodeRuns(blocks)))), 301)).toEqual(blocks)
  const today = { root: String(manifest.root), entries: [...manifest.entries()].map(({ bytes }) => hex(bytes)) }
  const collector = new ManifestCollector(manifest.root)
  for (const entry of samples.same('manifest', today).entries) collector.add(unhex(entry))
  expect(atOnce(collector.finish()).files.map(({ path }) => path)).toEqual(['config.json', 'unet/model.safetensors'])
})

// An encoder may improve, so these are only read.
it.each([
  ['BF16', 1, 2],
  ['F16', 2, 2],
  ['F32', 3, 4],
  ['F8_E4M3', 4, 1],
])('decodes coded %s weights, and a delta of them', (dtype, format, width) => {
  const room = new Uint8Array(8192)
  const base = normalFloats(dtype, 1024 / width, 1)
  const next = nudged(base, width, 0.05, 2)
  const sample = samples.get(`${dtype} weights`, {
    plain: hex(base),
    coded: hex(room.subarray(0, addon.encodeFloats(base, format, room))),
    next: hex(next),
    delta: hex(room.subarray(0, addon.encodeDelta(next, base, width, room))),
  })
  expect(sample.coded.length).toBeLessThan(sample.plain.length)
  const block = new Uint8Array(1024)
  expect([addon.decodeFloats(unhex(sample.coded), block), hex(block)]).toEqual([true, sample.plain])
  expect([addon.applyDelta(unhex(sample.delta), block), hex(block)]).toEqual([true, sample.next])
})

it('reads and writes a Bitswap message', () => {
  const cid = binaryText(manifest.root.bytes)
  const message = {
    wants: ['block', 'have', 'cancel'].map((kind) => ({ cid, priority: 9, kind, sendDontHave: true })),
    isFull: true,
    blocks: [{ prefix: prefixOf(cid), data: key(4) }],
    presences: [true, false].map((isHeld) => ({ cid, isHeld })),
  }
  const bytes = unhex(samples.same('Bitswap message', hex(Buffer.concat(encodeMessage(message)))))
  expect(spelled(decodeMessage(bytes.subarray(bytes.findIndex((byte) => byte < 128) + 1)))).toEqual(spelled(message))
})

it('has lost nothing that there is a sample of', () => expect(samples.unread()).toEqual([]))
