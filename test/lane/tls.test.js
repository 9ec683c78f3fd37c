import '../../dist/promise-shim.js'
import { execFileSync } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { createServer as createTlsServer } from 'node:tls'
import { describe, expect, it, onTestFinished, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { descriptorOf } from '../../dist/lane/socket.js'
import * as native from '../../dist/lane/tls.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const { TlsEngine } = addon
vi.resetModules()
vi.doMock('../../dist/kernels/addon.js', () => ({ addon: undefined }))
const KINDS = { addon: native, 'node:tls': await import('../../dist/lane/tls.js') }
const PAIRS = Object.keys(KINDS).flatMap((dialler) => Object.keys(KINDS).map((acceptor) => [dialler, acceptor]))
const [SEED, IDENTITY] = [randomBytes(32), 'lane-test']

/** Takes bytes in spaces that end anywhere in a record. */
function recorder() {
  const [opened, closed, pieces] = [Promise.withResolvers(), Promise.withResolvers(), []]
  const spaces = [1, 16_383, 16_384, 16_385, 700_001, 7].map((length) => new Uint8Array(length))
  const open = vi.fn(opened.resolve)
  const space = () => spaces[pieces.length % spaces.length]
  const handler = { open, space, push: (bytes) => pieces.push(Buffer.from(bytes)), closed: closed.resolve }
  return { handler, opened: opened.promise, closed: closed.promise, bytes: () => Buffer.concat(pieces) }
}

async function listen(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => server.close())
  return server.address().port
}

function dial(kind, port, key = native.laneKey(SEED, IDENTITY)) {
  const end = recorder()
  const address = { host: '127.0.0.1', port, identity: IDENTITY, key, connectMs: 10_000 }
  const socket = KINDS[kind].dialLane(address, end.handler)
  onTestFinished(() => socket.destroy())
  return { ...end, socket }
}

async function pair(dialler, acceptor, { key, via = (port) => port } = {}) {
  const server = createServer()
  const near = dial(dialler, await via(await listen(server)), key)
  const [tcp] = await once(server, 'connection')
  const [hello] = await once(tcp, 'data')
  const fd = addon.duplicateDescriptor(descriptorOf(tcp))
  tcp.destroy()
  const far = recorder()
  const socket = KINDS[acceptor].adoptLane({ fd, hello, identity: IDENTITY }, SEED, far.handler)
  onTestFinished(() => socket.destroy())
  return [near, { ...far, socket }]
}

/** A hop that passes what the dialler sends through `change`, with the count of the bytes before it. */
function hop(change) {
  return (port) =>
    listen(
      createServer((near) => {
        const far = connect(port, '127.0.0.1')
        let passed = 0
        near.on('data', (bytes) => {
          far.write(change(bytes, passed))
          passed += bytes.length
        })
        far.pipe(near)
        for (const end of [near, far]) end.on('error', () => {}).on('close', () => [near.destroy(), far.end()])
      }),
    )
}

it("has the addon's TLS under this Node", () => {
  expect(TlsEngine).toBeTypeOf('function')
})

describe.each(PAIRS)('from %s to %s', (dialler, acceptor) => {
  it('carries writes of every size both ways, and sends what is queued before it ends', async () => {
    const [near, far] = await pair(dialler, acceptor)
    await Promise.all([near.opened, far.opened])
    const writes = [1, 16_384, 0, 262_143, 262_144, 262_145, 3_000_000].map((length) => seededBytes(length, length))
    const all = Buffer.concat(writes)
    await Promise.all(writes.map((bytes) => new Promise((done) => far.socket.write(bytes, done))))
    await vi.waitFor(() => expect(near.bytes().length).toBe(all.length), 30_000)
    for (const bytes of writes) near.socket.write(bytes, () => {})
    near.socket.end()
    expect(await far.closed).toBeUndefined()
    expect([near.bytes().equals(all), far.bytes().equals(all)]).toEqual([true, true])
  })

  it('opens at neither end under another key', async () => {
    for (const end of await pair(dialler, acceptor, { key: randomBytes(32) })) {
      await end.closed
      expect(end.handler.open).not.toHaveBeenCalled()
    }
  })
})

describe.each(Object.keys(KINDS))('with %s', (kind) => {
  it('shows nothing on the way, and hands over no record that was changed there', async () => {
    const [sent, seen] = [Buffer.alloc(200_000, 'weights '), []]
    const flip = (bytes, passed) => {
      seen.push(bytes)
      if (passed <= 100_000 && 100_000 < passed + bytes.length) bytes[100_000 - passed] ^= 1
      return bytes
    }
    const [near, far] = await pair(kind, kind, { via: hop(flip) })
    await near.opened
    near.socket.write(sent, () => {})
    await far.closed
    expect(far.bytes().length).toBeLessThan(100_000)
    expect(far.bytes().equals(sent.subarray(0, far.bytes().length))).toBe(true)
    expect(Buffer.concat(seen).includes('weights')).toBe(false)
  })

  it('ends the writes of a lane that is destroyed', async () => {
    const [near] = await pair(kind, kind)
    await near.opened
    const done = vi.fn()
    for (let count = 0; count < 2; count++) near.socket.write(new Uint8Array(32 << 20), done)
    near.socket.destroy()
    near.socket.write(new Uint8Array(1), done)
    await vi.waitFor(() => expect(done).toHaveBeenCalledTimes(3), 30_000)
  })

  it.each(['1', '0'])('refuses a certificate (NODE_TLS_REJECT_UNAUTHORIZED=%s)', async (setting) => {
    vi.stubEnv('NODE_TLS_REJECT_UNAUTHORIZED', setting)
    onTestFinished(() => vi.unstubAllEnvs())
    const pem = join(scratch(), 'both.pem')
    const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1'.split(' ')
    execFileSync('openssl', [...request, '-keyout', pem, '-out', pem], { stdio: 'ignore' })
    const greet = (socket) => socket.on('error', () => {}).write('hello')
    const end = dial(kind, await listen(createTlsServer({ key: readFileSync(pem), cert: readFileSync(pem) }, greet)))
    expect(await end.closed).toMatch(/certificate verify failed|SELF_SIGNED_CERT|did not use the key/)
    expect(end.handler.open).not.toHaveBeenCalled()
    expect(end.bytes().length).toBe(0)
  })
})

describe("the addon's TLS", () => {
  const engine = (isServer) => new TlsEngine(isServer, Buffer.from(IDENTITY), SEED)

  it('takes and gives no data before its handshake, or after an error', () => {
    const [early, room] = [engine(false), new Uint8Array(16_384)]
    expect(() => early.encrypt(new Uint8Array(1), room)).toThrow('the handshake has not ended')
    expect(() => early.handshake(room)).toThrow('is closed')
    expect(() => engine(true).decrypt(room, room)).toThrow('the handshake has not ended')
    expect(() => engine(true).handshake(Buffer.from('GET / HTTP/1.1\r\n\r\n'))).toThrow('TLS failed')
  })

  it('refuses too little room', () => {
    expect(() => engine(false).encrypt(new Uint8Array(16_384), new Uint8Array(16_384))).toThrow(
      /toSend needs \d+ bytes/,
    )
  })
})
