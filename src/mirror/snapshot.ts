import { createHash } from 'node:crypto'
import type { CatalogEntry, CatalogFile } from '../hub/catalog.js'
import { leftOut, type Refusal, unknownPath } from './refusal.js'

/** What git itself stores for a file in LFS. */
export function lfsPointer({ lfsSha256, size }: CatalogFile): string {
  return `version https://git-lfs.github.com/spec/v1\noid sha256:${lfsSha256}\nsize ${size}\n`
}

function parentOf(path: string): string {
  return path.slice(0, Math.max(0, path.lastIndexOf('/')))
}

/** One commit of a repo as the Hub's API describes it, with only the files that some entry holds. */
export class Snapshot {
  readonly commit: string
  readonly #repo: string
  readonly #entries: CatalogEntry[]
  readonly #files = new Map<string, CatalogFile>()
  /** The paths that each entry holds. */
  readonly #picks: Set<string>[]
  /** The paths directly in each folder, held or not. */
  readonly #folders = new Map([['', new Set<string>()]])
  /** Files, and the folders above them. */
  readonly #held = new Set([''])

  /** There is at least one entry, and all are of one commit. */
  constructor(entries: CatalogEntry[]) {
    this.commit = entries[0].commit
    this.#repo = entries[0].repo
    this.#entries = entries
    this.#picks = entries.map(({ files }) => new Set(files.filter(({ held }) => held).map(({ path }) => path)))
    for (const file of entries.flatMap(({ files }) => files)) {
      this.#files.set(file.path, file)
      for (let path = file.path; path !== ''; path = parentOf(path)) {
        if (file.held) this.#held.add(path)
        this.#folders.set(parentOf(path), (this.#folders.get(parentOf(path)) ?? new Set<string>()).add(path))
      }
    }
  }

  file(path: string): { file: CatalogFile; holders: CatalogEntry[] } {
    const file = this.#files.get(path)
    if (file === undefined || !this.#held.has(path)) throw this.#missing(path, file !== undefined)
    return { file, holders: this.#entries.filter((_, index) => this.#picks[index].has(path)) }
  }

  info(withBlobs: boolean): object {
    const files = [...this.#files.values()].filter(({ path }) => this.#held.has(path))
    const siblings = files.map((file) => {
      const { path, size, gitOid, lfsSha256 } = file
      const lfs = lfsSha256 && { sha256: lfsSha256, size, pointerSize: lfsPointer(file).length }
      return withBlobs ? { rfilename: path, blobId: gitOid, size, lfs } : { rfilename: path }
    })
    return { id: this.#repo, modelId: this.#repo, sha: this.commit, lastModified: this.#date, tags: [], siblings }
  }

  tree(folder: string, isRecursive: boolean, expand: boolean): object[] {
    if (!this.#folders.has(folder) || !this.#held.has(folder)) throw this.#missing(folder, this.#folders.has(folder))
    const under = (path: string): string[] => {
      const children = [...(this.#folders.get(path) ?? [])].sort()
      return isRecursive ? children.flatMap((child) => [child, ...under(child)]) : children
    }
    return this.describe(under(folder), expand)
  }

  /** Paths that are not held are passed over, as the Hub passes over those that do not exist. */
  describe(paths: string[], expand: boolean): object[] {
    const lastCommit = expand ? { id: this.commit, title: '', date: this.#date } : undefined
    const held = [...new Set(paths)].filter((path) => path !== '' && this.#held.has(path))
    return held.map((path) => {
      const file = this.#files.get(path)
      if (file === undefined) return { type: 'directory', oid: this.#treeOid(path), size: 0, path, lastCommit }
      const lfs = file.lfsSha256 && { oid: file.lfsSha256, size: file.size, pointerSize: lfsPointer(file).length }
      return { type: 'file', oid: file.gitOid, size: file.size, lfs, path, lastCommit }
    })
  }

  /** The catalog has no history, so this is when the team took the commit from the Hub. */
  get #date(): string {
    return new Date(this.#entries[0].resolvedAt).toISOString()
  }

  #missing(path: string, isInRepo: boolean): Refusal {
    if (!isInRepo) return unknownPath(this.#repo, this.commit, path)
    return leftOut(this.#repo, this.commit, path, this.#folders.has(path))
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
