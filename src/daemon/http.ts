import { once } from 'node:events'
import { createServer, type IncomingMessage, type OutgoingHttpHeaders } from 'node:http'
import { type AddressInfo, isIPv6 } from 'node:net'
import type { Multiaddr } from '@multiformats/multiaddr'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'
import { hostOf, nameOf, portOf } from '../net/address.js'
import type { LocalPeer } from '../peer/peer.js'
import type { Daemon } from './daemon.js'
import { Metrics } from './metrics.js'

const SILENCE_MS = 10_000
const MAX_CONNECTIONS = 256

export interface HttpServer {
  /** `host:port`, as it is bound. */
  address: string
  close(): void
}

type Answer = [status: number, body: string, headers?: OutgoingHttpHeaders]

async function answer({ method, url = '' }: IncomingMessage, daemon: Daemon, metrics: Metrics): Promise<Answer> {
  if (method !== 'GET' && method !== 'HEAD') return [405, 'only GET and HEAD are served\n', { allow: 'GET, HEAD' }]
  switch (url.split('?')[0]) {
    case '/metrics':
      return [200, await metrics.scrape(), { 'content-type': metrics.contentType }]
    case '/healthz':
      return [200, 'ok\n']
    case '/readyz':
      return [daemon.phase === 'ready' ? 200 : 503, `${daemon.phase}\n`]
    default:
      return [404, 'there are /metrics, /healthz and /readyz\n']
  }
}

/** It has no login, so no answer names a model, a path or a peer. Call it once the peer has started. */
export async function serveHttp(address: Multiaddr, peer: LocalPeer, daemon: Daemon): Promise<HttpServer> {
  const metrics = new Metrics(peer, daemon)
  const warn = (error: unknown): void => peer.settings.onWarning(`cannot answer over HTTP: ${messageOf(error)}`)
  const server = createServer({ requestTimeout: SILENCE_MS }, async (request, response) => {
    const [status, body, headers] = await answer(request, daemon, metrics).catch((error): Answer => {
      warn(error)
      return [500, "see the daemon's log\n"]
    })
    response.writeHead(status, { 'content-type': 'text/plain; charset=utf-8', 'cache-control': 'no-store', ...headers })
    response.end(body)
  }).setTimeout(SILENCE_MS)
  server.maxConnections = MAX_CONNECTIONS
  try {
    await once(server.listen(portOf(address), hostOf(address)), 'listening')
  } catch (error) {
    const why = errnoOf(error) === 'EADDRINUSE' ? 'the port is taken' : messageOf(error)
    throw new TensorSwapError('ADDRESS_UNAVAILABLE', `cannot serve HTTP at ${nameOf(address)}: ${why}`)
  }
  const { address: host, port } = server.on('error', warn).address() as AddressInfo
  return {
    address: `${isIPv6(host) ? `[${host}]` : host}:${port}`,
    close: () => server.close().closeAllConnections(),
  }
}
