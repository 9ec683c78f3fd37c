import { multiaddr } from '@multiformats/multiaddr'
import { CID } from 'multiformats/cid'
import { describe, expect, it } from 'vitest'
import { parseAddress } from '../../dist/host/address.js'
import { deriveKey, proofOf } from '../../dist/session/secrets.js'
import { encodeTicket, parseTicket } from '../../dist/session/ticket.js'

const ROOT = 'bafybeichrpnshsc4xdggrbtmbf4l5b2mhnrkvxieg73xe5s5nnbk6575wu'
const CONTENTS = {
  root: CID.parse(ROOT),
  secret: new Uint8Array(32).fill(7),
  peers: [
    { id: '12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA', addresses: [multiaddr('/ip4/127.0.0.1/tcp/7447')] },
  ],
}
const TICKET =
  'tswap1biqaobyha4dqobyha4dqobyha4dqobyha4dqobyha4dqobyha4dqobysgifcmabebaareibp7i22thj2ht53c65xyhofkynrrkg4zjg7hdogcpvilhbx5mjtnmjaqbd7aaaacbq5c4ncialqciqepc63epefzogmncdgyclyx2duyo3cvloqin7xoj3f222cv5373nk7r4wuc'
const badTicket = (message) => expect.objectContaining({ code: 'BAD_TICKET', message: expect.stringMatching(message) })

describe('a ticket', () => {
  it('keeps its form for ever', () => {
    expect(encodeTicket(CONTENTS)).toBe(TICKET)
    expect(encodeTicket(parseTicket(TICKET))).toBe(TICKET)
  })

  it('keeps its proof for ever', () => {
    const proof = proofOf(deriveKey(CONTENTS.secret, 'proof', CONTENTS.root.bytes), 'dialer', 'A', 'B')
    expect(proof.toString('hex')).toBe('0d3463357c67a9b4cc91443bbab70543fffb32cb3f514cc190afd642c93d4deb')
  })

  it.each([
    ['quotes', `"${TICKET}"\n`],
    ['curly quotes', `“${TICKET}”`],
    ['a byte-order mark and CRLF', `\uFEFF${TICKET}\r\n`],
    ['a line wrap', `${TICKET.slice(0, 72)}\n  ${TICKET.slice(72)}`],
    ['capitals', TICKET.toUpperCase()],
  ])('survives %s', (_, text) => {
    expect(encodeTicket(parseTicket(text))).toBe(TICKET)
  })

  it('is refused with any one character changed or any end cut off, without being shown', () => {
    for (let at = 0; at < TICKET.length; at++) {
      const mistyped = TICKET.slice(0, at) + (TICKET[at] === 'q' ? 'a' : 'q') + TICKET.slice(at + 1)
      for (const text of [mistyped, TICKET.slice(0, at)])
        expect(() => parseTicket(text)).toThrow(badTicket(/^(?!.*[a-z2-7]{20})/))
    }
    expect(() => parseTicket(`${TICKET.slice(0, 20)}0${TICKET.slice(21)}`)).toThrow(
      badTicket(/character 21 cannot be '0'/),
    )
    expect(() => parseTicket(TICKET.slice(0, -8))).toThrow(badTicket(/mistyped or cut short/))
  })

  it('can be a bare root, which has no secret', () => {
    expect(parseTicket(ROOT)).toEqual({ root: CONTENTS.root, secret: undefined, peers: [] })
  })
})

describe('an address', () => {
  it.each([
    ['10.0.0.1:7447', '/ip4/10.0.0.1/tcp/7447'],
    ['[::1]:80', '/ip6/::1/tcp/80'],
    ['gpu-1.local:1', '/dns/gpu-1.local/tcp/1'],
    ['/ip4/127.0.0.1/tcp/0', '/ip4/127.0.0.1/tcp/0'],
  ])('%s is %s', (text, expected) => {
    expect(parseAddress(text, 'peer').toString()).toBe(expected)
  })

  it.each(['gpu-1', '10.0.0.1:70000', 'http://a:1', '/ip4/10.0.0.1/udp/1', ''])('"%s" is refused by name', (text) => {
    expect(() => parseAddress(text, 'peer')).toThrow(`peer '${text}' is not an address`)
  })
})
