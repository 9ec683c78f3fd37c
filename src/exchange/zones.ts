const BYTES_PER_GB = 1e9
const MAX_COST_PER_GB = 1e6

/** Where a peer says that it is. */
export interface Place {
  zone: string | undefined
  /** What it pays for a GB sent out of its zone. */
  egressCostPerGb: number
}

export const NOWHERE: Place = { zone: undefined, egressCostPerGb: 0 }

export function isZoneName(name: unknown): boolean {
  return typeof name === 'string' && /^[\w.:/-]{1,63}$/.test(name)
}

export function isCost(perGb: unknown): boolean {
  return typeof perGb === 'number' && perGb >= 0 && perGb <= MAX_COST_PER_GB
}

/** A peer that names no zone is outside every named one. Two such peers are in different zones only if the sender names a cost. */
export function crossesZones(from: Place, to: Place): boolean {
  return from.zone !== to.zone || (from.zone === undefined && from.egressCostPerGb > 0)
}

export function costOf(bytes: number, from: Place): number {
  return (bytes / BYTES_PER_GB) * from.egressCostPerGb
}

/** The scheduler's tier for a source: the same zone first, and then the cheapest. */
export function tierOf(source: Place, here: Place): number {
  const isIndifferent = here.zone === undefined && source.egressCostPerGb === 0
  return isIndifferent || !crossesZones(source, here) ? 0 : 1 + source.egressCostPerGb
}
