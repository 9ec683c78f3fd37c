// Inputs that once broke a target.
import { expect, it } from 'vitest'
import { badArgument } from '../../dist/arguments.js'
import { NO_GROUP } from '../../dist/collective/record/record.js'
import { parseTicket } from '../../dist/session/ticket.js'
import { TicketBody } from '../../dist/session/wire.js'
import { scratch } from '../support/scratch.js'
import { attempt } from './campaign.js'
import { json, MANIFEST, SECRET } from './targets/samples.js'
import { TARGETS } from './targets.js'

const HUGE = '9'.repeat(400)
const DEEP = '['.repeat(200) + ']'.repeat(200)
const ticketWith = (peer) => TicketBody.encode({ secret: SECRET, root: MANIFEST.root.bytes, peers: [peer] })
const seat = { seat: 'a', peerId: 'a', contact: '', budgetBytes: 1, wantsState: false, holdsFrom: {} }
const group = { ...NO_GROUP, isFormed: true, members: [seat] }

it.each([
  ['model-ticket', 'a long id', ticketWith({ id: Buffer.alloc(2000, 1), addresses: [] })],
  ['address', 'a long name', `/dns/${'a'.repeat(2000)}/tcp/1`],
  ['address', 'a mistyped id', '/ip6/::1/tcp/1/p2p/12D3Koo0/p2p-circuit'],
  ['size', 'infinity', HUGE],
  ['rate', 'infinity', HUGE],
  ['layers', 'infinity', `1-${HUGE}`],
  ['group-record', 'a seat that holds the state of no seat', json(group)],
  ['group-record', 'deep nesting', json({ ...group, members: [], more: JSON.parse(DEEP) })],
  ['journal', 'a null removal', json({ format: 1, remove: [null], rename: [], state: { root: 'a' } })],
  ['home-key', 'an object', json({ format: 1, key: { toString: 0 } })],
  ['folder-state', 'an object', json({ format: 1, root: { toString: 0 } })],
])('%s refuses %s', async (name, _, input) => {
  expect(await attempt(await TARGETS[name](scratch()), input)).toBe(false)
})

it('a lock that is not JSON is waited for like any other', async () => {
  expect(await attempt(TARGETS.lock(scratch()), '{"host"="other"}')).toBe(true)
})

it('a seat that etcd loses with the last message of a watch throws nothing', async () => {
  const target = TARGETS['etcd-seat']()
  const answers = JSON.parse(target.seeds[0]).filter(([path]) => path !== 'watch')
  const kv = { key: btoa('g/seats/a'), mod_revision: '4' }
  const watch = ['watch', 200, { result: { events: [{ type: 'DELETE', kv }] } }, '']
  expect(await attempt(target, json([...answers, watch]))).toBe(true)
})

it('a long word is not decoded as base58', () => {
  expect(() => parseTicket(`Q${'m'.repeat(1 << 20)}`)).toThrow(/neither a ticket/)
})

it('an argument that JSON cannot spell is still refused by name', () => {
  expect(badArgument('keep', 'an integer', 1n).message).toBe('keep must be an integer, not a value of type bigint')
})
