import { createHash } from 'node:crypto'
import type { FoundRepo, RepoFile } from '../peer/backend/catalog.js'
import { unknownPath } from './refusal.js'

/** What git itself stores for a file in LFS. */
export function lfsPointer({ lfsSha256, size }: RepoFile): string {
  return `version https://git-lfs.github.com/spec/v1\noid sha256:${lfsSha256}\nsize ${size}\n`
}

function parentOf(path: string): string {
  return path.slice(0, Math.max(0, path.lastIndexOf('/')))
}

interface FileIndex {
  files: Map<string, RepoFile>
  /** The paths directly in each folder. */
  folders: Map<string, Set<string>>
}

/** A client makes two requests for each file, so without this a large repo would take time by the square of its files. */
const indexes = new WeakMap<RepoFile[], FileIndex>()

function indexOf(listing: RepoFile[]): FileIndex {
  const known = indexes.get(listing)
  if (known !== undefined) return known
  const index: FileIndex = { files: new Map(), folders: new Map([['', new Set()]]) }
  const { files, folders } = index
  for (const file of listing) {
    files.set(file.path, file)
    for (let path = file.path; path !== ''; path = parentOf(path))
      folders.set(parentOf(path), (folders.get(parentOf(path)) ?? new Set<string>()).add(path))
  }
  indexes.set(listing, index)
  return index
}

/** One commit of a repo as the Hub's API describes it. Clients keep a listing for good, so it has every file, held or not. */
export class Snapshot {
  readonly #found: FoundRepo
  readonly #files: FileIndex['files']
  readonly #folders: FileIndex['folders']

  constructor(found: FoundRepo) {
    const { files, folders } = indexOf(found.files)
    this.#found = found
    this.#files = files
    this.#folders = folders
  }

  file(path: string): RepoFile {
    const file = this.#files.get(path)
    if (file === undefined) throw unknownPath(this.#found.repo, this.#found.commit, path)
    return file
  }

  info(withBlobs: boolean, isPinned: boolean): object {
    const siblings = [...this.#files.values()].map((file) => {
      const { path, size, gitOid, lfsSha256 } = file
      const lfs = lfsSha256 && { sha256: lfsSha256, size, pointerSize: lfsPointer(file).length }
      return withBlobs ? { rfilename: path, blobId: gitOid, size, lfs } : { rfilename: path }
    })
    const { repo, commit, resolvedAt, order, card } = this.#found
    const id = card?.id ?? repo
    // This tells TensorSwap's own client that the answer is the team's and not the Hub's, and how to weigh it.
    const tensorswap = { resolvedAt, order, isPinned: isPinned || undefined }
    return {
      id,
      modelId: id,
      author: id.includes('/') ? id.split('/')[0] : undefined,
      sha: commit,
      lastModified: this.#date,
      pipeline_tag: card?.pipelineTag,
      library_name: card?.libraryName,
      tags: card?.tags ?? [],
      siblings,
      tensorswap,
    }
  }

  tree(folder: string, isRecursive: boolean, expand: boolean): object[] {
    if (!this.#folders.has(folder)) throw unknownPath(this.#found.repo, this.#found.commit, folder)
    const under = (path: string): string[] => {
      const children = [...(this.#folders.get(path) ?? [])].sort()
      return isRecursive ? children.flatMap((child) => [child, ...under(child)]) : children
    }
    return this.describe(under(folder), expand)
  }

  /** Paths that do not exist are passed over, as on the Hub. */
  describe(paths: string[], expand: boolean): object[] {
    const lastCommit = expand ? { id: this.#found.commit, title: '', date: this.#date } : undefined
    const exists = (path: string): boolean => path !== '' && (this.#files.has(path) || this.#folders.has(path))
    return [...new Set(paths)].filter(exists).map((path) => {
      const file = this.#files.get(path)
      if (file === undefined) return { type: 'directory', oid: this.#treeOid(path), size: 0, path, lastCommit }
      const lfs = file.lfsSha256 && { oid: file.lfsSha256, size: file.size, pointerSize: lfsPointer(file).length }
      return { type: 'file', oid: file.gitOid, size: file.size, lfs, path, lastCommit }
    })
  }

  /** The catalog has no history, so this is when the team took the commit from the Hub. */
  get #date(): string {
    return new Date(this.#found.resolvedAt).toISOString()
  }

  /** Git's own, unless the folder has an executable file: the catalog has no modes. */
  #treeOid(folder: string): string {
    const rows = [...(this.#folders.get(folder) ?? [])].map((path) => {
      const name = path.slice(folder.length + 1)
      const file = this.#files.get(path)
      const heading = Buffer.from(`${file ? '100644' : '40000'} ${name}\0`)
      const bytes = Buffer.concat([heading, Buffer.from(file?.gitOid ?? this.#treeOid(path), 'hex')])
      return { key: Buffer.from(file ? name : `${name}/`), bytes }
    })
    const body = Buffer.concat(rows.sort((a, b) => a.key.compare(b.key)).map(({ bytes }) => bytes))
    return createHash('sha1').update(`tree ${body.length}\0`).update(body).digest('hex')
  }
}
