// Answers the Hub's clients from the team's catalog and peers. It never calls the Hub, and never reads a token.

import { once } from 'node:events'
import { createServer, type IncomingMessage, type OutgoingHttpHeaders, type ServerResponse } from 'node:http'
import type { Multiaddr } from '@multiformats/multiaddr'
import type { Daemon } from '../daemon/daemon.js'
import { type HttpServer, listen } from '../daemon/listen.js'
import { asTensorSwapError, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { CatalogEntry, CatalogFile } from '../hub/catalog.js'
import { hostOf, isLoopbackHost, nameOf } from '../net/address.js'
import type { Chunk } from '../peer/api.js'
import type { OpenModel } from '../peer/model.js'
import { printable } from '../printable.js'
import { Refusal, sourcesAway, teamAway, unknownRepo, unknownRevision } from './refusal.js'
import { isSet, pathsOf, type Route, rangeOf, routeOf } from './request.js'
import { lfsPointer, Snapshot } from './snapshot.js'

/** Python gives up after 10 s of silence, and should hear why before that. */
const PATIENCE_MS = 7000
const REQUEST_MS = 10_000
/** A client that takes nothing for this long is cut off, which frees what was read ahead for it. */
const SILENCE_MS = 60_000
/** A snapshot is fetched 8 files at a time, and two such clients fit in the default memory budget. */
const READ_AHEAD_BYTES = 16 * 2 ** 20
/** A silent member costs every look-up seconds, and a client makes two for each file. */
const REUSE_MS = 15_000
/** A look-up takes time for every file of the repo. One of a large repo is reused, or a snapshot would take the square. */
const LARGE_REPO = { files: 250, reuseMsPerFile: 1 }

type Team = Pick<Daemon, 'lookUp' | 'hold'>

export interface MirrorOptions {
  onWarning(message: string): void
  /** How long a request waits for the catalog and a first block together. */
  patienceMs?: number
}

interface Call {
  team: Team
  /** What was lately found by a slow look-up, by repo and revision. */
  recent: Map<string, Snapshot>
  request: IncomingMessage
  response: ServerResponse
  /** Aborts when the response has ended or the client has gone. */
  signal: AbortSignal
  /** On the clock of `performance.now()`. */
  deadline: number
}

export function checkMirrorAddress(address: Multiaddr, isOpen: boolean): void {
  if (isOpen || isLoopbackHost(hostOf(address))) return
  const risk = `the Hub mirror has no login, so anyone who reaches ${nameOf(address)} could read the team's models`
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

async function snapshotOf({ team, recent, signal, deadline }: Call, { repo, revision }: Route): Promise<Snapshot> {
  const key = `${repo.toLowerCase()}@${revision}`
  const known = recent.get(key)
  if (known !== undefined) return known
  const away = (): Refusal => teamAway(repo, revision)
  const found = await within(deadline - performance.now(), team.lookUp(repo, revision, signal), away)
  if (found.entries.length === 0)
    throw found.isTeamAway ? away() : (found.isRepoKnown ? unknownRevision : unknownRepo)(repo, revision)
  const snapshot = new Snapshot(found.entries)
  const { length } = found.entries[0].files
  if ((found.isTeamAway || length > LARGE_REPO.files) && !recent.has(key)) {
    const reuseMs = found.isTeamAway ? REUSE_MS : Math.min(REUSE_MS, length * LARGE_REPO.reuseMsPerFile)
    recent.set(key, snapshot)
    setTimeout(() => recent.delete(key), reuseMs).unref()
  }
  return snapshot
}

/** Resolves once a first block is here, while a failure can still be told in a status. Each holder gets a turn. */
async function beginReading(
  { team, signal, deadline }: Call,
  holders: CatalogEntry[],
  { path, size }: CatalogFile,
  [start, end]: [number, number],
): Promise<{ first: IteratorResult<Chunk, void>; rest: AsyncGenerator<Chunk, void> }> {
  const late = (): Error => new TensorSwapError('TIMEOUT', 'no peer has sent any of it yet; try again')
  for (let index = 0; ; index++) {
    throwIfAborted(signal)
    const entry = holders[index]
    const turn = new AbortController()
    signal.addEventListener('abort', () => turn.abort())
    const begin = async () => {
      const { model } = await team.hold(entry)
      if (model.files.get(path)?.size !== size)
        throw new TensorSwapError('BAD_MANIFEST', `${entry.root} does not have ${path} as the catalog lists it`)
      const backpressure = { highBytes: READ_AHEAD_BYTES }
      const rest = (model as OpenModel).range(path, start, end, { signal: turn.signal, priority: 'high', backpressure })
      return { first: await rest.next(), rest }
    }
    try {
      return await within((deadline - performance.now()) / (holders.length - index), begin(), late)
    } catch (thrown) {
      turn.abort()
      if (index + 1 < holders.length) continue
      const error = asTensorSwapError(thrown)
      throw error.retryable ? sourcesAway(entry.repo, path, error.message) : error
    }
  }
}

async function sendFile(call: Call, snapshot: Snapshot, { verb, path }: Route): Promise<void> {
  const { request, response, signal } = call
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

  const { first, rest } = await beginReading(call, holders, file, [start, end])
  response.writeHead(status, headers)
  for (let step = first; !step.done; step = await rest.next()) {
    if (!response.write(step.value.data)) await once(response, 'drain', { signal })
  }
  response.end()
}

async function answer(call: Call): Promise<void> {
  const { request, response } = call
  const route = routeOf(request.url ?? '')
  const { verb, path, query } = route
  const methods = verb === 'paths-info' ? ['POST'] : ['GET', 'HEAD']
  if (!methods.includes(request.method ?? ''))
    throw new Refusal(405, `this takes only ${methods.join(' and ')}`, { allow: methods.join(', ') })
  const asked = verb === 'paths-info' ? await pathsOf(request) : undefined
  const snapshot = await snapshotOf(call, route)
  if (asked !== undefined) sendJson(response, 200, snapshot.describe(asked.paths, asked.expand))
  else if (verb === 'revision') sendJson(response, 200, snapshot.info(isSet(query.get('blobs'))))
  else if (verb !== 'tree') await sendFile(call, snapshot, route)
  else sendJson(response, 200, snapshot.tree(path, isSet(query.get('recursive')), isSet(query.get('expand'))))
}

export function serveMirror(address: Multiaddr, team: Team, options: MirrorOptions): Promise<HttpServer> {
  const { onWarning, patienceMs = PATIENCE_MS } = options
  const recent = new Map<string, Snapshot>()
  const isLocal = isLoopbackHost(hostOf(address))
  const server = createServer(
    { requestTimeout: REQUEST_MS, keepAliveTimeout: SILENCE_MS },
    async (request, response) => {
      const ended = new AbortController()
      response.setHeader('x-content-type-options', 'nosniff').on('close', () => ended.abort())
      try {
        // A web page can point a name of its own at loopback, and would then be allowed to read the answers.
        if (isLocal && !isLoopbackHost(request.headers.host?.replace(/:\d+$/, '')))
          throw new Refusal(403, 'this mirror is on loopback, and answers only to localhost, 127.0.0.1 and [::1]')
        await answer({
          team,
          recent,
          request,
          response,
          signal: ended.signal,
          deadline: performance.now() + patienceMs,
        })
      } catch (error) {
        if (ended.signal.aborted) return
        const refusal =
          error instanceof Refusal ? error : new Refusal(500, "the mirror has failed; see the daemon's log")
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
