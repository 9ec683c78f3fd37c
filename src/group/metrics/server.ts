// A worker's metrics for Prometheus. It is loaded only for a worker that asks for them.
import { once } from 'node:events'
import type http from 'node:http'
import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import { badArgument } from '../../arguments.js'
import { type ErrorCode, errnoOf, messageOf, TensorSwapError } from '../../errors.js'
import { hostOf, parseAddress, portOf } from '../../host/address.js'
import type { RoundMetrics } from '../api.js'

const ROUND_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600]
/** Those after which the group goes on. Any other ends the worker's stay, and its metrics with it. */
const FAILURES: ErrorCode[] = ['BAD_ARGUMENT', 'NO_QUORUM', 'SHAPE_MISMATCH', 'TIMEOUT', 'WORKER_LOST']
/** `site` is another rank of this worker's own site. */
const WHO = ['self', 'site', 'other'] as const
const CAUSES = ['late', 'link'] as const
const MAX_SCRAPERS = 64
const SILENCE_MS = 10_000

/**
 * Whoever can reach the port may read these, so no label names a peer, and every series is there from the first scrape.
 * Each worker says whether it was itself the slowest, so Prometheus's own label `instance` tells who was.
 */
export class MetricsServer {
  readonly #registry = new Registry()
  readonly #server: http.Server
  readonly #siteRank: number
  readonly #rounds = this.#counter('rounds_total', 'Rounds that have committed.', [{}])
  readonly #failures = this.#counter(
    'round_failures_total',
    'Rounds that failed, after which the group went on.',
    FAILURES.map((code) => ({ code })),
  )
  readonly #bytes = this.#counter('round_bytes_total', 'Bytes of committed rounds.', [
    { direction: 'sent' },
    { direction: 'received' },
  ])
  readonly #slowest = this.#blame('round_slowest_total', 'Rounds that a member held up, by who that was and why.')
  readonly #delay = this.#blame('round_delay_seconds_total', 'For how long it held them up.')
  readonly #members = new Gauge(this.#named('round_members', 'The members of the last round.'))
  readonly #rank = new Gauge(this.#named('round_rank', "This worker's rank in the last round."))
  readonly #seconds = new Histogram({
    ...this.#named('round_seconds', 'From the call to the commit.'),
    buckets: ROUND_BUCKETS_S,
  })

  static async start(address: string, siteRank: number): Promise<MetricsServer> {
    if (typeof address !== 'string') throw badArgument('metrics', 'an address like 0.0.0.0:9500', address)
    const parsed = parseAddress(address, 'metrics')
    const [host, port] = [hostOf(parsed), portOf(parsed)]
    if (port === 0)
      throw new TensorSwapError('BAD_ARGUMENT', 'metrics needs a port other than 0, for Prometheus to find')
    const metrics = new MetricsServer(siteRank)
    try {
      await once(metrics.#server.listen(port, host), 'listening')
    } catch (error) {
      const why = errnoOf(error) === 'EADDRINUSE' ? 'it is taken; give each job on this host its own' : messageOf(error)
      throw new TensorSwapError('ADDRESS_UNAVAILABLE', `cannot serve metrics on port ${port} of ${host}: ${why}`)
    }
    // A connection that could not be accepted is a missed scrape, which Prometheus reports, and no reason to stop training.
    metrics.#server.on('error', () => {})
    return metrics
  }

  private constructor(siteRank: number) {
    this.#siteRank = siteRank
    // An `import` of node:http would load WebAssembly; see `httpFor`.
    const { createServer } = process.getBuiltinModule('node:http')
    this.#server = createServer({ requestTimeout: SILENCE_MS }, (...exchange) => void this.#answer(...exchange))
    this.#server.setTimeout(SILENCE_MS).maxConnections = MAX_SCRAPERS
  }

  committed({ bytesSent, bytesReceived, durationMs, members, slowest }: RoundMetrics, rank: number): void {
    this.#rounds.inc()
    this.#bytes.inc({ direction: 'sent' }, bytesSent)
    this.#bytes.inc({ direction: 'received' }, bytesReceived)
    this.#seconds.observe(durationMs / 1000)
    this.#members.set(members)
    this.#rank.set(rank)
    if (slowest === undefined) return
    const who = slowest.rank !== rank ? 'other' : slowest.siteRank === this.#siteRank ? 'self' : 'site'
    this.#slowest.inc({ who, cause: slowest.cause })
    this.#delay.inc({ who, cause: slowest.cause }, slowest.delayMs / 1000)
  }

  failed(error: unknown): void {
    if (error instanceof TensorSwapError && FAILURES.includes(error.code)) this.#failures.inc({ code: error.code })
  }

  close(): void {
    this.#server.close().closeAllConnections()
  }

  async #answer({ method, url = '' }: http.IncomingMessage, response: http.ServerResponse): Promise<void> {
    if (method !== 'GET' && method !== 'HEAD') response.writeHead(405, { allow: 'GET, HEAD' }).end()
    else if (url.split('?')[0] !== '/metrics') response.writeHead(404).end('there is only /metrics\n')
    else response.writeHead(200, { 'content-type': this.#registry.contentType }).end(await this.#registry.metrics())
  }

  #named(name: string, help: string) {
    return { name: `tensorswap_${name}`, help, registers: [this.#registry] }
  }

  #counter(name: string, help: string, series: Record<string, string>[]): Counter {
    const counter = new Counter({ ...this.#named(name, help), labelNames: Object.keys(series[0]) })
    for (const labels of series) counter.inc(labels, 0)
    return counter
  }

  #blame(name: string, help: string): Counter {
    return this.#counter(
      name,
      help,
      WHO.flatMap((who) => CAUSES.map((cause) => ({ who, cause }))),
    )
  }
}
