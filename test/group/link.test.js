import { once } from 'node:events'
import { createServer } from 'node:net'
import { setImmediate as turn } from 'node:timers/promises'
import { expect, it, onTestFinished, vi } from 'vitest'
import { compose, Kind, parseFrame } from '../../dist/collective/envelope.js'
import { FramePool, MAX_FRAME_BYTES } from '../../dist/collective/frame.js'
import { Link } from '../../dist/group/link.js'
import { encodeControl } from '../../dist/group/link-control.js'
import { seededRandom } from '../support/random.js'

const TIMEOUT_MS = 30_000
const RESET = 'the connection broke (ECONNRESET)'

function linkEnd(lanes = 1) {
  const end = { frames: new FramePool(), received: [], reasons: [], isOpen: false, isStalled: false, sentCount: 0 }
  const handler = {
    open: () => (end.isOpen = true),
    frame(frame) {
      end.received.push(parseFrame(frame).slice)
      frame.release()
    },
    stalled: (isStalled) => (end.isStalled = isStalled),
    wantsLanes: (count) => (end.wantedLanes = count),
    closed: (reason) => end.reasons.push(reason),
  }
  end.link = new Link(end.frames, TIMEOUT_MS, handler, { wanted: lanes, tick() {} })
  end.send = (bytes = 0) => end.link.send(compose(end.frames, { kind: Kind.chunk, slice: end.sentCount++ }, bytes))
  return end
}

/** A connection in memory. It carries `allowance` more bytes, and no write of over `maxWriteBytes` or any after one. */
function connect(ends, options) {
  const wire = { allowance: Number.POSITIVE_INFINITY, maxWriteBytes: Number.POSITIVE_INFINITY }
  wire.carriedBytes = 0
  wire.hold = () => (wire.held ??= [])
  wire.letGo = () => {
    for (const deliver of wire.held?.splice(0) ?? []) deliver()
    wire.held = undefined
  }
  const sides = ends.map(({ link }, side) => {
    const write = (pieces, done) => {
      const all = Buffer.concat(pieces)
      if (all.length > wire.maxWriteBytes) wire.allowance = 0
      const bytes = all.subarray(0, wire.allowance)
      wire.allowance -= bytes.length
      wire.carriedBytes += bytes.length
      const deliver = () => sides[1 - side].connection.push(bytes)
      if (wire.held) wire.held.push(deliver)
      else if (bytes.length > 0) queueMicrotask(deliver)
      queueMicrotask(done)
    }
    return link.connect({ write, end() {} }, options)
  })
  for (const { ping } of sides) ping()
  wire.cut = (reason) => {
    wire.allowance = 0
    wire.held = undefined
    for (const { connection } of sides) connection.close(reason)
  }
  return wire
}

async function pass(ends, ms) {
  for (let passed = 0; passed < ms; passed += 100) {
    for (const { link } of ends) link.tick(100)
    await turn()
  }
}

async function linked(options) {
  const ends = [linkEnd(), linkEnd()]
  const wire = connect(ends, options)
  await turn()
  return { ends, wire }
}

/** A link to a worker that acknowledges nothing. */
function stalled() {
  const end = linkEnd()
  return { ...end, connection: end.link.connect({ write: (_, done) => done(), end() {} }).connection }
}

it('ends at a frame that is over the limit, before it takes room for it', () => {
  const { frames, reasons, connection } = stalled()
  connection.push(new Uint8Array(Uint32Array.of(MAX_FRAME_BYTES + 1).buffer))
  expect(reasons).toEqual([expect.stringContaining('1,048,576')])
  // The one frame is that which tells the other end.
  expect(frames.peakBytes).toBe(256)
})

it('holds only so much for a worker that does not read', () => {
  const { frames, reasons, link } = stalled()
  for (let count = 0; count < 256; count++) link.send(frames.take(MAX_FRAME_BYTES))
  expect(reasons).toEqual([])
  link.send(frames.take(MAX_FRAME_BYTES))
  expect([reasons, frames.usedBytes]).toEqual([[expect.stringContaining('limit of 268,435,456 bytes')], 0])
})

it.each([1, 2, 3, 4])('delivers each frame once and in order, wherever connections break (seed %i)', async (seed) => {
  const [random, { ends, wire }] = [seededRandom(seed), await linked()]
  let wires = [wire]
  for (let outage = 0; outage < 30; outage++) {
    for (const one of wires) one.allowance = Math.floor(random() * 400_000)
    for (let count = 0; count < 80; count++) ends[count % 2].send(Math.floor(random() ** 4 * 50_000))
    await turn()
    for (const one of wires) one.allowance = 0
    if (random() < 0.5) for (const one of wires) one.cut(RESET)
    else await pass(ends, 3200)
    expect(ends.map(({ isStalled }) => isStalled)).toEqual([true, true])
    // Both ends may dial at once.
    wires = random() < 0.5 ? [connect(ends)] : [connect(ends), connect(ends)]
    await pass(ends, 300)
  }
  for (const { received, reasons, frames, isStalled } of ends) {
    expect(received).toEqual(Array.from({ length: 1200 }, (_, index) => index))
    expect([reasons, frames.usedBytes, isStalled]).toEqual([[], 0, false])
  }
})

it.each([
  ['goes silent', (wire) => (wire.allowance = 0)],
  ['is given up by this host', (wire) => wire.cut('the connection broke (ETIMEDOUT)')],
])('waits for the whole timeout when its connection %s', async (_, breakIt) => {
  const { ends, wire } = await linked()
  breakIt(wire)
  await pass(ends, TIMEOUT_MS)
  expect(ends[0].reasons).toEqual([])
  await pass(ends, 200)
  expect(ends[0].reasons).toEqual(['it has been silent for 30 s'])
})

it('ends when every new connection stalls on the same frame', async () => {
  const { ends, wire } = await linked()
  wire.maxWriteBytes = 1500
  ends[0].send(20_000)
  for (let count = 0; count < 10 && ends[0].reasons.length === 0; count++) {
    await pass(ends, 4000)
    if (ends[0].reasons.length === 0) connect(ends).maxWriteBytes = 1500
  }
  expect(ends[0].reasons).toEqual(['it has been silent for 30 s'])
})

it('after a reset, waits while the other port is open, and ends as soon as it refuses', async () => {
  const server = createServer()
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => server.close())
  const { ends, wire } = await linked({ listensAt: { host: '127.0.0.1', port: server.address().port } })
  const probes = []
  server.on('connection', (socket) => probes.push(socket))
  wire.cut(RESET)
  await vi.waitFor(() => expect(probes).toHaveLength(2), 10_000)
  await pass(ends, 10_000)
  expect(ends[0].reasons).toEqual([])
  server.close()
  for (const probe of probes) probe.destroy()
  await vi.waitFor(() => {
    for (const { link } of ends) link.tick(0)
    expect(ends.map(({ reasons }) => reasons)).toEqual([[RESET], [RESET]])
  }, 10_000)
})

it('after a reset, gives a peer that it cannot dial under two seconds to come back', async () => {
  const { ends, wire } = await linked()
  wire.cut(RESET)
  await pass(ends, 1400)
  expect(ends[0].reasons).toEqual([])
  await pass(ends, 500)
  expect(ends[0].reasons).toEqual([RESET])
})

it('ends at both ends, after its last frame, and cannot be resumed with a new one', async () => {
  const { ends } = await linked()
  ends[0].send()
  ends[0].link.close('it has left the group')
  await turn()
  expect([ends[1].received, ends[1].reasons]).toEqual([[0], ['the connection closed']])

  const { ends: others, wire } = await linked()
  others[0].send()
  await turn()
  wire.cut(RESET)
  const fresh = linkEnd()
  connect([fresh, others[1]])
  await turn()
  expect([fresh.isOpen, others[1].reasons]).toEqual([false, ['the connection closed']])
})

async function striped(lanes) {
  const ends = [linkEnd(lanes), linkEnd(lanes)]
  const wires = Array.from({ length: lanes }, () => connect(ends))
  await turn()
  return { ends, wires }
}

const upTo = (length) => Array.from({ length }, (_, index) => index)

it.each([1, 2, 3, 4])('keeps the order over lanes that lag and break (seed %i)', async (seed) => {
  const [random, { ends, wires }] = [seededRandom(seed), await striped(6)]
  for (let burst = 0; burst < 40; burst++) {
    for (const wire of wires) random() < 0.4 ? wire.hold() : wire.letGo()
    const doomed = Math.floor(random() * 2 * wires.length)
    if (doomed < wires.length) wires[doomed].allowance = Math.floor(random() * 60_000)
    for (let count = 0; count < 60; count++) ends[count % 2].send(Math.floor(random() ** 2 * 60_000))
    await turn()
    if (doomed >= wires.length) continue
    wires[doomed].cut(RESET)
    wires[doomed] = connect(ends)
    await turn()
  }
  for (const wire of wires) wire.letGo()
  await pass(ends, 300)
  for (const { received, reasons, frames } of ends)
    expect([received, reasons, frames.usedBytes]).toEqual([upTo(1200), [], 0])
})

it('spreads large frames evenly over equal lanes', async () => {
  const { ends, wires } = await striped(4)
  for (let count = 0; count < 40; count++) ends[0].send(100_000)
  await turn()
  expect(wires.map(({ carriedBytes }) => Math.round(carriedBytes / 100_000))).toEqual([10, 10, 10, 10])
})

it('sends only so far past a frame that is stuck on one lane', async () => {
  const { ends, wires } = await striped(2)
  wires[0].hold()
  for (let count = 0; count < 100; count++) ends[0].send(MAX_FRAME_BYTES - 24)
  await turn()
  expect(Math.round((wires[0].carriedBytes + wires[1].carriedBytes) / MAX_FRAME_BYTES)).toBe(64)
  wires[0].letGo()
  await pass(ends, 300)
  expect([ends[1].received, ends[1].reasons]).toEqual([upTo(100), []])
})

it('ends at frames that are further ahead than a sender may go', () => {
  const { frames, reasons, connection } = stalled()
  const control = (type, count) => encodeControl(frames, { type, count, timeoutMs: 0, sentAt: 0 })
  for (const frame of [control('ping', 0), control('skip', 8192), compose(frames, { kind: Kind.vote })])
    connection.push(Uint8Array.from(frame.bytes))
  expect(reasons).toEqual([expect.stringContaining('too far ahead')])
})

it('waits for the last frames when the end overtakes them on another lane', async () => {
  const { ends, wires } = await striped(2)
  wires[0].hold()
  for (let count = 0; count < 4; count++) ends[0].send(100_000)
  ends[0].link.close('it has left the group')
  await turn()
  expect(ends[1].reasons).toEqual([])
  wires[0].letGo()
  expect([ends[1].received, ends[1].reasons]).toEqual([upTo(4), ['the connection closed']])
})

it('asks both ends for the lanes that one of them lacks', async () => {
  const ends = [linkEnd(4), linkEnd(1)]
  connect(ends)
  await pass(ends, 300)
  expect(ends.map(({ wantedLanes }) => wantedLanes)).toEqual([3, 3])
})
