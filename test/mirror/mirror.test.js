import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { closeSync, openSync, readdirSync, writeSync } from 'node:fs'
import { get as httpGet } from 'node:http'
import { connect } from 'node:net'
import { basename, join } from 'node:path'
import { downloadFile, fileExists, listFiles, modelInfo, snapshotDownload } from '@huggingface/hub'
import { expect, it, onTestFinished, vi } from 'vitest'
import { checkMirrorAddress } from '../../dist/mirror/mirror.js'
import { routeOf } from '../../dist/mirror/request.js'
import { parseListenAddress } from '../../dist/peer/backend/inputs.js'
import { eventually, HTTP, seriesOf, startDaemon, total } from '../daemon/start-daemon.js'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { awkwardModel, digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { collect, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { COMMIT, gitOid, REPO, startMirror } from './start-mirror.js'

const WEIGHTS = seededBytes(3 * MIB + 5, 'weights')
const bytesOf = async (response) => Buffer.from(await response.arrayBuffer())
const headersOf = (response) => ({ status: response.status, ...Object.fromEntries(response.headers) })

it("gives the JavaScript client a whole snapshot under the Hub's blob names", async () => {
  const files = awkwardModel()
  const { hubUrl, held, listing, sources } = await startMirror(files)
  const cacheDir = scratch()
  const dir = await snapshotDownload({ repo: REPO, hubUrl, cacheDir, revision: 'refs/pr/1' })
  const digests = digestsOf(folderOf(files))
  expect([basename(dir), digestsOf(dir)]).toEqual([COMMIT, digests])
  const names = listing.map((file) => file.lfsSha256 ?? file.gitOid)
  expect(readdirSync(join(dir, '../../blobs')).sort()).toEqual(names.sort())
  expect((await modelInfo({ name: REPO, hubUrl, additionalFields: ['sha'] })).sha).toBe(COMMIT)
  const exists = (path) => fileExists({ repo: REPO, hubUrl, path })
  expect([await exists('model.safetensors'), await exists('nothing')]).toEqual([true, false])
  const kept = await held.get(sources[0])
  await kept.saved
  expect(digestsOf(kept.dir)).toEqual(digests)
})

it('answers HEAD from the catalog alone, and serves every kind of range', async () => {
  const { resolve, held } = await startMirror({ 'w.bin': WEIGHTS, 'config.json': '{}' })
  const size = WEIGHTS.length
  const head = headersOf(await resolve('w.bin', { method: 'HEAD' }))
  expect(head).toMatchObject({ etag: `"${sha256(WEIGHTS)}"`, 'x-repo-commit': COMMIT, 'content-length': `${size}` })
  expect(Object.keys(head).join()).not.toMatch(/xet|link/)
  expect((await resolve('config.json', { method: 'HEAD' })).headers.get('etag')).toBe(`"${gitOid('{}')}"`)
  expect(held.size).toBe(0)

  for (const [range, start, end] of [
    ['0-0', 0, 1],
    [`${MIB - 1}-${2 * MIB}`, MIB - 1, 2 * MIB + 1],
    [`${2 * MIB}-`, 2 * MIB, size],
    [`${size - 1}-${size + 9}`, size - 1, size],
    ['-7', size - 7, size],
    [`-${size + 1}`, 0, size],
  ]) {
    const response = await resolve('w.bin', { headers: { range: `bytes=${range}` } })
    expect(headersOf(response)).toMatchObject({ status: 206, 'content-range': `bytes ${start}-${end - 1}/${size}` })
    expect(sha256(await bytesOf(response))).toBe(sha256(WEIGHTS.subarray(start, end)))
  }
  for (const headers of [
    { range: 'bytes=0-1,4-5' },
    { range: 'bytes=5-1' },
    { range: 'bytes=1-', 'if-range': '"x"' },
  ]) {
    const response = await resolve('w.bin', { headers })
    expect([response.status, sha256(await bytesOf(response))]).toEqual([200, sha256(WEIGHTS)])
  }
  const past = await resolve('w.bin', { headers: { range: `bytes=${size}-` } })
  expect(headersOf(past)).toMatchObject({ status: 416, 'content-range': `bytes */${size}` })
})

it('lists the whole commit, and tells a file that was left out from one that does not exist', async () => {
  const files = { a: '1', 'd/b.bin': '22', 'd/e/c': '333', 'd/e.x': '4', "it's [1].bin": '5', 'onnx/m': '6' }
  const { hubUrl, get, resolve } = await startMirror(files, { picks: [['a', 'd/e/c'], ['d/b.bin']] })
  const list = (options) => collect(listFiles({ repo: REPO, hubUrl, ...options }))
  const paths = async (options) => (await list(options)).map(({ path }) => path)
  expect(await paths()).toEqual(['a', 'd', "it's [1].bin", 'onnx'])
  expect(await paths({ path: 'd' })).toEqual(['d/b.bin', 'd/e', 'd/e.x'])
  expect((await paths({ recursive: true })).sort()).toEqual([...Object.keys(files), 'd', 'd/e', 'onnx'].sort())
  expect(await (await get(`/api/models/${REPO}/tree/main/d%2Fe?recursive=False`)).json()).toHaveLength(1)
  const git = (...args) => execFileSync('git', args, { cwd, encoding: 'utf8' }).trim()
  const cwd = folderOf(files)
  git('init', '-q')
  git('add', '.')
  expect((await list())[1].oid).toBe(git('write-tree', '--prefix=d'))

  const { siblings } = await (await get(`/api/models/${REPO}?blobs=True`)).json()
  expect(siblings.map(({ rfilename }) => rfilename)).toEqual(Object.keys(files))
  const pointer = await (await get(`/${REPO}/raw/main/d/b.bin`)).text()
  expect(siblings[1].lfs).toEqual({ sha256: sha256('22'), size: 2, pointerSize: pointer.length })
  const body = new URLSearchParams(['d', 'onnx/m', 'a', 'z'].map((path) => ['paths', path]))
  const described = await (await get(`/api/models/${REPO}/paths-info/main`, { method: 'POST', body })).json()
  expect(described).toMatchObject([
    { type: 'directory' },
    { path: 'onnx/m' },
    { type: 'file', oid: gitOid('1'), size: 1 },
  ])
  expect([await (await resolve('a')).text(), await (await resolve('d/b.bin')).text()]).toEqual(['1', '22'])

  const lacking = { status: 404, 'x-error-code': 'EntryNotFound', 'x-repo-commit': COMMIT }
  for (const response of [resolve('z'), resolve('d'), get(`/api/models/${REPO}/tree/main/z`)])
    expect(headersOf(await response)).toMatchObject(lacking)
  const leftOut = headersOf(await resolve('onnx/m'))
  expect([leftOut.status, leftOut['x-error-code'], leftOut['x-repo-commit']]).toEqual([404, 'EntryNotHeld', undefined])
  expect(leftOut['x-hf-warning']).toContain(`tensorswap add hf://${REPO}@${COMMIT} --include '*'`)
  await expect(downloadFile({ repo: REPO, hubUrl, path: "it's [1].bin" })).rejects.toThrow(
    `tensorswap add hf://${REPO}@${COMMIT} --include 'it'\\''s [[]1].bin'`,
  )
})

it("lists the Hub's branches and tags, with main as the mirror gives it", async () => {
  const { get, pulls } = await startMirror({ a: '1' })
  const refs = async () => (await get(`/api/models/${REPO}/refs`)).json()
  const main = { name: 'main', ref: 'refs/heads/main', targetCommit: COMMIT }
  expect(await refs()).toMatchObject({ branches: [main], tags: [], converts: [] })
  const commit = 'b'.repeat(40)
  pulls.refs = async () => ({
    branches: ['main', 'dev'].map((name) => ({ name, commit })),
    tags: [{ name: 'v1', commit }],
  })
  expect(await refs()).toMatchObject({
    branches: [main, { name: 'dev', ref: 'refs/heads/dev', targetCommit: commit }],
    tags: [{ name: 'v1', ref: 'refs/tags/v1', targetCommit: commit }],
  })
  expect((await get(`/api/models/${REPO}/auth-check`)).status).toBe(200)
})

it('names the add that is missing, and refuses bad requests', async () => {
  const { hubUrl, get, resolve, pulls } = await startMirror({ a: '1' })
  await expect(modelInfo({ name: 'acme/other', hubUrl })).rejects.toThrow('tensorswap add hf://acme/other.')
  const post = (body) =>
    get(`/api/models/${REPO}/paths-info/main`, {
      method: 'POST',
      body,
      headers: { 'content-type': 'application/json' },
    })
  for (const [response, status, code, message] of [
    [get('/gpt2/resolve/main/a'), 404, 'RepoNotFound', /add hf:\/\/gpt2$/],
    [get(`/${REPO}/resolve/v2/a`), 404, 'RevisionNotFound', /add hf:\/\/acme\/tiny@v2$/],
    [get(`/api/datasets/${REPO}`), 404, 'RepoNotFound', /only models/],
    [resolve('é%0D%0Ax-made:%201'), 404, 'EntryNotFound', /^%C3%A9%0D%0Ax-made: 1 does not exist/],
    [get('/s3%3A%2F%2Fbucket/prefix/resolve/main/a'), 404, null, /serves only/],
    [get('/api/whoami-v2'), 404, null, /serves only/],
    [get(`/api/models/${REPO}/auth-check/write`), 404, null, /serves only/],
    [get('/api/models/acme/other/auth-check'), 404, 'RepoNotFound', /add hf:\/\/acme\/other$/],
    [resolve('a', { headers: { 'x-tensorswap-pull': '1' } }), 508, null, /unset HF_ENDPOINT/],
    [resolve('a', { headers: { 'sec-fetch-site': 'cross-site' } }), 403, null, /web pages/],
    [resolve('%ff'), 400, null, /percent-encoded/],
    [get(`/${REPO}/resolve/a%0Ab/a`), 400, null, /revision/],
    [resolve('a', { method: 'PUT' }), 405, null, /GET and HEAD/],
    [post('{'), 400, null, /not JSON/],
    [post('{"paths":[1]}'), 400, null, /list of strings/],
    [post(' '.repeat(MIB + 1)), 413, null, /1,048,576 bytes/],
  ]) {
    const { status: given, headers } = await response
    expect([given, headers.get('x-error-code')]).toEqual([status, code])
    expect(headers.get('x-error-message')).toMatch(message)
  }
  pulls.isTeamAway = true
  const away = await get('/gpt2/resolve/main/a')
  expect([away.status, away.headers.get('x-error-code'), (await resolve('a')).status]).toEqual([503, null, 200])
})

it.each([
  ['/api/models/gpt2/tree/main/a', { repo: 'gpt2', verb: 'tree', path: 'a' }],
  ['/api/models/gpt2/refs', { repo: 'gpt2', verb: 'refs', revision: 'main' }],
  ['/api/models/acme/refs/auth-check', { repo: 'acme/refs', verb: 'auth-check' }],
  ['/api/models/acme/tiny/tree/refs', { repo: 'acme/tiny', verb: 'tree', revision: 'refs' }],
  ['/api/models/acme/tree', { repo: 'acme/tree', verb: 'revision', revision: 'main' }],
  ['/acme/resolve/resolve/a%2Fb/c/d?download=true', { repo: 'acme/resolve', revision: 'a/b', path: 'c/d' }],
])('reads %s', (url, route) => expect(routeOf(url)).toMatchObject(route))

it('has a proxy ask again while no block comes, and then puts the awaited file ahead of the save', async () => {
  const files = { 'a.bin': seededBytes(4 * MIB, 'a'), 'z.bin': WEIGHTS }
  const { resolve, sources } = await startMirror(files, { script: { allowance: 0 }, patienceMs: 500 })
  const proxied = { headers: { via: '1.1 proxy' } }
  expect(headersOf(await resolve('z.bin', proxied))).toMatchObject({ status: 429, 'retry-after': '1' })
  const [source] = sources
  const isOfWeights = (block) => WEIGHTS.includes(source.blocks[block].subarray(0, 32))
  const urgent = () => source.wants.filter(({ priority }) => priority === 100).flatMap(({ blocks }) => blocks)
  await eventually(async () => {
    await resolve('z.bin', proxied)
    expect(urgent().length).toBeGreaterThan(0)
  })
  expect(urgent().every(isOfWeights)).toBe(true)
  source.allow()
  await eventually(async () => expect(sha256(await bytesOf(await resolve('z.bin')))).toBe(sha256(WEIGHTS)))
})

it('cuts the connection rather than pass on a bad block', async () => {
  const options = { script: { allowance: 0 }, peerOptions: { timeoutMs: 1500 } }
  const { resolve, sources, warnings } = await startMirror({ 'w.bin': WEIGHTS }, options)
  const [source] = sources
  const first = source.blocks.findIndex((bytes) => bytes.equals(WEIGHTS.subarray(0, MIB)))
  const answered = resolve('w.bin')
  await source.until(({ held }) => held.has(first))
  source.send(first)
  const { status, body } = await answered
  source.tamper = (bytes) => Buffer.alloc(bytes.length)
  source.allow()
  const parts = []
  await expect(body.pipeTo(new WritableStream({ write: (part) => void parts.push(part) }))).rejects.toThrow()
  const got = Buffer.concat(parts)
  expect([status, got.length <= MIB, got.equals(WEIGHTS.subarray(0, got.length))]).toEqual([200, true, true])
  expect(warnings).toHaveLength(1)
})

it('reads a whole file straight from the disk, and stops doing so once it changes', async () => {
  const weights = seededBytes(24 * MIB, 'warm')
  const { hubUrl, resolve, held, sources } = await startMirror({ 'w.bin': weights })
  await bytesOf(await resolve('w.bin', { headers: { range: 'bytes=0-0' } }))
  const { model, dir, saved } = await held.get(sources[0])
  await saved
  const hashedReads = vi.spyOn(model, 'range')
  const tail = await bytesOf(await resolve('w.bin', { headers: { range: `bytes=${MIB + 3}-` } }))
  expect([sha256(tail), hashedReads.mock.calls]).toEqual([sha256(weights.subarray(MIB + 3)), []])

  const [response] = await once(httpGet(`${hubUrl}/${REPO}/resolve/main/w.bin`), 'response')
  const file = openSync(join(dir, 'w.bin'), 'r+')
  writeSync(file, 'changed', weights.length - MIB)
  closeSync(file)
  expect(sha256(Buffer.concat(await response.toArray()))).toBe(sha256(weights))
  expect(sha256(await bytesOf(await resolve('w.bin')))).toBe(sha256(weights))
})

it('stops reading for a client that does not read, and lets go when it leaves', async () => {
  const { hubUrl, peer, held, sources } = await startMirror({ 'w.bin': seededBytes(48 * MIB, 'large') })
  const [response] = await once(httpGet(`${hubUrl}/${REPO}/resolve/main/w.bin`), 'response')
  await (await held.get(sources[0])).saved
  await eventually(() => expect(peer.stats()).toMatchObject({ backpressure: true, streams: { active: 1 } }))
  expect(peer.stats().memory.usedBytes).toBeLessThanOrEqual(16 * MIB)
  response.destroy()
  await eventually(() => expect(peer.stats()).toMatchObject({ memory: { usedBytes: 0 }, streams: { active: 0 } }))
})

it('shares the memory budget among stalled clients, and gives each the right bytes when it reads on', async () => {
  const [weights, maxMemoryBytes] = [seededBytes(12 * MIB + 1, 'stalled'), 8 * MIB]
  const { hubUrl, peer, resolve } = await startMirror(
    { 'w.bin': weights },
    { peerOptions: { maxMemoryBytes, maxStreams: 64 } },
  )
  const seen = []
  const watch = setInterval(() => seen.push(peer.stats()), 5)
  onTestFinished(() => clearInterval(watch))
  const open = async () => (await once(httpGet(`${hubUrl}/${REPO}/resolve/main/w.bin`), 'response'))[0]
  const stalled = await Promise.all(Array.from({ length: 12 }, open))
  expect(sha256(await bytesOf(await resolve('w.bin')))).toBe(sha256(weights))
  const digests = await Promise.all(stalled.map(async (response) => sha256(Buffer.concat(await response.toArray()))))
  expect(digests).toEqual(Array(12).fill(sha256(weights)))
  expect(Math.max(...seen.map(({ memory }) => memory.usedBytes))).toBeLessThanOrEqual(maxMemoryBytes)
  expect(Math.max(...seen.map(({ streams }) => streams.active))).toBeLessThanOrEqual(4)
  await eventually(() => expect(peer.stats().memory.usedBytes).toBe(0))
})

it('frees the memory of requests that were queued on a connection that closes', async () => {
  const { hubUrl, peer } = await startMirror({ 'w.bin': seededBytes(16 * MIB, 'queued') })
  const socket = connect(new URL(hubUrl).port, '127.0.0.1').pause()
  socket.write(`GET /${REPO}/resolve/main/w.bin HTTP/1.1\r\nHost: localhost\r\n\r\n`.repeat(3))
  await eventually(() => expect(peer.stats()).toMatchObject({ backpressure: true, streams: { active: 3 } }))
  socket.destroy()
  await eventually(() => expect(peer.stats()).toMatchObject({ memory: { usedBytes: 0 }, streams: { active: 0 } }))
})

it('answers on loopback only to the names of loopback', async () => {
  const { hubUrl } = await startMirror({ a: '1' })
  const statusFor = async (host) =>
    (await once(httpGet(`${hubUrl}/api/models/${REPO}`, { headers: { host } }), 'response'))[0].resume().statusCode
  const hosts = ['localhost:80', '[::1]:80', '127.0.0.1', 'example.test', '127.0.0.1.example.test:80']
  expect(await Promise.all(hosts.map(statusFor))).toEqual([200, 200, 200, 403, 403])
})

it.each([':0', '[::]:0', '127.example.test:0'])('takes %s only with --hub-open', (text) => {
  expect(() => checkMirrorAddress(parseListenAddress(text, 'hub'), false)).toThrow('--hub-open')
  expect(() => checkMirrorAddress(parseListenAddress(text, 'hub'), true)).not.toThrow()
})

it('advises a command that can be pasted from the header, whatever the name', async () => {
  const { resolve } = await startMirror({ a: '1', 'é[𝑥].txt': '2' }, { picks: [['a']] })
  const { headers } = await resolve(encodeURIComponent('é[𝑥].txt'))
  expect(headers.get('x-hf-warning')).toContain("--include '?[[]?].txt'")
})

it('runs in a daemon, at the address in TENSORSWAP_HUB', async () => {
  const { hub } = await startDaemon(scratch(), [], { env: { TENSORSWAP_HUB: '127.0.0.1:0' } })
  expect(hub).toMatch(/^127\.0\.0\.1:[1-9]/)
  expect((await fetch(`http://${hub}/api/models/${REPO}`)).headers.get('x-error-code')).toBe('RepoNotFound')
})

it("fetches a member's file once, and keeps it", async () => {
  const team = ['--secret-file', teamKey()]
  const env = hubVariables((await startHub({ 'w.bin': WEIGHTS })).url)
  const source = await startDaemon(scratch(), team, { env })
  const { root } = await source.result('add', NAME)
  const mirror = await startDaemon(scratch(), [...team, ...HTTP, '--hub', '127.0.0.1:0', '--peer', source.addrs[0]])
  const url = `http://${mirror.hub}/org/model/resolve/main/w.bin`
  await eventually(async () => expect((await fetch(url, { method: 'HEAD' })).status).toBe(200))

  expect(sha256(await fetch(url).then(bytesOf))).toBe(sha256(WEIGHTS))
  await eventually(async () => expect((await mirror.result('status')).models).toMatchObject([{ state: 'held', root }]))
  expect(total(seriesOf(await mirror.scrape()), /^received_bytes_total/)).toBeLessThan(1.1 * WEIGHTS.length)
  expect(seriesOf(await mirror.scrape())['mirror_files_total{result="team"}']).toBe(1)
})
