// Answers the Hub's clients from the team's catalog and peers. It never calls the Hub, and never reads a token.

import { createServer, type IncomingMessage, type OutgoingHttpHeaders, type ServerResponse } from 'node:http'
import { type HttpServer, listen } from '../daemon/listen.js'
import { asTensorSwapError, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Model } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import type { CatalogEntry, CatalogFile } from '../peer/backend/catalog.js'
import { isLoopbackHost, type ListenAddress } from '../peer/backend/inputs.js'
import { printable } from '../printable.js'
import { HttpRefusal, sourcesAway, teamAway, unknownRepo, unknownRevision } from './refusal.js'
import { type HubRoute, isSet, pathsOf, rangeOf, routeOf } from './request.js'
import { lfsPointer, Snapshot } from './snapshot.js'

/** Python gives up after 10 s of silence, and should hear why before that. */
const PATIENCE_MS = 7000
const REQUEST_MS = 10_000
/** A client that takes nothing for this long is cut off. */
const SILENCE_MS = 60_000
/** How long a look-up is reused while a member is away. That costs each seconds, and a client makes two for a file. */
const REUSE_MS = 15_000
/**
 * A look-up takes time for every file of the repo, and a client makes one for every file. So that of a large repo is
 * reused, or a download of it all would take time by the square of its files.
 */
const LARGE_REPO = { files: 250, reuseMsPerFile: 1 }

/** What the mirror uses of its daemon. */
interface MirrorSource {
  hold(entry: CatalogEntry, path: string): Promise<{ model: Model }>
}

export interface MirrorOptions {
  /** The daemon's peer, whose models `hold` gives. */
  peer: Pick<Backend, 'repos' | 'writeRange'>
  onWarning(message: string): void
  /** How long a request waits for the catalog and a first block together. */
  patienceMs?: number
}

interface RecentLookUp {
  snapshot: Snapshot
  catalogVersion: number
}

/** One request that is being answered. */
interface MirrorRequest {
  daemon: MirrorSource
  peer: MirrorOptions['peer']
  /** What was lately found by a slow look-up, by repo and revision. It is dropped once the catalog changes. */
  recent: Map<string, RecentLookUp>
  request: IncomingMessage
  response: ServerResponse
  /** Aborts when the response has ended or the client has gone. */
  signal: AbortSignal
  /** When the client must have heard something, on the clock of `performance.now()`. */
  deadline: number
}

export function checkMirrorAddress(address: ListenAddress, isOpen: boolean): void {
  if (isOpen || isLoopbackHost(address.host)) return
  const risk = `the Hub mirror has no login, so anyone who reaches ${address.name} could read the team's models`
  throw new TensorSwapError('BAD_ARGUMENT', `${risk}; bind it to 127.0.0.1, or allow this with --hub-open`)
}

function within<Value>(ms: number, work: Promise<Value>, late: () => Error): Promise<Value> {
  const { promise, resolve, reject } = Promise.withResolvers<Value>()
  const timer = setTimeout(() => reject(late()), Math.max(0, ms))
  work.then(resolve, reject)
  return promise.finally(() => clearTimeout(timer))
}

function sendJson(response: ServerResponse, status: number, value: object, headers?: OutgoingHttpHeaders): void {
  const body = Buffer.from(printable(JSON.stringify(value)))
  response
    .writeHead(status, { ...headers, 'content-type': 'application/json', 'content-length': body.length })
    .end(body)
}

async function snapshotOf(
  { peer, recent, signal, deadline }: MirrorRequest,
  { repo, revision }: HubRoute,
): Promise<Snapshot> {
  const key = `${repo.toLowerCase()}@${revision}`
  const known = recent.get(key)
  const catalogVersion = peer.repos.version
  if (known !== undefined && known.catalogVersion === catalogVersion) return known.snapshot
  const away = (): HttpRefusal => teamAway(repo, revision)
  const found = await within(deadline - performance.now(), peer.repos.lookUp(repo, revision, signal), away)
  if (found.entries.length === 0)
    throw found.isTeamAway ? away() : (found.isRepoKnown ? unknownRevision : unknownRepo)(repo, revision)
  const snapshot = new Snapshot(found.entries, revision)
  const { length } = found.entries[0].files
  if (found.isTeamAway || length > LARGE_REPO.files) {
    const reuseMs = found.isTeamAway ? REUSE_MS : Math.min(REUSE_MS, length * LARGE_REPO.reuseMsPerFile)
    recent.set(key, { snapshot, catalogVersion })
    setTimeout(() => recent.delete(key), reuseMs).unref()
  }
  return snapshot
}

/** Each holder is tried until one gives a first block, while a failure can still be told in a status. */
async function sendBody(
  { daemon, peer, response, signal, deadline }: MirrorRequest,
  holders: CatalogEntry[],
  { path, size }: CatalogFile,
  range: [number, number],
  sendHead: () => void,
): Promise<void> {
  const late = (): Error => new TensorSwapError('TIMEOUT', 'no peer has sent any of it yet; try again')
  for (const [index, entry] of holders.entries()) {
    throwIfAborted(signal)
    const attempt = new AbortController()
    signal.addEventListener('abort', () => attempt.abort())
    const begun = Promise.withResolvers<void>()
    const onFirstBlock = (): void => {
      throwIfAborted(attempt.signal)
      sendHead()
      begun.resolve()
    }
    const sent = daemon.hold(entry, path).then(({ model }) => {
      if (model.root !== entry.root || model.files.get(path)?.size !== size)
        throw new TensorSwapError('BAD_MANIFEST', `${entry.root} does not have ${path} as the catalog lists it`)
      return peer.writeRange(model, { path, range, client: response, signal: attempt.signal, onFirstBlock })
    })
    try {
      await within((deadline - performance.now()) / (holders.length - index), Promise.race([begun.promise, sent]), late)
    } catch (thrown) {
      attempt.abort()
      if (index + 1 < holders.length) continue
      const error = asTensorSwapError(thrown)
      throw error.retryable ? sourcesAway(entry.repo, path, error.message) : error
    }
    return sent
  }
}

async function sendFile(asked: MirrorRequest, snapshot: Snapshot, { verb, path }: HubRoute): Promise<void> {
  const { request, response } = asked
  const { file, holders } = snapshot.file(path)
  const common = { 'x-repo-commit': snapshot.commit, 'content-type': 'application/octet-stream' }
  if (verb === 'raw' && file.lfsSha256) {
    const pointer = lfsPointer(file)
    response.writeHead(200, { ...common, etag: `"${file.gitOid}"`, 'content-length': pointer.length }).end(pointer)
    return
  }
  const etag = `"${file.lfsSha256 ?? file.gitOid}"`
  const range = rangeOf(request, file.size, etag)
  const [start, end] = range ?? [0, file.size]
  const headers: OutgoingHttpHeaders = { ...common, etag, 'accept-ranges': 'bytes', 'content-length': end - start }
  if (range !== undefined) headers['content-range'] = `bytes ${start}-${end - 1}/${file.size}`
  // The JavaScript client learns a size from this header alone, and an empty file has no range to give.
  else if (file.size === 0) headers['content-range'] = 'bytes */0'
  const status = range === undefined ? 200 : 206
  if (request.method === 'HEAD' || start === end) return void response.writeHead(status, headers).end()

  await sendBody(asked, holders, file, [start, end], () => response.writeHead(status, headers))
  response.end()
}

async function answer(asked: MirrorRequest): Promise<void> {
  const { request, response } = asked
  const route = routeOf(request.url ?? '')
  const { verb, path, query } = route
  const methods = verb === 'paths-info' ? ['POST'] : ['GET', 'HEAD']
  if (!methods.includes(request.method ?? ''))
    throw new HttpRefusal(405, `this takes only ${methods.join(' and ')}`, { allow: methods.join(', ') })
  const wanted = verb === 'paths-info' ? await pathsOf(request) : undefined
  const snapshot = await snapshotOf(asked, route)
  if (wanted !== undefined) sendJson(response, 200, snapshot.describe(wanted.paths, wanted.expand))
  else if (verb === 'revision') sendJson(response, 200, snapshot.info(isSet(query.get('blobs'))))
  else if (verb !== 'tree') await sendFile(asked, snapshot, route)
  else sendJson(response, 200, snapshot.tree(path, isSet(query.get('recursive')), isSet(query.get('expand'))))
}

export function serveMirror(address: ListenAddress, daemon: MirrorSource, options: MirrorOptions): Promise<HttpServer> {
  const { peer, onWarning, patienceMs = PATIENCE_MS } = options
  const recent = new Map<string, RecentLookUp>()
  const isLocal = isLoopbackHost(address.host)
  const server = createServer(
    { requestTimeout: REQUEST_MS, keepAliveTimeout: SILENCE_MS },
    async (request, response) => {
      const ended = new AbortController()
      const end = (): void => ended.abort()
      // A response that is queued behind another on its connection hears nothing of that connection's end.
      request.socket.setMaxListeners(0).once('close', end)
      ended.signal.addEventListener('abort', () => request.socket.off('close', end))
      response.setHeader('x-content-type-options', 'nosniff').on('close', end)
      try {
        // A web page can point a name of its own at loopback, and would then be allowed to read the answers.
        if (isLocal && !isLoopbackHost(request.headers.host?.replace(/:\d+$/, '')))
          throw new HttpRefusal(403, 'this mirror is on loopback, and answers only to localhost, 127.0.0.1 and [::1]')
        const deadline = performance.now() + patienceMs
        await answer({ daemon, peer, recent, request, response, signal: ended.signal, deadline })
      } catch (error) {
        if (ended.signal.aborted) return
        const refusal =
          error instanceof HttpRefusal ? error : new HttpRefusal(500, "the mirror has failed; see the daemon's log")
        // The query is left out, since it may carry a token.
        if (refusal.status >= 500)
          onWarning(`the Hub mirror cannot serve ${request.url?.split('?')[0]}: ${messageOf(error)}`)
        // Clients check only the length, so a file that cannot be finished must end short.
        if (response.headersSent) response.destroy()
        else sendJson(response, refusal.status, { error: refusal.message }, refusal.headers)
      }
    },
  ).setTimeout(SILENCE_MS)
  return listen(server, address, 'the Hub mirror', onWarning)
}
