import { multiaddr } from '@multiformats/multiaddr'
import { expect, it } from 'vitest'
import { DhtRecords } from '../../dist/host/dht-records.js'
import { UnadmittedConnections } from '../../dist/host/unadmitted-connections.js'
import { FairShare } from '../../dist/lane/fair-share.js'
import { limitLog } from '../../dist/limit-log.js'

function logged() {
  const lines = []
  return [lines, limitLog((line) => lines.push(line))]
}

it("evicts an owner's own oldest at its share, and the fullest owner's when all is taken", () => {
  const evicted = []
  const share = new FairShare({ each: 3, all: 5 }, (...what) => evicted.push(what))
  for (const item of ['b1', 'a1', 'a2', 'a3', 'a1', 'a4', 'b2', 'c1']) share.add(item[0], item)
  share.delete('b', 'b1')
  share.add('d', 'd1')
  expect(evicted).toEqual([
    ['a2', 'each'],
    ['a3', 'all'],
  ])
})

it('counts a connection as a stranger until it has a session, and again afterwards', async () => {
  const [lines, tell] = logged()
  const [unadmitted, aborted] = [new UnadmittedConnections(tell), []]
  const connect = (host) => {
    const socket = Object.assign(new EventTarget(), { status: 'open', timeline: {}, abort: () => aborted.push(socket) })
    unadmitted.accepted(Object.assign(socket, { remoteAddr: multiaddr(`/ip4/127.0.0.${host}/tcp/1`) }))
    return socket
  }
  const [member, closed] = [connect(1), connect(1)]
  let end
  const gone = new Promise((resolve) => (end = resolve))
  unadmitted.admitted({ timeline: member.timeline }, gone)
  closed.dispatchEvent(new Event('close'))
  const flood = Array.from({ length: 4096 }, (_, index) => connect(1 + (index % 4)))
  expect(aborted).toHaveLength(0)
  connect(5)
  expect(lines).toEqual([
    'the limit of 4,096 unauthenticated connections is reached; the oldest from 127.0.0.1 is closed',
  ])
  end()
  await gone
  expect(aborted.map((socket) => flood.indexOf(socket))).toEqual([0, 1])
  expect(lines).toHaveLength(1)
})

it("keeps only so many DHT records, and a flood takes neither ours nor a modest peer's", () => {
  const [lines, tell] = logged()
  const records = new DhtRecords('self', tell)
  const provide = (id, count) => {
    for (let index = 0; index < count; index++) records.put(`/dht/provider/c${index}/${id}`, new Uint8Array())
  }
  const count = (prefix) => [...records.query({ prefix: `/dht/provider${prefix}` })].length
  provide('self', 5000)
  provide('modest', 1)
  provide('flood', 4096)
  expect([count('/c0'), lines]).toEqual([3, []])
  provide('flood', 4097)
  for (let peer = 0; peer < 15; peer++) provide(`flood${peer}`, 4096)
  expect(count('')).toBe(5000 + 65_536)
  expect([...records.query({ prefix: '/dht/provider/c0' })].map(({ key }) => key)).toContain('/dht/provider/c0/modest')
  expect(lines.join()).toMatch(/of 4,096 DHT records from one peer.*of 65,536 DHT records is/)
  for (const key of ['/dht/record/abc', `/dht/provider/${'c'.repeat(129)}/flood`])
    expect(() => records.put(key, new Uint8Array())).toThrow('only provider records')
})
