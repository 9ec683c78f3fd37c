// The room that a download has been promised, and what the disk will be like once it is used.
import { existsSync } from 'node:fs'
import type { DiskNeed, NeededFile } from '../../store/home/disk-need.js'
import { RealPaths, type Sizes } from './measure.js'

const PAGE_BYTES = 4096

/** A need, with real paths. A file has a `keptPath` only if nothing was there, so that what appears there is that file. */
export interface Reservation extends DiskNeed {
  /** Room for the folders, links, journals, hashes and manifest that go with the files. */
  extraBytes: number
}

export async function reservationFor(need: DiskNeed): Promise<Reservation> {
  const real = new RealPaths()
  const resolved = async ({ path, keptPath, bytes }: NeededFile): Promise<NeededFile> => ({
    path: await real.ofFile(path),
    keptPath: keptPath === undefined || existsSync(keptPath) ? undefined : await real.ofFile(keptPath),
    bytes: Math.ceil(bytes / PAGE_BYTES) * PAGE_BYTES,
  })
  const files = await Promise.all(need.files.map(resolved))
  const extraOf = ({ bytes }: NeededFile): number =>
    bytes > 2 ** 20 ? 4 * PAGE_BYTES + bytes / PAGE_BYTES : PAGE_BYTES
  return { ...need, files, extraBytes: Math.ceil(files.reduce((sum, file) => sum + extraOf(file), 8 * PAGE_BYTES)) }
}

export function bytesOf({ files }: DiskNeed): number {
  return files.reduce((sum, { bytes }) => sum + bytes, 0)
}

/** What the files will take once these reservations have been written in full. */
export function whenWritten(measured: Sizes, reservations: Iterable<Reservation>): Sizes {
  const sizes = new Map(measured)
  for (const { files, extraBytes } of reservations) {
    for (const [index, { path, keptPath = '', bytes }] of files.entries()) {
      sizes.delete(keptPath)
      sizes.set(path, Math.max(sizes.get(path) ?? 0, bytes + (index === 0 ? extraBytes : 0)))
    }
  }
  return sizes
}
