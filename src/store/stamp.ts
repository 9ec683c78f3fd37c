import type { BigIntStats } from 'node:fs'

/** Changes whenever a file's bytes may have. The device number is left out: it differs between NFS clients. */
export function stampOf(stats: BigIntStats): string {
  return `${stats.size}:${stats.mtimeNs}:${stats.ctimeNs}:${stats.ino}`
}

/**
 * How long until a further write is sure to change the stamp. File times move in ticks: a few milliseconds on most
 * file systems, and up to two seconds on those that keep no fraction.
 */
export function msUntilSettled(stats: BigIntStats): number {
  const tickMs = stats.ctimeNs % 1_000_000_000n === 0n ? 2000 : 20
  const ageMs = Date.now() - Number(stats.ctimeMs)
  return ageMs < -tickMs ? 0 : Math.max(0, tickMs - Math.max(0, ageMs))
}
