import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import { inspect } from 'node:util'
import { describe, expect, it } from 'vitest'
import { TensorSwapError } from '../dist/errors.js'
import { loggable, printable } from '../dist/printable.js'
import { encodeChannelTicket, encodeGroupTicket, encodeTicket, parseTicket } from '../dist/session/ticket.js'
import { parseRecord } from '../dist/store/record.js'
import { raw } from './dag/forge.js'
import { folderOf } from './support/folders.js'
import { HOSTILE, RAW_MARK } from './support/hostile.js'
import { startPeer } from './support/peers.js'
import { scratch } from './support/scratch.js'

const [secret, root] = [randomBytes(32), raw('x').cid]
const TICKETS = [
  encodeTicket({ root, secret, peers: [] }),
  encodeGroupTicket({ secret, peers: [], minWorkers: 2, etcd: [] }),
  encodeChannelTicket({ secret, publicKey: randomBytes(32), peers: [] }),
]
const deeply = (value) => inspect(value, { depth: 8, showHidden: true })

describe('a name', () => {
  it('stays text in an error and its cause, and keeps its value in JSON', () => {
    const error = new TensorSwapError('NOT_FOUND', `no ${HOSTILE}`, { cause: new Error(HOSTILE) })
    expect(deeply(error)).not.toMatch(RAW_MARK)
    expect(error.message).toContain('\\u001b[2J\\u000d\\u000a')
    expect(JSON.parse(printable(JSON.stringify(HOSTILE)))).toBe(HOSTILE)
  })

  it.each([
    `${root} ${root.multihash.digest.toString('hex')}`,
    'hf://org/name@main',
    'http://[::1]:2379',
    '权重 "a"\\b',
  ])('is left as it is: %s', (text) => expect(loggable(text)).toBe(text))
})

describe('a secret', () => {
  it.each([
    ['as it is', (ticket) => ticket],
    ['in capitals', (ticket) => ticket.toUpperCase()],
    ['with a mistyped prefix', (ticket) => `tsawp1${ticket.slice(6)}`],
    ['with a stray mark', (ticket) => `${ticket.slice(0, 20)}-${ticket.slice(20)}`],
    ['wrapped', (ticket) => ticket.replace(/.{30}/g, '$&\r\n')],
    ['cut short', (ticket) => ticket.slice(0, 50)],
  ])('is taken out of a message, in a ticket %s', (_, mangle) => {
    for (const ticket of TICKETS)
      expect(loggable(`cannot read '${mangle(ticket)}'`).toLowerCase()).not.toContain(ticket.slice(32, 44))
  })

  it.each([
    `tskey1${'a1'.repeat(32)}`,
    `hf_${'a1'.repeat(17)}`,
    'https://root:a1a1/@x@etcd:2379',
    'root:a1a1@etcd:2379',
  ])('is taken out of a message: %s', (text) =>
    expect(loggable(`bad ${text}`)).toMatch(/^bad (https:\/\/)?<secret>(@etcd:2379)?$/),
  )

  it('is not quoted from a damaged file', () => {
    expect(() => parseRecord('{"key": a1a1a1a1}', 'f')).toThrow(/^f is damaged: it is not JSON$/)
  })

  it('shows in no object or error of the library', async () => {
    const [peer, dir] = [await startPeer(), folderOf({ a: 'a' })]
    const results = [await peer.share(dir), await peer.createGroup({ minWorkers: 1 }), await peer.publish('c', dir)]
    const [{ ticket }, group, channel] = results
    const model = await peer.open(ticket)
    const errors = await Promise.all(
      [
        peer.share(ticket),
        peer.open(`${ticket}a`),
        peer.joinGroup(ticket),
        peer.publish(ticket, dir),
        peer.createGroup({ keyFile: join(dir, ticket) }),
        model.tensor(ticket),
        startPeer({ peers: [ticket] }),
      ].map((call) => call.then(expect.unreachable, (error) => error)),
    )
    const opened = [peer, model, await peer.joinGroup(group.ticket), peer.follow(channel.ticket, { dir: scratch() })]
    const shown = deeply([results, errors, opened])
    for (const result of results) expect(shown).not.toContain(result.ticket.slice(10, 40))
    expect(shown).not.toMatch(/Uint8Array|Buffer/)
    expect(String(parseTicket(JSON.parse(JSON.stringify(results[0])).ticket).root)).toBe(model.root)
  })
})
