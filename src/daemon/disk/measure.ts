// Measures what a daemon has on disk. The cap goes by this and keeps no sums, so no crash can leave it with a wrong one.
import { lstat, readdir, realpath } from 'node:fs/promises'
import { basename, dirname, join, resolve } from 'node:path'
import pMap from 'p-map'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { FILES_AT_ONCE } from '../../store/file-batches.js'

/** The bytes of each file and folder, by its real path. */
export type Sizes = Map<string, number>

export function isWithin(path: string, folder: string): boolean {
  return `${path}/`.startsWith(`${folder}/`)
}

export function overlaps(a: string, b: string): boolean {
  return isWithin(a, b) || isWithin(b, a)
}

export function sumOf(sizes: Sizes, paths: Iterable<string> = sizes.keys()): number {
  let bytes = 0
  for (const path of paths) bytes += sizes.get(path) ?? 0
  return bytes
}

/** Gives each file one spelling, also if it does not exist yet. It remembers folders, so each serves one task only. */
export class RealPaths {
  readonly #folders = new Map<string, Promise<string>>()

  /** A link at the end of the path is not followed. */
  async ofFile(path: string): Promise<string> {
    return join(await this.ofFolder(dirname(resolve(path))), basename(path))
  }

  ofFiles(paths: string[]): Promise<string[]> {
    return Promise.all(paths.map((path) => this.ofFile(path)))
  }

  ofFolder(path: string): Promise<string> {
    const real = this.#folders.get(path) ?? realpath(path).catch(() => this.ofFile(path))
    this.#folders.set(path, real)
    return real
  }
}

/** A file counts with its length or with the space that it takes, whichever is more, since a sparse one will be filled. */
export async function measure(realPaths: string[]): Promise<Sizes> {
  const sizes: Sizes = new Map()
  const visit = async (path: string): Promise<string[]> => {
    if (sizes.has(path)) return []
    const stats = await ifPresent(lstat(path))
    if (stats === undefined) return []
    sizes.set(path, Math.max(stats.size, 512 * stats.blocks))
    const names = stats.isDirectory() ? await ifPresent(readdir(path)) : undefined
    return (names ?? []).map((name) => join(path, name))
  }
  for (let level = realPaths; level.length > 0; ) {
    const below = await pMap(level, (path) => onDisk(`measure ${path}`, () => visit(path)), {
      concurrency: FILES_AT_ONCE,
    })
    level = below.flat()
  }
  return sizes
}
