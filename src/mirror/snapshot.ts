import { createHash } from 'node:crypto'
import { type CatalogEntry, type CatalogFile, newestAnswer, pathsOffered } from '../peer/backend/catalog.js'
import { leftOut, unknownPath } from './refusal.js'

/** What git itself stores for a file in LFS. */
export function lfsPointer({ lfsSha256, size }: CatalogFile): string {
  return `version https://git-lfs.github.com/spec/v1\noid sha256:${lfsSha256}\nsize ${size}\n`
}

function parentOf(path: string): string {
  return path.slice(0, Math.max(0, path.lastIndexOf('/')))
}

/** One commit of a repo as the Hub's API describes it. Clients keep a listing for good, so it has every file, held or not. */
export class Snapshot {
  readonly commit: string
  readonly #repo: string
  readonly #entries: CatalogEntry[]
  /** The newest of the entries that answer to the revision. */
  readonly #answer: CatalogEntry
  readonly #files = new Map<string, CatalogFile>()
  /** The paths that each entry holds. */
  readonly #picks: Set<string>[]
  /** The paths directly in each folder. */
  readonly #folders = new Map([['', new Set<string>()]])

  /** There is at least one entry, and all are of the commit that `revision` leads to. */
  constructor(entries: CatalogEntry[], revision: string) {
    this.commit = entries[0].commit
    this.#repo = entries[0].repo
    this.#entries = entries
    this.#picks = entries.map(pathsOffered)
    this.#answer = newestAnswer(entries, revision) ?? entries[0]
    for (const file of entries.flatMap(({ files }) => files)) {
      this.#files.set(file.path, file)
      for (let path = file.path; path !== ''; path = parentOf(path)) {
        this.#folders.set(parentOf(path), (this.#folders.get(parentOf(path)) ?? new Set<string>()).add(path))
      }
    }
  }

  file(path: string): { file: CatalogFile; holders: CatalogEntry[] } {
    const file = this.#files.get(path)
    if (file === undefined) throw unknownPath(this.#repo, this.commit, path)
    const holders = this.#entries.filter((_, index) => this.#picks[index].has(path))
    if (holders.length === 0) throw leftOut(this.#repo, this.commit, path)
    return { file, holders }
  }

  info(withBlobs: boolean): object {
    const siblings = [...this.#files.values()].map((file) => {
      const { path, size, gitOid, lfsSha256 } = file
      const lfs = lfsSha256 && { sha256: lfsSha256, size, pointerSize: lfsPointer(file).length }
      return withBlobs ? { rfilename: path, blobId: gitOid, size, lfs } : { rfilename: path }
    })
    const { resolvedAt, order } = this.#answer
    // This tells TensorSwap's own client that the answer is the team's and not the Hub's, and how old it is.
    const tensorswap = { resolvedAt, order }
    return {
      id: this.#repo,
      modelId: this.#repo,
      sha: this.commit,
      lastModified: this.#date,
      tags: [],
      siblings,
      tensorswap,
    }
  }

  tree(folder: string, isRecursive: boolean, expand: boolean): object[] {
    if (!this.#folders.has(folder)) throw unknownPath(this.#repo, this.commit, folder)
    const under = (path: string): string[] => {
      const children = [...(this.#folders.get(path) ?? [])].sort()
      return isRecursive ? children.flatMap((child) => [child, ...under(child)]) : children
    }
    return this.describe(under(folder), expand)
  }

  /** Paths that do not exist are passed over, as on the Hub. */
  describe(paths: string[], expand: boolean): object[] {
    const lastCommit = expand ? { id: this.commit, title: '', date: this.#date } : undefined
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
    return new Date(this.#answer.resolvedAt).toISOString()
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
