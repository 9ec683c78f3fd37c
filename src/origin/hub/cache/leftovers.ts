// Partial files in the Hub cache that no fetch is going to resume.
import { readdir, rm, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { ifPresent } from '../../../store/disk-error.js'

export const PARTIAL_SUFFIX = '.tensorswap.incomplete'
/** A partial file of another commit may belong to a fetch that is about to be run again. */
const ABANDONED_AFTER_MS = 24 * 3_600_000

/** The partial files and their journals that are of the `needless` blobs, or that have long been abandoned. */
export async function findLeftovers(blobs: string, needless: Set<string>, listed: Set<string>): Promise<string[]> {
  const paths: string[] = []
  for (const name of (await ifPresent(readdir(blobs))) ?? []) {
    const [blob, rest] = name.split(PARTIAL_SUFFIX)
    if (rest === undefined || (listed.has(blob) && !needless.has(blob))) continue
    const path = join(blobs, name)
    const writtenAt = needless.has(blob) ? 0 : ((await ifPresent(stat(path)))?.mtimeMs ?? 0)
    if (Date.now() - writtenAt > ABANDONED_AFTER_MS) paths.push(path)
  }
  return paths
}

/** The caller holds the repo's lock. */
export async function removeLeftovers(blobs: string, needless: Set<string>, listed: Set<string>): Promise<void> {
  for (const path of await findLeftovers(blobs, needless, listed)) await rm(path, { force: true })
}
