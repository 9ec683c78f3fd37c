import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import { ERROR_CODES, type ErrorCode } from '../errors.js'
import type { Backend, Report } from '../peer/backend/backend.js'
import type { Daemon } from './daemon.js'
import { type DiskUsage, MODEL_STATES, type Status } from './messages.js'
import type { MirrorCounts } from './mirror-counts.js'

const PRIORITIES = ['low', 'normal', 'high', 'urgent', 'critical'] as const
const WANT_STATES = ['waiting', 'bound', 'lost'] as const
const PEER_STATES = ['healthy', 'unhealthy', 'banned', 'gone'] as const
const BLOCK_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
const PING_BUCKETS_S = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5]

type Series = [labels: Record<string, string>, value: number]
/** A name that ends in `_total` is a counter, and any other a gauge. */
type Family = [name: string, help: string, series: Series[] | number]

function by(label: string, values: Record<string, number>): Series[] {
  return Object.entries(values).map(([name, value]) => [{ [label]: name }, value])
}

function byState(states: readonly string[], items: { state: string }[]): Series[] {
  return states.map((state) => [{ state }, items.filter((item) => item.state === state).length])
}

function byCode(counts: Map<ErrorCode, number>): Series[] {
  return ERROR_CODES.map((code) => [{ code }, counts.get(code) ?? 0])
}

function transferFamilies({ received, origin, sent, reused, crossZone, credit, memory, models }: Report): Family[] {
  const wants = PRIORITIES.flatMap((priority) =>
    WANT_STATES.map(
      (state): Series => [{ priority, state }, models.reduce((sum, model) => sum + model.wants[priority][state], 0)],
    ),
  )
  const zoneBytes = by('direction', { received: crossZone.receivedBytes, sent: crossZone.sentBytes })
  const zoneCost = by('direction', { received: crossZone.receivedCost, sent: crossZone.sentCost })
  const used = by('budget', { credit: credit.usedBytes, memory: memory.usedBytes })
  const limits = by('budget', { credit: credit.limitBytes, memory: memory.limitBytes })
  return [
    ['received_bytes_total', 'Bytes of blocks received.', by('transport', received)],
    ['origin_bytes_total', 'Bytes read from the Hub or S3.', origin],
    ['sent_bytes_total', 'Bytes of blocks sent.', sent],
    ['reused_bytes_total', 'Bytes of blocks copied from this machine in place of being fetched.', reused],
    ['cross_zone_bytes_total', 'Bytes traded with peers in other zones.', zoneBytes],
    ['cross_zone_cost_total', "The cost of those bytes, at the sender's --egress-cost.", zoneCost],
    ['budget_used_bytes', 'Bytes asked for and not yet here (credit), or read ahead (memory).', used],
    ['budget_limit_bytes', 'The capacity of each budget.', limits],
    ['wants', 'Wanted blocks that are waiting, bound to a peer, or lost (with no known source).', wants],
  ]
}

function diskFamilies(disk: DiskUsage): Family[] {
  return [
    ['disk_used_bytes', 'What counts against --max-disk, with the room reserved for downloads.', disk.usedBytes],
    ['disk_evictable_bytes', 'The part of that which eviction could free.', disk.evictableBytes],
    ['disk_cap_bytes', '--max-disk, or 0 without it.', disk.capBytes ?? 0],
    ['disk_evictions_total', 'Pulls evicted.', disk.evictions],
    ['disk_evicted_bytes_total', 'Bytes freed by evictions.', disk.evictedBytes],
    ['disk_refusals_total', 'Downloads refused with OVER_DISK_CAP.', disk.refusals],
  ]
}

function channelFamilies(channels: Status['channels'], publishCount: number): Family[] {
  const failing = channels.filter(({ problem }) => problem !== undefined).length
  const followers = channels.reduce((sum, each) => sum + each.followers, 0)
  return [
    ['channels', 'Channels that the daemon publishes.', by('state', { serving: channels.length - failing, failing })],
    ['channel_versions', 'Versions that those channels serve.', channels.flatMap(({ versions }) => versions).length],
    ['channel_followers', 'Followers connected to those channels.', followers],
    ['channel_publishes_total', 'Versions published to them.', publishCount],
  ]
}

function mirrorFamilies({ requests, files, sentBytes, refusals, downloads }: MirrorCounts): Family[] {
  return [
    ['mirror_requests_total', 'Requests to the Hub mirror.', by('route', requests)],
    [
      'mirror_files_total',
      'Downloads of a file that was here (hit), or came from the team or the Hub.',
      by('result', files),
    ],
    ['mirror_sent_bytes_total', 'Bytes of those downloads.', by('result', sentBytes)],
    ['mirror_refusals_total', 'Requests that the mirror refused or cut short.', by('reason', refusals)],
    ['mirror_downloads', 'Files that the mirror is sending.', downloads],
  ]
}

function register(registry: Registry, name: string, help: string, given: Family[2]): void {
  const series: Series[] = typeof given === 'number' ? [[{}, given]] : given
  const options = { name, help, labelNames: Object.keys(series[0][0]), registers: [registry] }
  const metric = name.endsWith('_total') ? new Counter(options) : new Gauge(options)
  for (const [labels, value] of series) metric.inc(labels, value)
}

/**
 * Every label comes from a fixed list. Whoever can reach the port may read them, so none names a root, a path, a peer
 * or a zone, and the series are the same from the first scrape to the last.
 */
export class Metrics {
  readonly contentType = Registry.PROMETHEUS_CONTENT_TYPE
  readonly #peer: Backend
  readonly #daemon: Daemon
  readonly #histograms = new Registry()
  readonly #peerErrors = new Map<ErrorCode, number>()
  #disk: DiskUsage = { usedBytes: 0, evictableBytes: 0, evictions: 0, evictedBytes: 0, refusals: 0 }
  /** Scrapes that overlap share one walk of the files. */
  #measuring: Promise<DiskUsage> | undefined

  constructor(peer: Backend, daemon: Daemon) {
    this.#peer = peer
    this.#daemon = daemon
    const observer = (name: string, help: string, buckets: number[]): ((ms: number) => void) => {
      const histogram = new Histogram({ name: `tensorswap_${name}`, help, buckets, registers: [this.#histograms] })
      return (ms) => histogram.observe(ms / 1000)
    }
    peer.events.on('block', observer('block_latency_seconds', 'From asking for a block to having it.', BLOCK_BUCKETS_S))
    peer.events.on('ping', observer('round_trip_seconds', 'Round trips of pings to peers.', PING_BUCKETS_S))
    peer.events.on('trouble', (code) => this.#peerErrors.set(code, (this.#peerErrors.get(code) ?? 0) + 1))
  }

  async scrape(): Promise<string> {
    // The other metrics are wanted most when the home cannot be read, so its figures then stay as they were.
    this.#measuring ??= this.#daemon.disk.usage().catch(() => this.#disk)
    this.#disk = await this.#measuring
    this.#measuring = undefined
    const registry = Registry.merge([this.#histograms])
    for (const [name, help, series] of [...transferFamilies(this.#peer.report()), ...this.#daemonFamilies()])
      register(registry, `tensorswap_${name}`, help, series)
    const { user, system } = process.cpuUsage()
    register(registry, 'process_cpu_seconds_total', 'CPU time of all threads.', (user + system) / 1e6)
    register(registry, 'process_resident_memory_bytes', 'Resident memory.', process.memoryUsage.rss())
    register(registry, 'process_start_time_seconds', 'When the daemon started.', performance.timeOrigin / 1000)
    return registry.metrics()
  }

  #daemonFamilies(): Family[] {
    const { models, sessions, channels, holds } = this.#daemon.status()
    const leftBytes = models
      .filter(({ state }) => state === 'fetching' || state === 'retrying')
      .reduce((sum, { doneBytes = 0, totalBytes = 0 }) => sum + totalBytes - doneBytes, 0)
    return [
      ['peer_errors_total', 'Errors in dealings with peers.', byCode(this.#peerErrors)],
      ['model_errors_total', 'Failed attempts to share or fetch a model.', byCode(this.#daemon.failures)],
      ['peers', 'Peers met lately.', byState(PEER_STATES, this.#peer.knownPeers())],
      ['sessions', 'Open sessions, each with one peer about one model.', sessions],
      ['models', 'Models that the daemon holds or is trying to.', byState(MODEL_STATES, models)],
      ['remaining_bytes', 'Bytes that unfinished fetches still lack.', leftBytes],
      ...diskFamilies(this.#disk),
      ...channelFamilies(channels, this.#daemon.channels.publishCount),
      ['holds_pending', 'Models of --hold that are not here yet.', holds.filter(({ isHeld }) => !isHeld).length],
      ['ready', '1 while /readyz answers 200.', Number(this.#daemon.phase === 'ready')],
      ...mirrorFamilies(this.#daemon.mirrorCounts),
    ]
  }
}
