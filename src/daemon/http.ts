import { createServer, type IncomingMessage, type OutgoingHttpHeaders } from 'node:http'
import { messageOf } from '../errors.js'
import type { Backend } from '../peer/backend/backend.js'
import type { ListenAddress } from '../peer/backend/inputs.js'
import type { Daemon } from './daemon.js'
import { type HttpServer, listen } from './listen.js'
import { Metrics } from './metrics.js'

const SILENCE_MS = 10_000

type HttpAnswer = [status: number, body: string, headers?: OutgoingHttpHeaders]

async function answer({ method, url = '' }: IncomingMessage, daemon: Daemon, metrics: Metrics): Promise<HttpAnswer> {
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
export async function serveHttp(address: ListenAddress, peer: Backend, daemon: Daemon): Promise<HttpServer> {
  const metrics = new Metrics(peer, daemon)
  const warn = (error: unknown): void => peer.settings.onWarning(`cannot answer over HTTP: ${messageOf(error)}`)
  const server = createServer({ requestTimeout: SILENCE_MS }, async (request, response) => {
    const [status, body, headers] = await answer(request, daemon, metrics).catch((error): HttpAnswer => {
      warn(error)
      return [500, "see the daemon's log\n"]
    })
    response.writeHead(status, { 'content-type': 'text/plain; charset=utf-8', 'cache-control': 'no-store', ...headers })
    response.end(body)
  }).setTimeout(SILENCE_MS)
  return listen(server, address, 'HTTP', peer.settings.onWarning)
}
