// The Hub's answers, from a stand-in on loopback, and the listings that its clients keep.
import assert from 'node:assert/strict'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { createServer, Socket } from 'node:net'
import { join } from 'node:path'
import { checkPath } from '../../../dist/dag/names.js'
import { download } from '../../../dist/origin/fetch/download.js'
import { readListing } from '../../../dist/origin/hub/cache/listing.js'
import { RepoCache } from '../../../dist/origin/hub/cache/repo-cache.js'
import { hubEnvironment } from '../../../dist/origin/hub/environment.js'
import { HubReader } from '../../../dist/origin/hub/reader.js'
import { askRevision, filesAt } from '../../../dist/origin/hub/repo.js'
import { pickFiles } from '../../../dist/origin/pick.js'
import { Home } from '../../../dist/store/home/home.js'
import { hasValidTimes, resolutionAfter } from '../../../dist/team/resolution.js'
import { jsonwise, textwise } from '../mutate.js'
import { isCount, json } from './samples.js'
import { startPeer } from './sessions.js'

const CODES = ['PROTOCOL_ERROR', 'UNREACHABLE', 'REFUSED', 'NOT_FOUND', 'BAD_PATH']
const COMMIT = 'c'.repeat(40)
const TOKEN = 'hf_madeUpForFuzzing'
const CONTENTS = 'the contents of every file'
const OID = createHash('sha1').update(`blob ${CONTENTS.length}\0${CONTENTS}`).digest('hex')
const SHA256 = createHash('sha256').update(CONTENTS).digest('hex')
const SIZE = CONTENTS.length
const ITEMS = [
  { type: 'directory', path: 'a', oid: OID, size: 0 },
  { type: 'file', path: 'a/pytorch_model.bin', oid: OID, size: SIZE },
  { type: 'file', path: 'a/model.safetensors', oid: OID, size: SIZE, lfs: { oid: SHA256, size: SIZE } },
]

const reply = (body, head = '200 OK') =>
  Buffer.concat([Buffer.from(`HTTP/1.1 ${head}\r\nconnection: close\r\n\r\n`), Buffer.from(body)])

/** `answer(url, count)` gives the raw bytes of a response. `count` starts again at each `call()`. */
async function standIn(dir, answer) {
  let count = 0
  const server = createServer((socket) => {
    socket.on('error', () => socket.destroy())
    socket.once('data', (request) => socket.end(answer(String(request).split(' ')[1], ++count)))
  }).listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = server.address()
  const endpoint = `http://127.0.0.1:${port}`
  // A mutant's link or redirect may name any host, and nothing but the stand-in may be contacted.
  // The guard is on sockets, so that it holds whichever HTTP client is used.
  const { connect } = Socket.prototype
  Socket.prototype.connect = function (...args) {
    const [to] = args.flat()
    if (to.host === '127.0.0.1' && Number(to.port) === port) return connect.apply(this, args)
    setImmediate(() => this.destroy(new Error('it is not the stand-in')))
    return Object.assign(this, { connecting: true })
  }
  const call = () => {
    count = 0
    const environment = hubEnvironment({ HF_ENDPOINT: endpoint, HF_HOME: join(dir, 'hf'), HF_TOKEN: TOKEN })
    const { signal } = new AbortController()
    return { repo: 'org/model', revision: 'main', environment, signal, timeoutMs: 5000, tries: 1, onWarning() {} }
  }
  const close = () => {
    Socket.prototype.connect = connect
    server.close()
  }
  return { call, close }
}

function checkFiles(files) {
  assert.equal(new Set(files.map(({ path }) => path)).size, files.length)
  for (const { path, size, gitOid, lfsSha256 = SHA256 } of files) {
    checkPath(path)
    assert(isCount(size) && /^[0-9a-f]{40} [0-9a-f]{64}$/.test(`${gitOid} ${lfsSha256}`))
  }
}

export const HUB = {
  async 'hub-revision'(dir) {
    let body
    const { call, close } = await standIn(dir, () => reply(body))
    const info = { id: 'org/model', sha: COMMIT, lastModified: '2024-02-19T10:57:45.000Z' }
    return {
      seeds: [json(info), json({ ...info, tensorswap: { resolvedAt: 1, order: 2 } })],
      mutate: jsonwise,
      codes: CODES,
      cost: 4,
      close,
      async read(bytes) {
        body = bytes
        const answer = await askRevision(call())
        assert.match(answer.commit, /^[0-9a-f]{40}$/)
        assert(hasValidTimes(answer.fromMirror ?? resolutionAfter([], answer)))
      },
    }
  },

  /** A listing that is accepted has every file, and fills the cache with right files or fails. */
  async 'hub-listing'(dir) {
    let body
    const { call, close } = await standIn(dir, (url) => reply(url.includes('/resolve/') ? CONTENTS : body))
    const peer = await startPeer(join(dir, 'peer'), 'fetcher', { listen: [] })
    const { swarms, catalog, bytes: counts } = peer.parts
    const fetching = { swarms, catalog, bytes: counts, pool: peer.pool, settings: peer.settings }
    return {
      seeds: [json(ITEMS)],
      mutate: jsonwise,
      codes: [...CODES, 'BAD_CHECKSUM', 'NO_MATCH', 'LIMIT_EXCEEDED', 'DISK_FULL'],
      cost: 6,
      close: () => peer.stop().finally(close),
      async read(bytes) {
        body = bytes
        const files = await filesAt(call(), COMMIT)
        checkFiles(files)
        const paths = files.map(({ path }) => path)
        const listed = JSON.parse(bytes).filter(({ type }) => type !== 'directory')
        assert.deepEqual(
          paths,
          listed.map(({ path }) => path),
        )
        pickFiles(paths, {})
        rmSync(join(dir, 'hf'), { recursive: true, force: true })
        const [access, tree] = [call(), { repo: 'org/model', commit: COMMIT, files }]
        const cache = new RepoCache(access, new Home(join(dir, 'hf', 'home')))
        const store = cache.storeFor(tree, files, { isFetchedByOthers: false, onFinished: async () => {} })
        const reader = new HubReader(access, COMMIT)
        await download(fetching, { tree, picked: files, store, reader }, access).finally(() => reader.close())
        for (const path of paths) assert.equal(readFileSync(join(cache.snapshot(COMMIT), path), 'utf8'), CONTENTS)
        assert.deepEqual(readdirSync(dir), ['hf', 'peer'])
      },
    }
  },

  /** The status line and headers of a listing's first page. */
  async 'hub-headers'(dir) {
    let head
    const { call, close } = await standIn(dir, (_, count) =>
      count === 1 ? reply(json(ITEMS.slice(0, 2)), head) : reply(json(ITEMS.slice(2))),
    )
    return {
      seeds: [
        '200 OK\r\nlink: </page?cursor=1>; rel="next"\r\ndate: Mon, 19 Feb 2024 10:57:45 GMT',
        '200 OK\r\nupgrade: other\r\nconnection: upgrade',
        '307 Moved\r\nlocation: /other?signature=secret',
        '401 No\r\nx-error-code: GatedRepo\r\nretry-after: 1\r\nratelimit: "api";r=0;t=55',
      ],
      mutate: textwise,
      codes: CODES,
      cost: 4,
      close,
      async read(bytes) {
        head = bytes.toString()
        const files = await filesAt(call(), COMMIT).catch((error) => {
          assert(!error.message.includes(TOKEN) && !error.message.includes('signature='))
          throw error
        })
        checkFiles(files)
      },
    }
  },

  /** The status line and headers of the answer to a range. A read that ends has yielded as many bytes as were asked for. */
  async 'hub-range'(dir) {
    let head
    const part = CONTENTS.slice(4, 12)
    const ranged = `206 OK\r\ncontent-range: bytes 4-11/${SIZE}`
    const { call, close } = await standIn(dir, (_, count) => reply(part, count === 1 ? head : ranged))
    const file = { path: 'model.safetensors', size: SIZE, gitOid: OID, lfsSha256: SHA256 }
    return {
      seeds: [
        `${ranged}\r\ncontent-length: 8\r\nx-repo-commit: ${COMMIT}\r\netag: "${SHA256}"`,
        `${ranged}\r\ncontent-encoding: identity`,
        `302 Found\r\nlocation: /a?Expires=1&signature=secret\r\nx-linked-size: ${SIZE}\r\nx-linked-etag: "${SHA256}"`,
        '302 Found\r\nlocation: /a?X-Amz-Date=20240219T105745Z&X-Amz-Expires=3600&signature=secret',
      ],
      mutate: textwise,
      codes: [...CODES, 'SOURCE_CHANGED'],
      cost: 4,
      close,
      async read(bytes) {
        head = bytes.toString()
        const access = call()
        let count = 0
        try {
          for await (const chunk of new HubReader(access, COMMIT).read(file, 4, 12, access.signal))
            count += chunk.length
        } catch (error) {
          assert(!error.message.includes(TOKEN) && !error.message.includes('signature='))
          throw error
        }
        assert.equal(count, part.length)
      },
    }
  },

  'hub-cached-listing'(dir) {
    mkdirSync(join(dir, 'trees'))
    const small = { size: SIZE, blob_id: OID }
    return {
      seeds: [
        json({ format_version: 1, files: { a: small, 'b/c': { ...small, lfs_sha256: SHA256, lfs_size: SIZE } } }),
      ],
      mutate: jsonwise,
      cost: 2,
      async read(bytes) {
        writeFileSync(join(dir, 'trees', `${COMMIT}.json`), bytes)
        const files = await readListing(dir, 'python', COMMIT)
        return files !== undefined && checkFiles(files)
      },
    }
  },
}
