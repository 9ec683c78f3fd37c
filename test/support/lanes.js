// Pairs of lanes on loopback, with the addon's frame loop or with node:tls at either end.
import '../../dist/promise-shim.js'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { createServer } from 'node:net'
import { onTestFinished, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { descriptorOf } from '../../dist/lane/socket.js'
import * as native from '../../dist/lane/tls.js'

vi.resetModules()
vi.doMock('../../dist/kernels/addon.js', () => ({ addon: undefined }))
const portable = await import('../../dist/lane/tls.js')
vi.doUnmock('../../dist/kernels/addon.js')

const [SEED, IDENTITY] = [randomBytes(32), 'lane-test']
const moduleOf = (tls) => (tls === 'node:tls' ? portable : native)

export async function listen(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => server.close())
  return server.address().port
}

/** An end is its `tls`, which is `node:tls` or else the addon's, and its `handler`. */
export function dial({ tls, handler }, port, key = native.laneKey(SEED, IDENTITY)) {
  const socket = moduleOf(tls).dialLane(
    { host: '127.0.0.1', port, identity: IDENTITY, key, connectMs: 10_000 },
    handler,
  )
  onTestFinished(() => socket.destroy())
  return socket
}

/** Resolves to the two ends, each with its `socket`. `via` puts a hop in front of the acceptor's port. */
export async function pair(near, far, { key, via = (port) => port } = {}) {
  const server = createServer()
  near.socket = dial(near, await via(await listen(server)), key)
  const [tcp] = await once(server, 'connection')
  const [hello] = await once(tcp, 'data')
  const fd = addon.duplicateDescriptor(descriptorOf(tcp))
  tcp.destroy()
  far.socket = moduleOf(far.tls).adoptLane({ fd, hello, identity: IDENTITY }, SEED, far.handler)
  onTestFinished(() => far.socket.destroy())
  return [near, far]
}

/** An end that keeps all that it gets, as a group's frames. With `addon on a thread`, a native thread runs it. */
export function roundEnd(tls) {
  const [opened, closed, pieces, lent] = [Promise.withResolvers(), Promise.withResolvers(), [], new Set()]
  const push = (bytes) => pieces.push(Buffer.from(bytes))
  const sink = {
    take(length) {
      const frame = { bytes: Buffer.allocUnsafeSlow(length) }
      lent.add(frame)
      return frame
    },
    frame: (frame) => lent.delete(frame) && push(frame.bytes),
    drop: (frame) => lent.delete(frame),
    heard: () => {},
  }
  const handler = {
    kind: tls === 'addon on a thread' ? 'roundsOnThread' : 'rounds',
    sink,
    open: vi.fn(opened.resolve),
    push,
    closed: vi.fn(closed.resolve),
  }
  return { tls, handler, lent, opened: opened.promise, closed: closed.promise, bytes: () => Buffer.concat(pieces) }
}
