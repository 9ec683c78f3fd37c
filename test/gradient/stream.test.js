import { once } from 'node:events'
import { connect, createServer } from 'node:net'
import { PassThrough, Readable, Writable } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { setImmediate } from 'node:timers/promises'
import { describe, expect, it, onTestFinished } from 'vitest'
import { GradientStreamSession } from '../../dist/gradient/index.js'
import { expectSameBits, failure, framed, randomValues } from './chunks.js'

const session = new GradientStreamSession('s', { chunkElements: 100 })
const values = randomValues(250)
const chunks = session.encode(values)
const wire = Buffer.concat(chunks.map(framed))

function* pieces(bytes, size) {
  for (let at = 0; at < bytes.length; at += size) yield bytes.subarray(at, at + size)
}

describe('streamTo', () => {
  it('writes each chunk under its header, and leaves the stream open and as it was', async () => {
    const stream = new PassThrough()
    const events = stream.eventNames()
    await session.streamTo(values, stream)
    expect(stream.eventNames()).toEqual(events)
    expect(await buffer(stream.end('.'))).toEqual(Buffer.concat([wire, Buffer.from('.')]))
  })

  it('writes no more while the stream is full', async () => {
    const callbacks = []
    const stream = new Writable({ highWaterMark: 1, write: (_, __, done) => callbacks.push(done) })
    const sent = session.streamTo(values, stream)
    for (const chunk of chunks) {
      await setImmediate()
      expect(stream.writableLength).toBe(framed(chunk).length)
      callbacks.pop()()
    }
    await sent
  })

  it('fails if the stream fails, closes or stalls, or on a signal', async () => {
    const stuck = () => new Writable({ write() {} })
    const fails = (stream, options, ...expected) =>
      expect(session.streamTo(values, stream, options)).rejects.toEqual(failure(...expected))
    const write = (_, __, done) => done(new Error('no room'))
    await fails(new Writable({ write }), {}, 'IO_ERROR', /no room/)
    await fails(
      new Writable({ write, destroy: (error, done) => setTimeout(done, 1, error) }),
      {},
      'IO_ERROR',
      /no room/,
    )
    await fails(stuck().end(), {}, 'CLOSED', /before it took all of 's'/)
    await fails(stuck(), { timeoutMs: 5 }, 'TIMEOUT', /took no more of 's'/)
    await fails(stuck(), { signal: AbortSignal.timeout(5) }, 'ABORTED', /aborted/)
    await fails({}, {}, 'BAD_ARGUMENT', /writable/)
    const doomed = stuck()
    await Promise.all([fails(doomed, {}, 'CLOSED', /closed/), doomed.destroy()])
  })
})

describe('receiveFrom', () => {
  it.each([
    [1, false],
    [777, false],
    [1e6, false],
    [5, true],
    [1e6, true],
  ])('leaves what follows unread, in pieces of %i with objectMode %s', async (size, objectMode) => {
    const bytes = Buffer.concat([wire, ...chunks.toReversed().map(framed), Buffer.from('rest')])
    const stream = Readable.from(pieces(bytes, size), { objectMode })
    expectSameBits(await session.receiveFrom(stream), values)
    expectSameBits(await session.receiveFrom(stream), values)
    expect(String(await buffer(stream))).toBe('rest')
  })

  it('takes gradients from a socket, large and empty, until it ends', async () => {
    const server = createServer().listen(0, '127.0.0.1')
    onTestFinished(() => server.close())
    await once(server, 'listening')
    const client = connect(server.address().port, '127.0.0.1')
    const [socket] = await once(server, 'connection')
    const { readableHighWaterMark } = socket
    const large = new GradientStreamSession('s', { chunkElements: 400_000 })
    const gradients = [1_000_000, 0, 1].map((count) => randomValues(count))
    const send = async () => {
      for (const gradient of gradients) await large.streamTo(gradient, client)
      client.end()
    }
    const sent = send()
    for (const gradient of gradients) expectSameBits(await session.receiveFrom(socket), gradient)
    await sent
    for (const _ of ['ending', 'ended']) {
      await expect(session.receiveFrom(socket)).rejects.toEqual(failure('END_OF_STREAM', /first byte/))
    }
    expect(socket.readableHighWaterMark).toBe(readableHighWaterMark)
  })

  it.each([
    ['ends at once', [], 'END_OF_STREAM', /before the first byte of 's'/],
    ['ends in a header', [wire.subarray(0, 9)], 'MISSING_CHUNK', /ended early, after 9 bytes/],
    ['ends between chunks', [framed(chunks[0])], 'MISSING_CHUNK', /without chunk 1 of 's'/],
    ['ends a byte short', [wire.subarray(0, -1)], 'MISSING_CHUNK', /without chunk 2 of 's'/],
    ['repeats a chunk', [0, 1, 1].map((index) => framed(chunks[index])), 'DUPLICATE_CHUNK', /chunk 1/],
    ['states 4 GiB', [framed({ ...chunks[0], length: 2 ** 32 - 1 })], 'LIMIT_EXCEEDED', /4,294,967,295 bytes/],
    ['is damaged', [framed({ ...chunks[2], checksum: 1 })], 'BAD_CHECKSUM', /chunk 2/],
    ['is zeros', [Buffer.alloc(64)], 'BAD_CHUNK', /gradient of 0 chunks/],
    ['is text', ['text'], 'BAD_ARGUMENT', /must give bytes/],
  ])('refuses a stream that %s', async (_, parts, code, pattern) => {
    await expect(session.receiveFrom(Readable.from(parts))).rejects.toEqual(failure(code, pattern))
  })

  it('fails if the stream fails, closes or stalls, or on a signal', async () => {
    const fails = async (options, act, ...expected) => {
      const stream = new PassThrough()
      stream.write(wire.subarray(0, 100))
      const failed = expect(session.receiveFrom(stream, options)).rejects.toEqual(failure(...expected))
      await setImmediate()
      act?.(stream)
      await failed
      expect(stream.listenerCount('readable') + stream.listenerCount('error')).toBe(0)
    }
    await fails({}, (stream) => stream.destroy(new Error('reset')), 'IO_ERROR', /reset/)
    await fails({}, (stream) => stream.destroy(), 'MISSING_CHUNK', /after 100 bytes/)
    await fails({ timeoutMs: 5 }, undefined, 'TIMEOUT', /no more of chunk 0 of 's'/)
    const controller = new AbortController()
    await fails({ signal: controller.signal }, () => controller.abort(), 'ABORTED', /aborted/)
  })
})

describe('calls on one stream', () => {
  const other = randomValues(251).subarray(1)
  const stoppedPartWay = failure('CLOSED', /stopped in the middle of 's'.*open another/)

  it('never join the rest of a gradient that timed out to the start of the next', async () => {
    const stream = new PassThrough()
    stream.write(Buffer.concat(chunks.slice(0, 2).map(framed)))
    await expect(session.receiveFrom(stream, { timeoutMs: 5 })).rejects.toEqual(failure('TIMEOUT', /chunk 2/))
    stream.write(Buffer.concat([chunks[2], ...session.encode(other)].map(framed)))
    await expect(session.receiveFrom(stream)).rejects.toEqual(stoppedPartWay)
  })

  it('never send a gradient again after a write that timed out', async () => {
    const stream = new Writable({ write() {} })
    await expect(session.streamTo(values, stream, { timeoutMs: 5 })).rejects.toEqual(failure('TIMEOUT', /'s'/))
    await expect(session.streamTo(values, stream)).rejects.toEqual(stoppedPartWay)
    expect(stream.writableLength).toBe(wire.length)
  })

  it('go on after a timeout that took no byte', async () => {
    const stream = new PassThrough()
    await expect(session.receiveFrom(stream, { timeoutMs: 5 })).rejects.toEqual(failure('TIMEOUT', /first chunk/))
    stream.write(wire)
    expectSameBits(await session.receiveFrom(stream), values)
  })

  it('take turns in the order in which they were made, and one that waits can be aborted', async () => {
    const [stream, controller] = [new PassThrough({ highWaterMark: 64 }), new AbortController()]
    const first = session.receiveFrom(stream)
    const aborted = session.receiveFrom(stream, { signal: controller.signal })
    const second = session.receiveFrom(stream)
    controller.abort()
    await expect(aborted).rejects.toEqual(failure('ABORTED', /aborted/))
    await Promise.all([values, other].map((gradient) => session.streamTo(gradient, stream)))
    expectSameBits(await first, values)
    expectSameBits(await second, other)
  })
})
