import { execFileSync } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { createServer as createTlsServer } from 'node:tls'
import { Worker } from 'node:worker_threads'
import { describe, expect, it, onTestFinished, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { dial, listen, pair, roundEnd } from '../support/lanes.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const NATIVE = ['addon', 'addon on a thread']
const KINDS = [...NATIVE, 'node:tls']
const PAIRS = KINDS.flatMap((dialler) => KINDS.map((acceptor) => [dialler, acceptor]))

function frameOf(bytes) {
  const frame = Buffer.from(bytes)
  frame.writeUInt32LE(frame.length)
  return frame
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

it("has the addon's lane under this Node", () => {
  expect(addon.Lane).toBeTypeOf('function')
})

describe.each(PAIRS)('from %s to %s', (dialler, acceptor) => {
  it('carries frames of every size both ways, and sends what is queued before it ends', async () => {
    const [near, far] = await pair(roundEnd(dialler), roundEnd(acceptor))
    await Promise.all([near.opened, far.opened])
    const lengths = [24, 16_384, 16_385, 278_527, 278_528, 278_529, 2 ** 20, ...Array(12).fill(200_000), 25]
    const frames = lengths.map((length, index) => frameOf(seededBytes(length, index)))
    const all = Buffer.concat(frames)
    await Promise.all(frames.map((frame) => new Promise((done) => far.socket.write([frame], done))))
    await vi.waitFor(() => expect(near.bytes().length).toBe(all.length), 30_000)
    near.socket.write([all.subarray(0, 3), all.subarray(3, 3), all.subarray(3, 70_000)], () => {})
    near.socket.write([all.subarray(70_000)], () => {})
    near.socket.end()
    expect(await Promise.all([far.closed, near.closed])).toEqual([undefined, undefined])
    expect([near.bytes().equals(all), far.bytes().equals(all)]).toEqual([true, true])
    expect([near.lent.size, far.lent.size]).toEqual([0, 0])
  })

  it('opens at neither end under another key', async () => {
    for (const end of await pair(roundEnd(dialler), roundEnd(acceptor), { key: randomBytes(32) })) {
      await end.closed
      expect(end.handler.open).not.toHaveBeenCalled()
    }
  })
})

describe.each(KINDS)('with %s', (kind) => {
  it('shows nothing on the way, and hands over no record that was changed there', async () => {
    const [sent, seen] = [Buffer.concat(Array(200).fill(frameOf(Buffer.alloc(1000, 'weights ')))), []]
    const flip = (bytes, passed) => {
      seen.push(bytes)
      if (passed <= 100_000 && 100_000 < passed + bytes.length) bytes[100_000 - passed] ^= 1
      return bytes
    }
    const [near, far] = await pair(roundEnd(kind), roundEnd(kind), { via: hop(flip) })
    await near.opened
    near.socket.write([sent], () => {})
    await far.closed
    // Anyone on the path can do this, so it is not held against the other end.
    expect(far.handler.closed.mock.calls[0][1]).toBe(false)
    expect(far.bytes().length).toBeLessThan(100_000)
    expect(far.bytes().equals(sent.subarray(0, far.bytes().length))).toBe(true)
    expect(Buffer.concat(seen).includes('weights')).toBe(false)
  })

  it('ends the writes of a lane that is destroyed', async () => {
    const [near] = await pair(roundEnd(kind), roundEnd(kind))
    await near.opened
    const done = vi.fn()
    const frames = Array(32).fill(frameOf(new Uint8Array(2 ** 20)))
    for (let count = 0; count < 2; count++) near.socket.write(frames, done)
    near.socket.destroy()
    near.socket.write(frames, done)
    await vi.waitFor(() => expect(done).toHaveBeenCalledTimes(3), 30_000)
  })

  it('names the error of a port that is closed', async () => {
    const [server, end] = [createServer(), roundEnd(kind)]
    const port = await listen(server)
    await once(server.close(), 'close')
    dial(end, port)
    expect(await end.closed).toBe('ECONNREFUSED')
  })

  it.each(['1', '0'])('refuses a certificate (NODE_TLS_REJECT_UNAUTHORIZED=%s)', async (setting) => {
    vi.stubEnv('NODE_TLS_REJECT_UNAUTHORIZED', setting)
    onTestFinished(() => vi.unstubAllEnvs())
    const pem = join(scratch(), 'both.pem')
    const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1'.split(' ')
    execFileSync('openssl', [...request, '-keyout', pem, '-out', pem], { stdio: 'ignore' })
    const greet = (socket) => socket.on('error', () => {}).write(frameOf(Buffer.alloc(24)))
    const end = roundEnd(kind)
    dial(end, await listen(createTlsServer({ key: readFileSync(pem), cert: readFileSync(pem) }, greet)))
    expect(await end.closed).toMatch(/certificate verify failed|SELF_SIGNED_CERT|did not use the key/)
    expect(end.handler.open).not.toHaveBeenCalled()
    expect(end.bytes().length).toBe(0)
  })
})

describe.each(NATIVE)('the frame loop of the %s', (kind) => {
  it.each([23, 2 ** 20 + 1])(
    'delivers what came before a frame of %i bytes, and calls that a violation',
    async (length) => {
      const [near, far] = await pair(roundEnd(kind), roundEnd(kind))
      await near.opened
      const good = frameOf(seededBytes(100, 1))
      near.socket.write([good, frameOf(new Uint8Array(length))], () => {})
      await far.closed
      const problem = `a frame has ${length.toLocaleString('en')} bytes, and the limits are 24 and 1,048,576`
      expect(far.handler.closed.mock.calls).toEqual([[problem, true]])
      expect(far.bytes()).toEqual(good)
    },
  )

  it('calls nothing but `closed` once a handler has destroyed its lane', async () => {
    const [near, far] = [roundEnd(kind), roundEnd(kind)]
    const { frame } = far.handler.sink
    far.handler.sink.frame = (given) => [frame(given), far.socket.destroy()]
    await pair(near, far)
    await near.opened
    near.socket.write(Array(50).fill(frameOf(seededBytes(20_000, 1))), () => {})
    await far.closed
    expect([far.bytes().length, far.lent.size]).toEqual([20_000, 0])
  })

  it('lets its worker be stopped at any moment of a transfer', async () => {
    const url = new URL('../support/busy-lanes.js', import.meta.url)
    for (const frames of [0, 1, 20, 60]) {
      const worker = new Worker(url, { workerData: { kind: roundEnd(kind).handler.kind, frames } })
      await once(worker, 'message')
      expect(await worker.terminate()).toBe(1)
    }
  })
})
