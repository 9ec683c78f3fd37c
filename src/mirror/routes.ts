// Turns each of the Hub's routes into calls on the daemon's pulls.
import type { IncomingMessage } from 'node:http'
import type { Log } from '../daemon/log.js'
import type { Pulls } from '../daemon/pulls/pulls.js'
import type { Backend } from '../peer/backend/backend.js'
import { type FoundRepo, NotServed, type RepoFile } from '../peer/backend/catalog.js'
import { Download, type DownloadResources } from './download.js'
import { askAgain, HttpRefusal, leftOut, slowLookUp } from './refusal.js'
import type { Reply } from './reply.js'
import { type HubRoute, isSet, pathsOf } from './request.js'
import { lfsPointer, Snapshot } from './snapshot.js'

/** After this, a client that has the model in its own cache is better off with that. */
const LOOK_UP_MS = 60_000

export interface RouteResources extends DownloadResources {
  pulls: Pick<Pulls, 'lookUp' | 'refs' | 'admit' | 'open'>
  peer: Pick<Backend, 'writeRange' | 'pins'>
  log: Log
  /** How long a file's request waits for its head, if the client takes no interim response. */
  patienceMs: number
}

/** One request that is being answered. */
export interface Asked {
  request: IncomingMessage
  reply: Reply
  route: HubRoute
}

/** Runs work with a signal that also aborts if the client has not had its head in time, and then throws `late()`. */
async function headWithin<Value>(
  ms: number,
  reply: Reply,
  late: () => Error,
  work: (signal: AbortSignal) => Promise<Value>,
): Promise<Value> {
  const over = new AbortController()
  const abort = (): void => over.abort(reply.signal.reason)
  const timer = setTimeout(() => reply.hasBegun || over.abort(late()), ms)
  reply.signal.addEventListener('abort', abort)
  if (reply.signal.aborted) abort()
  try {
    return await work(over.signal)
  } catch (error) {
    throw over.signal.aborted ? over.signal.reason : error
  } finally {
    clearTimeout(timer)
    reply.signal.removeEventListener('abort', abort)
  }
}

function lookUp({ pulls }: RouteResources, { reply, route: { repo, revision } }: Asked): Promise<FoundRepo> {
  const late = (): Error => slowLookUp(repo, LOOK_UP_MS)
  return headWithin(LOOK_UP_MS, reply, late, (signal) => pulls.lookUp(repo, revision, signal))
}

/** For the routes that are about a repo as a whole, which exists even if the team holds only other revisions. */
function lookUpMain(resources: RouteResources, asked: Asked): Promise<FoundRepo | undefined> {
  return lookUp(resources, asked).catch((error) => {
    if (!(error instanceof NotServed && error.why === 'no-revision')) throw error
    return undefined
  })
}

/** llama.cpp takes its commit from here, so `main` and the pinned branches are what the other routes would give. */
async function sendRefs(resources: RouteResources, asked: Asked): Promise<void> {
  const { reply, route } = asked
  const main = await lookUpMain(resources, asked)
  const repo = main?.repo ?? route.repo
  const { branches = [], tags = [] } = (await resources.pulls.refs(repo, reply.signal)) ?? {}
  const [heads, tagged] = [branches, tags].map((refs) => new Map(refs.map(({ name, commit }) => [name, commit])))
  if (main !== undefined) heads.set('main', main.commit)
  for (const { branch, commit } of resources.peer.pins.list(repo))
    (tagged.has(branch) ? tagged : heads).set(branch, commit)
  const listOf = (commits: Map<string, string>, folder: string): object[] =>
    [...commits].map(([name, targetCommit]) => ({ name, ref: `refs/${folder}/${name}`, targetCommit }))
  reply.json(200, { branches: listOf(heads, 'heads'), tags: listOf(tagged, 'tags'), converts: [], pullRequests: [] })
}

async function sendFile(resources: RouteResources, asked: Asked, found: FoundRepo, signal: AbortSignal): Promise<void> {
  const { reply, route } = asked
  const file = new Snapshot(found).file(route.path)
  if (route.verb === 'raw' && file.lfsSha256) {
    const pointer = lfsPointer(file)
    const headers = { 'x-repo-commit': found.commit, 'content-type': 'application/octet-stream' }
    return reply.whole(200, { ...headers, etag: `"${file.gitOid}"`, 'content-length': pointer.length }, pointer)
  }
  try {
    await sendContents(resources, asked, found, file, signal)
  } catch (error) {
    throw error instanceof NotServed && error.why === 'left-out' ? leftOut(found.repo, found.commit, file.path) : error
  }
}

async function sendContents(
  resources: RouteResources,
  { request, reply }: Asked,
  found: FoundRepo,
  file: RepoFile,
  signal: AbortSignal,
): Promise<void> {
  const download = new Download(resources, request, reply, found, file)
  if (request.method === 'HEAD' || file.size === 0) {
    await resources.pulls.admit(found, file.path)
    return reply.whole(download.status, download.headers)
  }
  const startedAt = performance.now()
  let isComplete = false
  try {
    await download.send(signal)
    isComplete = true
  } finally {
    const { result } = download
    const about = { repo: found.repo, commit: found.commit, file: file.path, result, bytes: reply.sentBytes }
    const ms = Math.round(performance.now() - startedAt)
    if (result !== undefined) resources.log('info', 'mirror download', { ...about, isComplete, ms })
  }
}

function answerFile(resources: RouteResources, asked: Asked): Promise<void> {
  const { reply, route } = asked
  if (reply.takesInterim)
    return lookUp(resources, asked).then((found) => sendFile(resources, asked, found, reply.signal))
  // Only the requests for files have a timeout in Python, and only they are made again after a 429.
  const late = (): Error => askAgain(`${route.path} of ${route.repo} is still on its way`)
  return headWithin(resources.patienceMs, reply, late, async (signal) =>
    sendFile(resources, asked, await resources.pulls.lookUp(route.repo, route.revision, signal), signal),
  )
}

export async function answer(resources: RouteResources, asked: Asked): Promise<void> {
  const { request, reply, route } = asked
  const { verb, path, query } = route
  const methods = verb === 'paths-info' ? ['POST'] : ['GET', 'HEAD']
  if (!methods.includes(request.method ?? ''))
    throw new HttpRefusal(405, `this takes only ${methods.join(' and ')}`, { allow: methods.join(', ') })
  const snapshot = async (): Promise<Snapshot> => new Snapshot(await lookUp(resources, asked))
  switch (verb) {
    case 'resolve':
    case 'raw':
      return answerFile(resources, asked)
    case 'refs':
      return sendRefs(resources, asked)
    case 'auth-check':
      await lookUpMain(resources, asked)
      return reply.whole(200, { 'content-type': 'text/plain', 'content-length': 2 }, 'OK')
    case 'revision': {
      const found = await snapshot()
      const { pinned } = resources.peer.pins.meaningOf(asked.route.repo, asked.route.revision)
      return reply.json(200, found.info(isSet(query.get('blobs')), pinned !== undefined))
    }
    case 'tree':
      return reply.json(200, (await snapshot()).tree(path, isSet(query.get('recursive')), isSet(query.get('expand'))))
    case 'paths-info': {
      const { paths, expand } = await pathsOf(request)
      return reply.json(200, (await snapshot()).describe(paths, expand))
    }
  }
}
