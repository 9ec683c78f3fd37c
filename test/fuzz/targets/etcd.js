// The answers of etcd, from a stand-in on loopback. An input is a JSON list of `[path, status, ...messages]`.
import assert from 'node:assert/strict'
import { once } from 'node:events'
import { createServer } from 'node:http'
import { checkEtcd, etcdCoordinator } from '../../../dist/group/etcd/coordinator.js'
import { jsonwise } from '../mutate.js'
import { isCount, isText, json } from './samples.js'

const PASSWORD = 'not-to-be-shown'
const REFUSAL = { status: 400, body: json({ message: 'etcdserver: request is too large' }) }
const NOT_FOUND = '404 page not found'

const base64 = (text) => Buffer.from(text).toString('base64')
const header = (revision) => ({ cluster_id: '14841639068965178418', revision: `${revision}` })
const pair = (key, revision, version = 1, value = '') => ({
  key: base64(`g/${key}`),
  value: base64(value),
  mod_revision: `${revision}`,
  version: `${version}`,
})
const record = (revision, version) => pair('record', revision, version, `record ${version}`)
const range = (revision, ...kvs) => ['kv/range', 200, { header: header(revision), kvs }]
const watch = (...results) => ['watch', 200, ...results.map((result) => ({ result }))]
const LOGIN = ['auth/authenticate', 200, { token: 'a.1' }]
const GRANT = ['lease/grant', 200, { ID: '7587869412345678901', TTL: '2' }]
const PUT = ['kv/put', 200, { header: header(2) }]
const SEAT = pair('seats/a', 2)

const SEATS = [
  [
    ...[LOGIN, GRANT, PUT, range(3, SEAT, record(3, 1))],
    watch(
      { created: true },
      { events: [{ kv: pair('seats/b', 4) }, { kv: record(5, 2) }] },
      { events: [{ type: 'DELETE', kv: pair('seats/b', 6, 0) }, { kv: record(7, 3) }] },
    ),
  ],
  [
    ['auth/authenticate', 412, { message: 'etcdserver: authentication is not enabled', code: 9 }],
    ...[GRANT, ['kv/put', 400, { message: 'etcdserver: user name is empty', code: 3 }], LOGIN, PUT, range(2, SEAT)],
    watch({ canceled: true, cancel_reason: 'etcdserver: invalid auth token' }),
    ...[LOGIN, watch({ canceled: true, compact_revision: '8' }), range(9, SEAT, record(8, 1))],
    [...watch({ events: [{ kv: record(10, 2) }] }), { error: { message: 'etcdserver: permission denied' } }],
  ],
  [
    ...[LOGIN, GRANT, PUT, range(3, SEAT, record(3, 1)), ['kv/txn', 200, { header: header(4), succeeded: true }]],
    ...[['lease/keepalive', 200, { result: { TTL: '2' } }], range(3, record(3, 1)), watch({ created: true })],
  ],
]
const CHECKS = [
  [LOGIN, range(1)],
  [LOGIN, ['kv/range', 401, { message: 'etcdserver: invalid auth token' }], LOGIN, range(2, SEAT)],
  [LOGIN, ['kv/range', 404, NOT_FOUND], ['/version', 200, { etcdserver: '3.4.23' }], LOGIN, range(1)],
]

/** Undefined if the input is no list of answers. A message that is a string is sent as it is. */
function answersIn(bytes) {
  const lineOf = (message) => (isText(message) ? message : JSON.stringify(message))
  try {
    return JSON.parse(bytes).map(([path, status, ...messages]) => ({
      path,
      status: Number.isInteger(status) && status >= 200 && status < 600 ? status : 500,
      body: messages.map(lineOf).join('\n'),
    }))
  } catch {
    return undefined
  }
}

/**
 * Gives each request the first unused answer for its path, and when there is none a refusal, which ends the client.
 * Each input has a server of its own, so that a late request takes no answer from the next.
 */
async function withStandIn(bytes, use) {
  const answers = answersIn(bytes)
  if (answers === undefined) return false
  const isRenewed = answers.some(({ path }) => path === 'lease/keepalive')
  const server = createServer((request, response) => {
    const path = request.resume().url.replace('/v3/', '')
    const at = answers.findIndex((answer) => answer.path === path)
    // These run beside the seat's other requests, and must not end it before their answers have been read.
    if (at < 0 && (path === 'kv/txn' || (path === 'watch' && isRenewed))) return
    const { status, body } = at < 0 ? REFUSAL : answers.splice(at, 1)[0]
    response.writeHead(status).end(body)
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  try {
    return await use(`http://root:${PASSWORD}@127.0.0.1:${server.address().port}`)
  } finally {
    server.close().closeAllConnections()
  }
}

/** The client catches every error in order to try again, so a slip of its own shows only in its words. */
function checkWords(message) {
  assert(!message.includes(PASSWORD) && message.length < 1000, message)
  assert.doesNotMatch(message, /is not a function|Cannot read|Cannot convert|not iterable|call stack/)
}

/** What a seat is told until it is lost, which it is soon after the answers run out. */
function eventsOf(url) {
  return new Promise((resolve) => {
    const events = []
    const seat = etcdCoordinator(
      { urls: [url], prefix: 'g/', seat: 'a', timeoutMs: 2000 },
      {
        present: (seats) => events.push({ seats }),
        record: (version, text) => events.push({ version, text }) === 2 && seat.propose(version, 'next'),
        lost: (reason) => events.push({ reason }) && setImmediate(resolve, events),
      },
    )
  })
}

export const ETCD = {
  'etcd-seat': () => ({
    seeds: SEATS.map(json),
    mutate: jsonwise,
    cost: 40,
    read: (bytes) =>
      withStandIn(bytes, async (url) => {
        const events = await eventsOf(url)
        checkWords(events.pop().reason)
        assert(
          events.every((event) => !('reason' in event)),
          'an event follows the loss',
        )
        assert(events.length === 0 || 'seats' in events[0], 'a record comes before the presence')
        assert(events.every(({ seats = [] }) => seats.every(isText) && new Set(seats).size === seats.length))
        const records = events.filter((event) => 'version' in event)
        for (const [index, { version, text }] of records.entries())
          assert(isCount(version) && isText(text) && version > (records[index - 1]?.version ?? -1), 'a bad record')
        return records.length > 0
      }),
  }),
  'etcd-check': () => ({
    seeds: CHECKS.map(json),
    mutate: jsonwise,
    codes: ['REFUSED', 'UNREACHABLE'],
    cost: 4,
    read: (bytes) =>
      withStandIn(bytes, (url) =>
        checkEtcd([url], 10_000).catch((error) => {
          checkWords(error.message)
          // One seed is refused once, so that the answer that gives etcd's version is read too.
          if (error.code !== 'REFUSED') throw error
          return checkEtcd([url], 10_000)
        }),
      ),
  }),
}
