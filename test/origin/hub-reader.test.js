import { setTimeout as sleep } from 'node:timers/promises'
import { gzipSync } from 'node:zlib'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { MIB, sha256 } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import { serve, startHub } from './stand-in.js'
import { startReader } from './start-reader.js'

const LFS = 'model.safetensors'
const PLAIN = 'a b#1.json'
const FILES = { [LFS]: seededBytes(2 * MIB + 5, 'weights'), [PLAIN]: seededBytes(200_000, 'plain'), empty: '' }
const CHUNK = 2 ** 16
const never = () => new Promise(() => {})
const rangesOf = (requests) => requests.map(({ headers }) => headers.range)
const startsOf = (count) => Array.from({ length: count }, (_, index) => index * 100_000)

/** `vi.waitUntil` would move a faked clock. */
async function until(check) {
  while (!check()) await sleep(2)
}

afterEach(() => vi.useRealTimers())

async function setUp({ files = FILES, env, access, ...options } = {}) {
  const hub = await startHub(files, undefined, { redirects: true, refusesOpenRanges: true, ...options })
  const started = await startReader({ HF_ENDPOINT: hub.url, ...env }, access)
  hub.requests.length = 0
  const readsRight = async (path, start = 0, end = files[path].length, signal = undefined) =>
    expect(sha256(await started.read(path, start, end, signal))).toBe(sha256(files[path].slice(start, end)))
  const readMany = (count) => Promise.all(startsOf(count).map((start) => readsRight(LFS, start, start + 100_000)))
  return { hub, ...started, readsRight, readMany }
}

describe('ranges', () => {
  it('yields exactly the bytes asked for, and sends nothing for none', async () => {
    const { hub, reader, readsRight } = await setUp()
    for (const path of [LFS, PLAIN]) {
      const size = FILES[path].length
      for (const start of [0, 1, size - 1]) for (const end of [start + 1, size]) await readsRight(path, start, end)
    }
    const { requests } = hub.counts
    await readsRight('empty')
    await readsRight(LFS, 7, 7)
    expect([hub.counts.requests, reader.ignoresRanges]).toEqual([requests, false])
  })

  it('splits a long read', async () => {
    const long = Buffer.concat([Buffer.alloc(64 * MIB - 100), seededBytes(300, 'seam')])
    const { hub, readsRight } = await setUp({ files: { [LFS]: long } })
    await readsRight(LFS, 3)
    expect(rangesOf(hub.cdnRequests)).toEqual([`bytes=3-${64 * MIB + 2}`, `bytes=${64 * MIB + 3}-${long.length - 1}`])
  })

  it('asks for shorter ranges after a 400, and fails if those get one too', async () => {
    const { hub, read, readsRight } = await setUp({ maxRangeBytes: MIB })
    await readsRight(LFS)
    hub.maxRangeBytes = 0
    await expect(read(LFS)).rejects.toThrow(/answers 400 for model.safetensors/)
  })

  it('takes a range that is shorter than asked, or starts earlier', async () => {
    const { hub, readsRight } = await setUp()
    hub.intercept = ({ headers }) => {
      const start = 50_000 * Math.floor(/\d+/.exec(headers.range) / 50_000)
      headers.range = `bytes=${start}-${start + 49_999}`
    }
    await readsRight(PLAIN, 10, 170_000)
  })

  it('gives the right bytes from an origin that ignores Range, and says that it does', async () => {
    const { reader, readsRight } = await setUp({ ignoresRanges: true })
    await readsRight(PLAIN)
    expect(reader.ignoresRanges).toBe(false)
    await readsRight(LFS, MIB + 1, MIB + 70_000)
    await readsRight(LFS, 0, 10)
    expect(reader.ignoresRanges).toBe(true)
  })

  it.each(['the range', 'the file'])('reads through a proxy that compresses %s', async (kind) => {
    const { hub, reader, readsRight } = await setUp()
    const gzip = { 'content-encoding': 'gzip' }
    hub.intercept = ({ headers }, response) => {
      if (!headers.range) return response.writeHead(200, gzip).end(gzipSync(FILES[PLAIN]))
      const [first, last] = headers.range.match(/\d+/g).map(Number)
      const whole = kind === 'the file' ? gzipSync(FILES[PLAIN]) : FILES[PLAIN]
      const part = whole.subarray(first, last + 1)
      response.writeHead(206, { ...gzip, 'content-range': `bytes ${first}-${last}/${whole.length}` })
      return response.end(kind === 'the file' ? part : gzipSync(part))
    }
    await readsRight(PLAIN, 1000, 150_000)
    expect(reader.ignoresRanges).toBe(kind === 'the file')
  })

  const range = { 'content-range': 'bytes 10-19/200000' }
  it.each([
    [206, { 'content-range': 'bytes 10-19/200001' }, /size of 200,001 bytes, and the listing 200,000/],
    [206, { 'content-range': 'bytes 11-20/200000' }, /holds bytes 11-20/],
    [206, { 'content-range': 'bytes 10-14/200000' }, /longer than it should be/],
    [206, { 'content-range': 'bytes 10-29/200000', 'content-length': 10 }, /length is not that of its range/],
    [206, {}, /does not say which range/],
    [200, { 'content-length': 10 }, /size of 10 bytes/],
    [416, {}, /shorter than the listing/],
    [206, { ...range, 'content-encoding': 'zstd' }, /unknown Content-Encoding/],
    [206, { ...range, 'x-repo-commit': 'a'.repeat(40) }, /of commit aaaa/],
    [302, { location: '/', 'x-linked-size': 7 }, /size of 7 bytes/],
    [302, { location: '/', 'x-linked-etag': `"${'a'.repeat(40)}"` }, /gives the hash aaaa/],
  ])('fails at once on a %i with %j', async (status, headers, message) => {
    const { hub, read } = await setUp()
    hub.intercept = (_, response) => response.writeHead(status, headers).end(Buffer.alloc(10))
    await expect(read(PLAIN, 10, 20)).rejects.toMatchObject({
      code: 'PROTOCOL_ERROR',
      message: expect.stringMatching(message),
    })
    expect(hub.requests).toHaveLength(1)
  })

  it.each([LFS, PLAIN])('yields nothing of a %s that is not the listed one, or is gone', async (path) => {
    const { hub, read } = await setUp()
    hub.files = { [path]: seededBytes(FILES[path].length, 'other') }
    await expect(read(path)).rejects.toThrow(/gives the hash \w+, and the listing \w+$/)
    hub.files = {}
    await expect(read(path)).rejects.toMatchObject({ code: 'SOURCE_CHANGED' })
  })

  it('lets many reads share a signal without a warning from Node', async () => {
    const { readsRight } = await setUp()
    const [{ signal }, onWarning] = [new AbortController(), vi.fn()]
    process.once('warning', onWarning)
    await Promise.all(startsOf(16).map((start) => readsRight(LFS, start, start + 9, signal)))
    process.off('warning', onWarning)
    expect(onWarning).not.toHaveBeenCalled()
  })

  it('keeps to its commit when the branch moves', async () => {
    const { hub, readsRight } = await setUp()
    hub.addCommit({ [LFS]: 'newer' })
    await readsRight(LFS)
  })

  it('asks nothing when offline', async () => {
    const { hub, access, read } = await setUp()
    access.environment.isOffline = true
    await expect(read(LFS)).rejects.toThrow(/model.safetensors is not in the cache.*HF_HUB_OFFLINE/)
    expect(hub.requests).toEqual([])
  })
})

describe('signed addresses', () => {
  it('are asked for once by 16 reads, whose connections are kept, and which carry no token', async () => {
    const { hub, reader, readMany } = await setUp({ env: { HF_TOKEN: 'hf_secret' } })
    for (let round = 0; round < 3; round++) await readMany(16)
    const sockets = [...new Set(hub.cdnRequests.map(({ socket }) => socket))]
    expect([hub.cdnRequests.length, sockets.length, hub.counts.connections]).toEqual([48, 16, 17])
    expect(hub.requests.map(({ headers }) => headers.authorization)).toEqual(['Bearer hf_secret'])
    expect(hub.cdnRequests.filter(({ headers }) => headers.authorization)).toEqual([])
    reader.close()
    await until(() => sockets.every(({ destroyed }) => destroyed))
  })

  it('are renewed once when they are refused', async () => {
    const { hub, readMany } = await setUp()
    await readMany(1)
    hub.revokeAddresses()
    await readMany(16)
    expect(hub.requests).toHaveLength(2)
  })

  it("are renewed before they expire, by the Hub's clock", async () => {
    vi.useFakeTimers({ toFake: ['performance'] })
    const { hub, readMany } = await setUp()
    hub.intercept = (_, response) => void response.setHeader('date', new Date(Date.now() + 1_800_000).toUTCString())
    for (const [laterMs, lookUps] of [
      [0, 1],
      [1_700_000, 1],
      [60_000, 2],
    ]) {
      vi.advanceTimersByTime(laterMs)
      await readMany(4)
      expect(hub.requests).toHaveLength(lookUps)
    }
  })

  it('are not shown when they keep being refused', async () => {
    const { hub, read } = await setUp({ signedForMs: -5000 })
    const { code, message } = await read(LFS).catch((error) => error)
    expect([code, hub.requests.length]).toEqual(['REFUSED', 3])
    expect(message).toMatch(/^the Hub answers 403 for model.safetensors at [\d.:]+, to which it redirects; [\w ]+$/)
  })

  it.each([0, 1])('reach the other reads when read %i of a look-up is aborted', async (aborted) => {
    const { hub, read, readsRight } = await setUp()
    const held = []
    hub.intercept = (request) => held.push(request)
    const cancel = new AbortController()
    const reads = [0, 1, 2].map((n) => (n === aborted ? read(LFS, 0, 9, cancel.signal) : readsRight(LFS, n, 9)))
    await until(() => held.length === 1)
    hub.intercept = () => {}
    cancel.abort()
    await expect(reads[aborted]).rejects.toMatchObject({ code: 'ABORTED' })
    held[0].socket.destroy()
    await Promise.all(reads.toSpliced(aborted, 1))
  })

  it('cost reads that wait for one no more tries than one read has', async () => {
    const { hub, read } = await setUp({ access: { tries: 2 } })
    hub.intercept = (_, response) => response.writeHead(500).end()
    const errors = await Promise.all(startsOf(8).map((start) => read(LFS, start).catch(({ code }) => code)))
    expect(errors).toEqual(Array(8).fill('UNREACHABLE'))
    expect(hub.requests.length).toBeLessThanOrEqual(1 + 8)
  })
})

describe('a rate limit', () => {
  it('holds back every read, also a new one', async () => {
    const { hub, readsRight, readMany } = await setUp()
    await readMany(1)
    const times = []
    hub.intercept = (_, response) =>
      times.push(performance.now()) === 1 && response.writeHead(429, { ratelimit: '"resolvers";r=0;t=1' }).end()
    const first = readsRight(PLAIN)
    await until(() => times.length === 1)
    await sleep(100)
    await Promise.all([first, readMany(4)])
    expect(Math.min(...times.slice(1)) - times[0]).toBeGreaterThan(990)
  })

  it('is told of once, and its wait can be aborted', async () => {
    const { hub, read, readMany, warnings } = await setUp()
    await readMany(4)
    const held = []
    hub.intercept = (_, response) => held.push(response)
    const cancel = new AbortController()
    const reads = startsOf(4).map((start) => read(LFS, start, start + 9, cancel.signal).catch(({ code }) => code))
    await until(() => held.length === 4)
    for (const response of held) response.writeHead(429, { 'retry-after': '200' }).end()
    await until(() => warnings.length > 0)
    await sleep(50)
    cancel.abort()
    expect(await Promise.all(reads)).toEqual(Array(4).fill('ABORTED'))
    expect(warnings).toEqual(['the Hub answers 429 for model.safetensors; trying again in 200 s'])
  })

  it('fails reads without asking again if its wait is too long', async () => {
    const { hub, read } = await setUp({ access: { tries: 100 } })
    hub.intercept = (_, response) => response.writeHead(429, { 'retry-after': '3600' }).end()
    for (const path of [LFS, PLAIN]) await expect(read(path)).rejects.toThrow(/429.*asks for a wait of 3\d{3} s/)
    expect(hub.requests).toHaveLength(1)
  })
})

describe('a connection', () => {
  /** Silence is counted in ticks of an interval, so these tests can make it pass while their sockets are real. */
  const fakeTicks = () => vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval'] })

  /** Starts a read of three chunks. The hub sends one more of them at each `send()`, which resolves once it is read. */
  function pacedRead({ hub, reader, files }) {
    const waiting = []
    hub.onChunk = (_, { response }) => new Promise((go) => waiting.push({ go, response }))
    let bytes = 0
    const done = (async () => {
      for await (const chunk of reader.read(files[LFS], 0, 3 * CHUNK, new AbortController().signal))
        bytes += chunk.length
    })()
    const asked = () => until(() => waiting.length > 0)
    const send = async () => {
      await asked()
      const goal = bytes + CHUNK
      waiting.shift().go()
      await until(() => bytes === goal)
    }
    const silence = async (ms) => {
      await asked()
      vi.advanceTimersByTime(ms)
    }
    return { done, send, silence, forget: () => waiting.shift() }
  }

  it('that stalls is given up after 4 s, and the read goes on from the next byte on a new one', async () => {
    fakeTicks()
    const started = await setUp()
    const { hub } = started
    await started.readMany(3)
    const earlier = hub.cdnRequests.splice(0).map(({ socket }) => socket)
    const { done, send, silence, forget } = pacedRead(started)
    await send()
    await silence(4250)
    forget()
    await send()
    await send()
    await done
    expect(rangesOf(hub.cdnRequests)).toEqual([0, CHUNK].map((start) => `bytes=${start}-${3 * CHUNK - 1}`))
    expect(hub.cdnRequests.map(({ socket }) => earlier.includes(socket))).toEqual([true, false])
  })

  it('on a slow link is dropped once, and after that its silences are waited out', async () => {
    fakeTicks()
    const started = await setUp()
    for (const dropped of [1, 0]) {
      started.hub.cdnRequests.length = 0
      const { done, send, silence, forget } = pacedRead(started)
      if (dropped) await silence(7000).then(forget)
      for (let chunk = 0; chunk < 3; chunk++) await silence(7000).then(send)
      await done
      expect(started.hub.cdnRequests).toHaveLength(1 + dropped)
    }
  })

  it('has the whole timeout on the last try', async () => {
    fakeTicks()
    const started = await setUp({ access: { tries: 1 } })
    const { done, send, silence } = pacedRead(started)
    await silence(29_000).then(send)
    await silence(30_250)
    await expect(done).rejects.toThrow(/^cannot get model.safetensors from [\d.:]+: silent for 30 s$/)
  })

  it('is not taken for stalled while the consumer holds it up', async () => {
    fakeTicks()
    const { hub, reader, files } = await setUp()
    for await (const _chunk of reader.read(files[LFS], 0, 2 * MIB, new AbortController().signal))
      vi.advanceTimersByTime(60_000)
    expect(hub.cdnRequests).toHaveLength(1)
  })

  it('may be cut more often than there are tries, if each brings bytes', async () => {
    const { hub, readsRight } = await setUp({ access: { tries: 2 } })
    hub.onChunk = (_, { offset, start, response }) => (offset > start ? never(response.socket.end()) : undefined)
    await readsRight(LFS, 5, 4 * CHUNK)
    expect(rangesOf(hub.cdnRequests)).toEqual([0, 1, 2, 3].map((n) => `bytes=${5 + n * CHUNK}-${4 * CHUNK - 1}`))
  })

  it('that the server closed while it was idle costs no try', async () => {
    const { hub, readsRight } = await setUp({ access: { tries: 1 } })
    await readsRight(PLAIN)
    const [{ socket: idle }] = hub.requests
    hub.intercept = ({ socket }) => socket === idle && socket.destroy()
    await readsRight(PLAIN)
  })

  it.each(['abort', 'leave'])('is closed when the consumer decides to %s', async (how) => {
    const { hub, reader, files } = await setUp()
    hub.onChunk = (_, { offset }) => (offset > 0 ? never() : undefined)
    const cancel = new AbortController()
    const chunks = reader.read(files[LFS], 0, MIB, cancel.signal)
    await chunks.next()
    if (how === 'abort') cancel.abort()
    else await chunks.return()
    await until(() => hub.cdnRequests[0].socket.destroyed)
    if (how === 'abort') await expect(chunks.next()).rejects.toMatchObject({ code: 'ABORTED' })
  })

  it('to a CDN host that keeps failing is replaced by one to the host of a new address', async () => {
    const { hub, readsRight } = await setUp()
    const broken = [await serve((request) => request.socket.destroy())]
    hub.intercept = (_, response) => broken.length > 0 && response.writeHead(302, { location: broken.pop() }).end()
    await readsRight(LFS, 0, 9)
  })
})
