import type { BigIntStats } from 'node:fs'
import { open, statfs } from 'node:fs/promises'
import { errnoOf } from '../errors.js'

/** Linux's numbers for tmpfs, ramfs and hugetlbfs. They never write a page back, so a mapping's writes never show. */
const IN_MEMORY = new Set([0x01021994, 0x858458f6, 0x958458f6])

/**
 * A file's stamp changes whenever it is written, except through a mapping: see `watchWrites`. The device number is left
 * out, because it differs between NFS clients.
 */
export function stampOf(stats: BigIntStats): string {
  return `${stats.size}:${stats.mtimeNs}:${stats.ctimeNs}:${stats.ino}`
}

export function sizeIn(stamp: string): number {
  return Number.parseInt(stamp, 10)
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

/**
 * Makes every later write change the file's stamp, and returns whether that could be done. A write through a mapping
 * sets the file's times only when it is the first to a clean page, so the pages that are dirty are written back.
 */
export async function watchWrites(path: string): Promise<boolean> {
  if (IN_MEMORY.has((await statfs(path)).type)) return false
  const handle = await open(path, 'r')
  try {
    await handle.datasync()
    return true
  } catch (error) {
    // File systems that cannot be written, such as squashfs, have no sync.
    return errnoOf(error) === 'EINVAL' || errnoOf(error) === 'EROFS'
  } finally {
    await handle.close()
  }
}
