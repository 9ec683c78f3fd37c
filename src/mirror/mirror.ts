// The Hub mirror's server: who may ask, and what is counted and logged. It never reads a client's token.
import { createServer, type IncomingMessage } from 'node:http'
import { join } from 'node:path'
import { type HttpServer, listen } from '../daemon/listen.js'
import type { Log } from '../daemon/log.js'
import type { MirrorCounts, MirrorRoute } from '../daemon/mirror-counts.js'
import type { DaemonPolicy } from '../daemon/policy.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { isLoopbackHost, type ListenAddress } from '../peer/backend/inputs.js'
import { rationed } from './mirror-log.js'
import { HttpRefusal, pullLoop, refusalFor } from './refusal.js'
import { BEAT_MS, Reply } from './reply.js'
import { type HubRoute, routeOf } from './request.js'
import { answer, type RouteResources } from './routes.js'
import { UncheckedFiles } from './unchecked-files.js'

/** Python gives up after 10 s of silence, and should be told to ask again before that. */
const PATIENCE_MS = 7000
const REQUEST_MS = 10_000
/** A client that takes nothing for this long is cut off. */
const SILENCE_MS = 60_000

const ROUTE_LABELS: Record<HubRoute['verb'], MirrorRoute> = {
  resolve: 'file',
  raw: 'file',
  revision: 'info',
  'auth-check': 'info',
  tree: 'tree',
  'paths-info': 'tree',
  refs: 'refs',
}

/** What the mirror uses of its daemon. */
interface MirrorSource {
  pulls: RouteResources['pulls']
  policy: Pick<DaemonPolicy, 'hubPull'>
  mirrorCounts: MirrorCounts
}

export interface MirrorOptions {
  /** The daemon's peer, whose models the pulls give. */
  peer: RouteResources['peer']
  /** The daemon's own folder in the home. */
  folder: string
  log: Log
  patienceMs?: number
  beatMs?: number
}

export function checkMirrorAddress(address: ListenAddress, isOpen: boolean): void {
  if (isOpen || isLoopbackHost(address.host)) return
  const risk = `the Hub mirror has no login, so anyone who reaches ${address.name} could read the team's models`
  throw new TensorSwapError('BAD_ARGUMENT', `${risk}; bind it to 127.0.0.1, or allow this with --hub-open`)
}

function checkAsker({ headers }: IncomingMessage, isLocal: boolean): void {
  // A web page can point a name of its own at loopback, and would then be allowed to read the answers.
  if (isLocal && !isLoopbackHost(headers.host?.replace(/:\d+$/, '')))
    throw new HttpRefusal(403, 'this mirror is on loopback, and answers only to localhost, 127.0.0.1 and [::1]')
  // A page cannot read another site's answers, but its requests alone would make the daemon pull what it names.
  if (headers['sec-fetch-site'] === 'cross-site' || headers['sec-fetch-site'] === 'same-site')
    throw new HttpRefusal(403, 'this mirror does not answer web pages')
  if ('x-tensorswap-pull' in headers) throw pullLoop()
}

/** An `add` of a pinned branch is no help unless it fetches the pinned commit, so a refusal names that. */
function asPinned(route: HubRoute, pins: MirrorOptions['peer']['pins']): HubRoute {
  const pin = pins.list(route.repo).find(({ branch }) => branch === route.revision)
  return { ...route, revision: pin?.commit ?? route.revision }
}

function logRefusal(log: Log, { method, url = '' }: IncomingMessage, refusal: HttpRefusal, cause: unknown): void {
  const { status, reason, headers } = refusal
  // transformers asks for a dozen optional files whenever it loads a model, and `hf` for this list whenever it starts.
  if (headers['x-error-code'] === 'EntryNotFound' || url === '/api/agent-harnesses') return
  const level = status >= 500 || reason === 'private' ? 'warning' : 'info'
  const problem = reason === 'not_held' ? refusal.message : messageOf(cause)
  // The query is left out, since it may carry a token.
  log(level, 'mirror refusal', { method, url: url.split('?')[0], status, reason, problem })
}

export async function serveMirror(
  address: ListenAddress,
  { pulls, policy, mirrorCounts: counts }: MirrorSource,
  { peer, folder, log, patienceMs = PATIENCE_MS, beatMs = BEAT_MS }: MirrorOptions,
): Promise<HttpServer> {
  const unchecked = await UncheckedFiles.load(join(folder, 'unchecked'))
  const resources: RouteResources = { pulls, peer, unchecked, counts, log: rationed(log), patienceMs }
  const isLocal = isLoopbackHost(address.host)
  const timeouts = { requestTimeout: REQUEST_MS, keepAliveTimeout: SILENCE_MS }
  const server = createServer(timeouts, async (request, response) => {
    const reply = new Reply(request, response, beatMs)
    let route: HubRoute | undefined
    try {
      checkAsker(request, isLocal)
      route = routeOf(request.url ?? '')
      counts.requests[ROUTE_LABELS[route.verb]]++
      await answer(resources, { request, reply, route })
    } catch (error) {
      if (route === undefined) counts.requests.other++
      if (reply.signal.aborted) return
      const refusal = refusalFor(error, route && asPinned(route, peer.pins), policy.hubPull)
      counts.refusals[refusal.reason]++
      logRefusal(resources.log, request, refusal, error)
      if (reply.hasBegun) reply.cut()
      else reply.json(refusal.status, { error: refusal.message }, refusal.headers)
    }
  }).setTimeout(SILENCE_MS)
  return listen(server, address, 'the Hub mirror', (message) => log('warning', message))
}
