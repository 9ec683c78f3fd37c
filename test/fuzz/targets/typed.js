// What people type, and what clients of the mirror send.
import assert from 'node:assert/strict'
import { hash } from 'node:crypto'
import { posix } from 'node:path'
import { Readable } from 'node:stream'
import { base32 } from 'multiformats/bases/base32'
import { parseLayers, parseRate, parseSize, parseTime } from '../../../dist/cli/units.js'
import { checkPath } from '../../../dist/dag/names.js'
import { EinsumExpression } from '../../../dist/einsum/index.js'
import { contactAt, nameOf, parseAddress, portOf } from '../../../dist/host/address.js'
import { HttpRefusal } from '../../../dist/mirror/refusal.js'
import { pathsOf, rangeOf, routeOf } from '../../../dist/mirror/request.js'
import { parseHubName } from '../../../dist/origin/hub/name.js'
import { exactly } from '../../../dist/origin/pick.js'
import * as tickets from '../../../dist/session/ticket.js'
import { globMatcher } from '../../../dist/store/glob.js'
import { keyIn } from '../../../dist/store/home/key-file.js'
import { jsonwise, protowise, textwise } from '../mutate.js'
import { CONTACT, isCount, isText, json, MANIFEST, SECRET } from './samples.js'

const typed =
  (seeds, read, codes = ['BAD_ARGUMENT']) =>
  () => ({ seeds, mutate: textwise, codes, read: (bytes) => read(String(bytes)) })

const COMMON = { secret: SECRET, peers: [CONTACT] }
const MODEL_TICKET = tickets.encodeTicket({ ...COMMON, root: MANIFEST.root })

/** The input is the ticket's body, which is given a checksum that fits. */
const ticketBody = (ticket, parse, encode) => () => ({
  seeds: [base32.baseDecode(encode(ticket).slice(6)).subarray(0, -4)],
  mutate: protowise,
  codes: ['BAD_TICKET'],
  read(body) {
    const read = parse(
      `tswap1${base32.baseEncode(Buffer.concat([body, hash('sha256', body, 'buffer').subarray(0, 4)]))}`,
    )
    assert.equal(read.secret.length, 32)
    for (const { addresses } of read.peers) addresses.forEach(nameOf)
    assert.equal(encode(parse(encode(read))), encode(read))
  },
})

const request = (read) => async (text) => {
  try {
    return await read(text)
  } catch (error) {
    if (!(error instanceof HttpRefusal && error.status >= 400 && error.status < 500)) throw error
    assert.match(error.headers['x-error-message'], /^[ -~]*$/)
    return false
  }
}

const body = (type) =>
  request(async (text) => {
    const message = Object.assign(Readable.from([Buffer.from(text)]), { headers: { 'content-type': type } })
    assert((await pathsOf(message)).paths.every(isText))
  })

export const TYPED = {
  'ticket-text': typed(
    [MODEL_TICKET, `"${MODEL_TICKET.toUpperCase()}"\r\n`, `ipfs://${MANIFEST.root}`, `${MANIFEST.root.toV0()}`],
    (text) => {
      const ticket = tickets.parseTicket(text)
      if (ticket.secret) assert.equal(tickets.encodeTicket(ticket), MODEL_TICKET)
    },
    ['BAD_TICKET'],
  ),
  'model-ticket': ticketBody({ ...COMMON, root: MANIFEST.root }, tickets.parseTicket, tickets.encodeTicket),
  'group-ticket': ticketBody(
    { ...COMMON, minWorkers: 2, onFailure: 'throw', etcd: ['http://127.0.0.1:2379'] },
    tickets.parseGroupTicket,
    tickets.encodeGroupTicket,
  ),
  'channel-ticket': ticketBody(
    { ...COMMON, publicKey: SECRET },
    tickets.parseChannelTicket,
    tickets.encodeChannelTicket,
  ),
  key: () => ({
    seeds: [`tskey1${'0f'.repeat(32)}\n`, Buffer.from(`\ufefftskey1${'0f'.repeat(32)}\r\n`, 'utf16le')],
    mutate: textwise,
    read: (bytes) => keyIn(bytes) !== undefined && assert.equal(keyIn(bytes).length, 32),
  }),
  address: typed(['127.0.0.1:7447', '[::1]:0', 'a.test:1', `/ip6/::1/tcp/7447/p2p/${CONTACT.id}`], (text) => {
    const address = parseAddress(text, '--peer')
    assert(isCount(portOf(address)) && portOf(address) < 65_536)
    assert.equal(String(parseAddress(String(address), '--peer')), String(address))
    assert(contactAt(address).addresses[0].bytes.length > 0)
  }),
  size: typed(['512M', '1.5 GiB', '10kb'], (text) => assert(isCount(parseSize(text, '--size')))),
  rate: typed(['25MB/s', '200Mbit', '1.5g'], (text) => assert(isCount(parseRate(text, '--rate')))),
  time: typed(['90', '1m 30s', '.5h'], (text) => assert(parseTime(text, '--time') >= 1 && parseTime(text) < 2 ** 31)),
  layers: typed(['16-31', '7'], (text) => {
    const { first, last } = parseLayers(text)
    assert(isCount(first) && isCount(last) && first <= last)
  }),
  glob: typed(['*.safe?ensors', 'a/[!b-d]*[]x]', '*a*a*a*b'], (text) => {
    globMatcher(text)('a'.repeat(100))
    assert(globMatcher(exactly([text])[0])(text))
    assert(!globMatcher(exactly([text])[0])(`${text}x`))
  }),
  path: typed(
    ['a/b/model.safetensors', '.a/..b'],
    (text) => {
      checkPath(text)
      assert.equal(posix.resolve('/top', text), `/top/${text}`)
    },
    ['BAD_PATH'],
  ),
  'hub-name': typed(['hf://org/name', 'hf://gpt2@refs%2Fpr%2F1', 'hf://a/b.c/@v1.0'], (text) => {
    const { repo, revision } = parseHubName(text)
    assert.equal(posix.resolve('/top', repo, revision), `/top/${repo}/${revision}`)
  }),
  einsum: typed(
    ['ij,jk->ik', '...ab, b...', 'ii->', 'bhqd,bhkd,->bhqk'],
    (text) => {
      const expression = EinsumExpression.parse(text)
      assert.deepEqual(EinsumExpression.parse(String(expression)), expression)
      const shapeOf = (subscripts) => Array.from(subscripts.replace('...', ''), (index) => index.charCodeAt(0))
      assert.deepEqual(expression.outputShape(expression.inputs.map(shapeOf)), shapeOf(expression.output))
    },
    ['BAD_EXPRESSION'],
  ),
  'mirror-route': typed(
    ['/org/name/resolve/main/a%20b/c.json', '/api/models/gpt2/tree/refs%2Fpr%2F1/a?recursive=True', '/api/models/a/b'],
    request((text) => assert.match(routeOf(text).repo, /^\w[\w.-]*(\/\w[\w.-]*)?$/)),
  ),
  'mirror-range': typed(
    ['bytes=0-99', 'bytes=-5', 'bytes=990-'],
    request((range) => {
      const [start, end] = rangeOf({ headers: { range } }, 1000, 'etag') ?? []
      return start !== undefined && assert(isCount(start) && isCount(end) && start < end && end <= 1000)
    }),
  ),
  'mirror-form': typed(['paths=a&paths=b%2Fc&expand=True'], body('application/x-www-form-urlencoded')),
  'mirror-json': () => ({
    ...typed([json({ paths: ['a', 'b/c'], expand: true })], body('application/json'))(),
    mutate: jsonwise,
  }),
}
