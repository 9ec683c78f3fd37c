// Peers on wires in memory, so that hundreds of them and their silences take no time.
import { expect, it, onTestFinished, vi } from 'vitest'
import '../../dist/promise-shim.js'
import { Consumer } from '../../dist/channel/consumer.js'
import { FOLLOWER_QUIET_MS, FollowerReports } from '../../dist/channel/follower-reports.js'
import { waitForFollowers } from '../../dist/channel/follower-wait.js'
import { FollowerMessage } from '../../dist/channel/wire.js'

class Wires {
  sentCount = 0
  #peers = []
  #inFlight = []

  peer(name, isPublishing = false) {
    const [reports, follower] = [new FollowerReports(name, 64), {}]
    const apply = (applied, pinnedTo = 0) =>
      reports.setOwn(false, new Map([[follower, { holds: [1], applied, pinnedTo }]]))
    if (isPublishing) reports.setOwn(true, new Map())
    this.#peers.push(reports)
    return { name, reports, apply }
  }

  connect(...peers) {
    const ends = peers.map((_, side) => ({
      heartbeat: { quietMs: 0, record: { address: `${peers[1 - side].name}:1` } },
      stream: {
        on: (_type, handlers) => Object.assign(ends[side], { handlers }),
        send: (type, message) => this.#inFlight.push([ends[1 - side], type.encode(message)]),
      },
    }))
    for (const [side, end] of ends.entries()) peers[side].reports.add(end, end.heartbeat)
    const cut = () => {
      for (const [side, end] of ends.entries()) peers[side].reports.remove(Object.assign(end, { handlers: undefined }))
    }
    return { ends, cut }
  }

  settle() {
    for (let round = 0; round < 100; round++) {
      const messages = this.#inFlight.splice(0)
      this.sentCount += messages.length
      for (const [{ handlers }, bytes] of messages)
        for (const [name, body] of Object.entries(FollowerMessage.decode(bytes))) handlers?.[name](body)
      for (const reports of this.#peers) reports.tick()
      if (this.#inFlight.length === 0) return
    }
    throw new Error('the peers never fall silent')
  }
}

const appliedAt = ({ reports }) => reports.all.map(({ id, applied }) => `${id.split('/')[0]} ${applied}`).sort()
const waitFor = ({ reports }, wait) =>
  waitForFollowers(reports, { until: 'applied', ...wait }, 9, new AbortController().signal)

it('counts 300 followers behind two others once each, for a few messages each', async () => {
  const wires = new Wires()
  const [publisher, gateways] = [wires.peer('p', true), [wires.peer('g'), wires.peer('h')]]
  const followers = Array.from({ length: 300 }, (_, index) => wires.peer(`f${index}`))
  for (const gateway of gateways) for (const other of [publisher, ...followers]) wires.connect(gateway, other)
  for (const follower of followers) follower.apply(1)
  wires.settle()
  expect(publisher.reports.all).toHaveLength(300)

  const before = wires.sentCount
  for (const follower of followers.slice(1)) follower.apply(2)
  wires.settle()
  expect(wires.sentCount - before).toBe(2 * 299 + 2)
  await expect(waitFor(publisher, { version: 2, timeoutMs: 0 })).rejects.toThrow(
    /^299 of 300 followers applied version 2 .*; f0\/\w{8} at f0:1 has applied 1 and holds 1; .*and 292 more/,
  )
  const waiting = waitFor(publisher, { version: 2 })
  followers[0].apply(2)
  wires.settle()
  await waiting
})

it('leaves no follower that has gone in a ring, also across a restart of the publisher', () => {
  const wires = new Wires()
  const [first, second] = [wires.peer('p', true), wires.peer('q', true)]
  const [a, b, c, d] = [...'abcd'].map((name) => wires.peer(name))
  const [toFirst, toLast] = [
    [first, a],
    [c, d],
    [a, b],
    [b, c],
    [c, a],
  ].map((pair) => wires.connect(...pair))
  for (const follower of [a, b, c, d]) follower.apply(3)
  wires.settle()
  expect(appliedAt(first)).toEqual(['a 3', 'b 3', 'c 3', 'd 3'])

  toFirst.cut()
  toLast.cut()
  a.apply(2)
  wires.settle()
  wires.connect(second, b)
  wires.connect(second, b)
  wires.settle()
  expect(appliedAt(second)).toEqual(['a 2', 'b 3', 'c 3'])
})

it('drops a silent follower until it is heard again, and finds another way for those behind it', () => {
  const wires = new Wires()
  const [publisher, a, b, c] = [wires.peer('p', true), ...[...'abc'].map((name) => wires.peer(name))]
  const [far, relay] = [wires.peer('far'), wires.peer('relay')]
  const toA = [publisher, far].map((other) => wires.connect(other, a).ends[0].heartbeat)
  for (const pair of [
    [publisher, b],
    [b, c],
    [c, relay],
    [relay, far],
  ])
    wires.connect(...pair)
  for (const follower of [a, far]) follower.apply(1)
  wires.settle()
  for (const heartbeat of toA) heartbeat.quietMs = FOLLOWER_QUIET_MS + 1
  wires.settle()
  expect(appliedAt(publisher)).toEqual(['far 1'])
  for (const heartbeat of toA) heartbeat.quietMs = 0
  wires.settle()
  expect(appliedAt(publisher)).toEqual(['a 1', 'far 1'])
})

it('waits by default for no follower that is pinned to an earlier version, but for at least one', async () => {
  const wires = new Wires()
  const [publisher, pinned, free] = [wires.peer('p', true), wires.peer('pinned'), wires.peer('free')]
  for (const follower of [pinned, free]) wires.connect(publisher, follower)
  pinned.apply(1, 1)
  wires.settle()
  await expect(waitFor(publisher, { version: 2, timeoutMs: 0 })).rejects.toThrow(/^0 of 1 .*pinned to 1/)
  const waiting = waitFor(publisher, { version: 2 })
  free.apply(2)
  free.reports.setOwn(false, new Map())
  wires.settle()
  await waiting
})

it('ignores malformed reports', () => {
  const wires = new Wires()
  const publisher = wires.peer('p', true)
  const { stream } = wires.connect(publisher, wires.peer('f')).ends[1]
  const sound = { id: 'f/01234567', serial: 1, address: '', holds: [1], applied: 1, pinnedTo: 0 }
  const faults = [{ id: 'a\nb' }, { address: '\x1b' }, { applied: Number.NaN }, { holds: Array(65).fill(1) }]
  const reports = [...faults.map((fault) => ({ ...sound, id: 'bad/01234567', ...fault })), sound]
  stream.send(FollowerMessage, { followerReports: { reports } })
  wires.settle()
  expect(appliedAt(publisher)).toEqual(['f 1'])
})

it('counts a consumer in another process as frozen while its calls stop', () => {
  vi.useFakeTimers()
  onTestFinished(() => vi.useRealTimers())
  const states = []
  const consumer = new Consumer(() => states.push(consumer.isFrozen))
  for (const quietMs of [FOLLOWER_QUIET_MS - 1, FOLLOWER_QUIET_MS - 1, FOLLOWER_QUIET_MS, 0]) {
    consumer.heard()
    vi.advanceTimersByTime(quietMs)
  }
  expect(states).toEqual([true, false])
})
