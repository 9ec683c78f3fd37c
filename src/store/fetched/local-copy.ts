import { createHash } from 'node:crypto'
import { readFile, stat } from 'node:fs/promises'
import type { Manifest, ManifestFile } from '../../dag/manifest.js'
import { findWrapping } from '../../dag/wrapped-leaf.js'
import { digestOf } from '../blocks/hasher.js'
import { ifPresent, onDisk } from '../disk-error.js'

/** The bytes of a small file of a model, if `path` holds them. */
export function readIfSame(manifest: Manifest, file: ManifestFile, path: string): Promise<Uint8Array | undefined> {
  return onDisk(`read ${path}`, async () => {
    const stats = await ifPresent(stat(path))
    if (!stats?.isFile() || stats.size !== file.size) return undefined
    const bytes = await readFile(path)
    const isSame = file.blocks.every((block, leaf) => {
      const content = bytes.subarray(file.offsets[leaf], file.offsets[leaf + 1])
      if (manifest.wrapped?.[block]) return findWrapping(content, manifest.digests, block) !== undefined
      return createHash('sha256').update(content).digest().equals(digestOf(manifest.digests, block))
    })
    return isSame ? bytes : undefined
  })
}
