// The files and tensors of a model that lies on this machine, listed without joining its swarm.
import { join } from 'node:path'
import { parseHeader } from '../safetensors/header.js'
import { isSafetensors } from '../safetensors/index-file.js'
import type { FolderState } from '../store/fetched/folder-state.js'
import { readIfSame } from '../store/fetched/local-copy.js'
import { pickedFrom } from '../store/fetched/pick.js'
import type { HashedSource } from '../store/source/source.js'
import type { Model } from './api.js'
import { Listing } from './listing.js'

export interface Contents extends Pick<Model, 'root' | 'tensors'> {
  files: ReadonlyMap<string, { path: string; size: number; cid?: string }>
}

export async function contentsOfHashed({ manifest, layouts }: HashedSource): Promise<Contents> {
  const listing = new Listing(manifest, {})
  const paths = new Map(layouts.map(({ file }) => [file.name, file.path]))
  await listing.readConfigs((file) => readIfSame(manifest, file, paths.get(file.path) as string))
  return {
    root: manifest.root.toString(),
    files: listing.fileMetadata,
    get tensors() {
      return listing.tensorMetadata
    },
  }
}

/**
 * What was fetched may be only part of the model. Its tensors keep the names and layers that they have in the whole.
 */
export async function contentsOfFetched(dir: string, { manifest, files }: FolderState): Promise<Contents> {
  const held = new Map(files.map((file) => [file.prefix === undefined ? file.path : pickedFrom(file.path), file]))
  const listing = new Listing(manifest, {}, (path) => held.has(path))
  await listing.readConfigs((file) => readIfSame(manifest, file, join(dir, file.path)))
  return {
    root: manifest.root.toString(),
    files: new Map(files.map(({ path, size }) => [path, { path, size, cid: manifest.file(path)?.cid.toString() }])),
    get tensors() {
      const picks = new Map(
        files.map(({ path, prefix }) => [path, prefix && isSafetensors(path) ? parseHeader(prefix) : undefined]),
      )
      const tensors: Contents['tensors'] = new Map(
        listing.entries.flatMap(({ name, nameInFile, file }) => {
          const path = held.get(file)?.path
          const metadata = listing.tensorMetadata.get(name)
          if (path === undefined || metadata === undefined || picks.get(path)?.tensors.has(nameInFile) === false)
            return []
          return [[name, { ...metadata, file: path }]]
        }),
      )
      return tensors
    },
  }
}
