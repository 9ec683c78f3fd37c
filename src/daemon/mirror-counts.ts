// What the Hub mirror has done, for the metrics. Each list is the values of one label.

const ROUTES = ['file', 'info', 'tree', 'refs', 'other'] as const
/** A hit was whole on this machine. The other two are misses, named for where the file came from. */
const RESULTS = ['hit', 'team', 'hub'] as const
const REASONS = [
  'not_found',
  'not_held',
  'private',
  'disk_cap',
  'unavailable',
  'busy',
  'bad_request',
  'bad_hash',
  'failed',
] as const

export type MirrorRoute = (typeof ROUTES)[number]
export type MirrorResult = (typeof RESULTS)[number]
export type RefusalReason = (typeof REASONS)[number]

function zeros<Key extends string>(keys: readonly Key[]): Record<Key, number> {
  return Object.fromEntries(keys.map((key) => [key, 0])) as Record<Key, number>
}

export class MirrorCounts {
  readonly requests = zeros(ROUTES)
  readonly files = zeros(RESULTS)
  readonly sentBytes = zeros(RESULTS)
  readonly refusals = zeros(REASONS)
  /** The files that are being sent now. */
  downloads = 0
}
