import type { RepoTree } from './hub/repo.js'
import type { LocateOptions } from './origins.js'
import { type OldPeer, originsOf } from './source.js'

export type { LocateOptions }
export const locate = (peer: OldPeer, name: string, options: LocateOptions) => originsOf(peer).locate(name, options)
export function entryOf(peer: OldPeer, tree: RepoTree, root: string) {
  const shared = new Set(peer.pathsOf(root))
  return { ...tree, root, files: tree.files.map((file) => ({ ...file, held: shared.has(file.path) })) }
}
