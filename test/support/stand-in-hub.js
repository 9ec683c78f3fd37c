// A Hub and the CDN behind it. It needs no test runner, so benchmarks and child processes use it too.
import { createHash, createHmac, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { closeSync, createReadStream, openSync, readdirSync, readSync, statSync } from 'node:fs'
import { createServer } from 'node:http'
import { createServer as createTlsServer } from 'node:https'
import { join } from 'node:path'
import { json as readJson } from 'node:stream/consumers'

export const REPO = 'org/model'
const PAGE = 3
const CHUNK_BYTES = 2 ** 16
const ROUTE = /^(?:\/api\/models)?\/(.+?)\/(revision|tree|resolve|paths-info)\/([^/]+)\/?(.*)/

const sha1 = (text) => createHash('sha1').update(text).digest('hex')
const isLfs = (path) => /\.(safetensors|bin|gguf)$/.test(path)
const isOnDisk = (contents) => contents.onDisk !== undefined
const bytesOf = (contents) => (typeof contents === 'string' ? Buffer.from(contents) : contents)
const sizeOf = (contents) => (isOnDisk(contents) ? statSync(contents.onDisk).size : bytesOf(contents).length)

/** The files under a folder, as a hub's `files`. They are read from disk whenever they are sent. */
export function filesIn(dir) {
  const paths = readdirSync(dir, { recursive: true }).filter((path) => statSync(join(dir, path)).isFile())
  return Object.fromEntries(paths.sort().map((path) => [path, { onDisk: join(dir, path) }]))
}

function hashed(hash, contents) {
  if (!isOnDisk(contents)) return hash.update(contents).digest('hex')
  const [descriptor, buffer] = [openSync(contents.onDisk), Buffer.alloc(2 ** 20)]
  for (let bytes = readSync(descriptor, buffer); bytes > 0; bytes = readSync(descriptor, buffer))
    hash.update(buffer.subarray(0, bytes))
  closeSync(descriptor)
  return hash.digest('hex')
}

/** Hashing a large file for each request would slow the hub down. */
const sha256s = new WeakMap()

/** A file as the Hub lists it. */
function itemOf(path, contents) {
  const size = sizeOf(contents)
  const item = { type: 'file', path, size }
  if (!isLfs(path)) return { ...item, oid: hashed(createHash('sha1').update(`blob ${size}\0`), contents) }
  const oid = sha256s.get(contents) ?? hashed(createHash('sha256'), contents)
  if (typeof contents === 'object') sha256s.set(contents, oid)
  return { ...item, oid: sha1(path), lfs: { oid, size, pointerSize: 130 } }
}

async function* chunksOf(contents, start, end, chunkBytes) {
  if (start === end) return
  if (isOnDisk(contents))
    return yield* createReadStream(contents.onDisk, { start, end: end - 1, highWaterMark: chunkBytes })
  const bytes = bytesOf(contents)
  for (let at = start; at < end; at += chunkBytes) yield bytes.subarray(at, Math.min(end, at + chunkBytes))
}

function drained(response) {
  return new Promise((resolve) => {
    const done = () => resolve(response.off('drain', done).off('close', done))
    response.on('drain', done).on('close', done)
  })
}

async function sendFile(hub, request, response, { path, contents, headers }) {
  const size = sizeOf(contents)
  const [asked, first, last] = (!hub.ignoresRanges && /^bytes=(\d+)-(\d*)$/.exec(request.headers.range ?? '')) || []
  const [start, end] = [Number(first ?? 0), last ? Math.min(size, Number(last) + 1) : size]
  if (asked && ((hub.refusesOpenRanges && !last) || end - start > hub.maxRangeBytes))
    return response.writeHead(400).end()
  if (asked && start >= end) return response.writeHead(416, { 'content-range': `bytes */${size}` }).end()
  response.writeHead(asked ? 206 : 200, {
    ...headers,
    'accept-ranges': 'bytes',
    'content-length': end - start,
    ...(asked && { 'content-range': `bytes ${start}-${end - 1}/${size}` }),
  })
  if (request.method === 'HEAD') return response.end()
  let offset = start
  for await (const chunk of chunksOf(contents, start, end, hub.onChunk ? CHUNK_BYTES : 16 * CHUNK_BYTES)) {
    const bytes = (await hub.onChunk?.(chunk, { path, offset, start, end, request, response })) ?? chunk
    if (response.destroyed || request.socket.destroyed) return
    offset += chunk.length
    hub.counts.payloadBytes += bytes.length
    if (!response.write(bytes)) await drained(response)
  }
  response.end()
}

/**
 * Starts a hub. `files` maps each path to a string, bytes, or `{ onDisk }`. Names that end in .safetensors, .bin or
 * .gguf are LFS files. Every option but `host`, `port`, `cdnPort` and `tls` is a field of the hub, and may be changed
 * while it runs.
 *
 * - `card`: more fields of the repo's info, such as `pipeline_tag`.
 * - `others` maps the names of further repos to `{ files, card }`. `renamed` maps old names to those that they redirect to.
 * - `redirects`: LFS files are served from `cdnUrl`, at a signed address that lasts `signedForMs`.
 * - `refusesOpenRanges`, `maxRangeBytes`: such ranges get a 400, as from the real CDN. `ignoresRanges`: all get a 200.
 * - `intercept(request, response)` may answer first, on either port, by returning something.
 * - `onChunk(bytes, { path, offset, start, end, request, response })` is awaited before each 64 KiB of a file is sent.
 *   It may wait (a slow or stalled link), destroy `response` (a cut), or return other bytes.
 * - `tls` is `{ key, cert }`, for https on both ports.
 */
export async function startStandInHub(files, { host = '127.0.0.1', port = 0, cdnPort = 0, tls, ...options } = {}) {
  const earlier = new Map()
  let key = randomBytes(16)
  const hub = {
    repo: REPO,
    others: {},
    renamed: {},
    redirects: true,
    signedForMs: 3_600_000,
    refusesOpenRanges: false,
    maxRangeBytes: Number.POSITIVE_INFINITY,
    ignoresRanges: false,
    ...options,
    files,
    commit: sha1('first'),
    /** The requests to the Hub's own port, and to the CDN's. */
    requests: [],
    cdnRequests: [],
    /** `payloadBytes` are the bytes of files that were handed to a socket. The others count both ports. */
    counts: { payloadBytes: 0, requests: 0, connections: 0 },
    downloads: () => hub.requests.filter(({ url }) => url.includes('/resolve/')),
    /** Moves `main` to a new commit, and returns that. The old one is still served. */
    addCommit(newFiles) {
      earlier.set(hub.commit, hub.files)
      return Object.assign(hub, { files: newFiles, commit: sha1(hub.commit) }).commit
    },
    /** Makes the CDN refuse every address that has been signed so far. */
    revokeAddresses() {
      key = randomBytes(16)
    },
  }
  const otherAt = (commit) => Object.entries(hub.others).find(([repo]) => sha1(repo) === commit)?.[1]
  const filesAt = (commit) => (commit === hub.commit ? hub.files : (earlier.get(commit) ?? otherAt(commit)?.files))
  /** The newest comes first. */
  const commitsOf = (repo) => (repo === hub.repo ? [hub.commit, ...earlier.keys()] : [sha1(repo)])
  const signatureOf = (pathname, expires) => createHmac('sha256', key).update(`${pathname} ${expires}`).digest('hex')
  // The query is the real CDN's, and the path ends as the file's does, so that one `intercept` suits both ports.
  const signed = (commit, encodedPath) => {
    const [pathname, expires] = [`/${commit}/${encodedPath}`, Math.ceil((Date.now() + hub.signedForMs) / 1000)]
    return `${hub.cdnUrl}${pathname}?Expires=${expires}&Signature=${signatureOf(pathname, expires)}`
  }

  function answerAsHub(request, response, { pathname, search, searchParams }) {
    const refuse = (status, code) => response.writeHead(status, { 'x-error-code': code }).end()
    const json = (value) => response.end(JSON.stringify(value))
    const route = ROUTE.exec(pathname) ?? ROUTE.exec(`${pathname.replace(/\/(refs|auth-check)$/, '')}/revision/main`)
    const [, repo, kind, revision, encodedPath] = route ?? []
    if (Object.hasOwn(hub.renamed, repo))
      return response.writeHead(307, { location: `${pathname.replace(repo, hub.renamed[repo])}${search}` }).end()
    if (repo !== hub.repo && !Object.hasOwn(hub.others, repo)) return refuse(401, 'RepoNotFound')
    const isNamed = (commit) =>
      ['main', 'HEAD'].includes(revision) || (revision.length > 4 && commit.startsWith(revision))
    const commit = commitsOf(repo).find(isNamed)
    const files = filesAt(commit)
    if (files === undefined) return refuse(404, 'RevisionNotFound')
    const paths = Object.keys(files)
    if (kind === 'revision' && pathname.endsWith('/refs'))
      return json({
        branches: [{ name: 'main', ref: 'refs/heads/main', targetCommit: commit }],
        tags: [],
        converts: [],
      })
    if (kind === 'revision') {
      const siblings = paths.map((rfilename) => ({ rfilename }))
      return json({ id: repo, sha: commit, siblings, ...(hub.others[repo] ?? hub).card })
    }
    if (kind === 'paths-info') {
      const describe = (path) => ({ ...itemOf(path, files[path]), lastCommit: { id: commit } })
      return readJson(request).then((body) => json(paths.filter((path) => body.paths.includes(path)).map(describe)))
    }
    if (kind === 'tree') {
      const folder = decodeURIComponent(encodedPath)
      if (folder !== '' && !paths.some((path) => path.startsWith(`${folder}/`))) return refuse(404, 'EntryNotFound')
      const from = Number(searchParams.get('cursor'))
      if (from + PAGE < paths.length)
        response.setHeader('link', `<${hub.url}${pathname}?cursor=${from + PAGE}>; rel="next"`)
      return json(paths.slice(from, from + PAGE).map((path) => itemOf(path, files[path])))
    }
    const path = decodeURIComponent(encodedPath)
    response.setHeader('x-repo-commit', commit)
    if (!Object.hasOwn(files, path)) return refuse(404, 'EntryNotFound')
    const { oid, size, lfs } = itemOf(path, files[path])
    const etag = `"${lfs?.oid ?? oid}"`
    if (!lfs || !hub.redirects)
      return sendFile(hub, request, response, { path, contents: files[path], headers: { etag } })
    const location = signed(commit, encodedPath)
    return response.writeHead(302, { location, 'x-linked-etag': etag, 'x-linked-size': size }).end()
  }

  function answerAsCdn(request, response, { pathname, searchParams }) {
    const expires = searchParams.get('Expires')
    if (searchParams.get('Signature') !== signatureOf(pathname, expires) || Date.now() > 1000 * Number(expires))
      return response.writeHead(403).end()
    const [, commit, path] = /^\/(\w+)\/(.*)/.exec(decodeURIComponent(pathname))
    const contents = filesAt(commit)?.[path]
    if (contents === undefined) return response.writeHead(404).end()
    // The real CDN's ETag is a hash too, but not the one in the listing.
    const etag = `"${createHash('sha256').update(pathname).digest('hex')}"`
    return sendFile(hub, request, response, { path, contents, headers: { etag } })
  }

  const servers = []
  async function listen(at, log, answer) {
    const server = (tls ? createTlsServer(tls) : createServer()).listen(at, host)
    servers.push(server)
    server.on('connection', () => hub.counts.connections++)
    server.on('request', (request, response) => {
      hub[log].push(request)
      hub.counts.requests++
      if (!hub.intercept?.(request, response)) answer(request, response, new URL(request.url, hub.url))
    })
    await once(server, 'listening')
    return `${tls ? 'https' : 'http'}://${host}:${server.address().port}`
  }

  // Files on disk are hashed now, so that no client's time includes it.
  for (const [path, contents] of Object.entries(files)) if (isOnDisk(contents)) itemOf(path, contents)
  hub.url = await listen(port, 'requests', answerAsHub)
  hub.cdnUrl = await listen(cdnPort, 'cdnRequests', answerAsCdn)
  hub.close = () => {
    for (const server of servers) server.close().closeAllConnections()
  }
  return hub
}
