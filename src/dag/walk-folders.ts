import { isUtf8 } from 'node:buffer'
import { messageOf } from '../errors.js'
import { quoted } from '../safetensors/header.js'
import { endsStep, type Sliced, sortSliced } from '../slices.js'
import { type Address, keyOf } from './address.js'
import type { Link, NodeSource } from './decode-node.js'
import { readHamt } from './hamt.js'
import { badManifest, checkLimit, MAX_ALL_PATHS_BYTES, MAX_LEAVES, MAX_PATH_DEPTH, MAX_PATHS } from './limits.js'
import { checkPath } from './names.js'
import type { FileWalk } from './walk-files.js'

interface FolderEntry {
  name: string
  /** The name's UTF-8 bytes, one to a character, and a `/` after a folder's: whole paths sort as these do. */
  order: string
  link: Link
  folder: MeasuredFolder | undefined
}

/** A folder's entries, and totals for all that it expands to. */
interface MeasuredFolder {
  entries: FolderEntry[]
  paths: number
  pathBytes: number
  leaves: number
  height: number
}

export interface ListedFile {
  path: string
  link: Link
}

/** Every file under `root`, in the order of their paths' bytes. Nothing expands until all is measured. */
export function* listFiles(root: Address, nodeAt: NodeSource, files: FileWalk): Sliced<ListedFile[]> {
  const listed: ListedFile[] = []
  function* list(folder: MeasuredFolder, prefix: string): Sliced<void> {
    for (const entry of folder.entries) {
      const path = prefix + entry.name
      checkListedPath(path)
      if (entry.folder) yield* list(entry.folder, `${path}/`)
      else if (endsStep(listed.push({ path, link: entry.link }))) yield
    }
  }
  const top = yield* new FolderWalk(nodeAt, files).folderAt(root, 0)
  if (top) yield* list(top, '')
  return listed
}

/** A bad path here is the peer's fault and not the caller's, so it takes another code. */
function checkListedPath(path: string): void {
  try {
    checkPath(path)
  } catch (cause) {
    throw badManifest(messageOf(cause), { cause })
  }
}

class FolderWalk {
  readonly #nodeAt: NodeSource
  readonly #files: FileWalk
  readonly #seen = new Map<string, MeasuredFolder | undefined>()
  /** Entries read so far in any folder. Folders may share shards, so the manifest's size does not bound this. */
  #read = 0
  #readBytes = 0

  constructor(nodeAt: NodeSource, files: FileWalk) {
    this.#nodeAt = nodeAt
    this.#files = files
  }

  /** Undefined if the node is a file. */
  *folderAt(address: Address, depth: number): Sliced<MeasuredFolder | undefined> {
    const key = keyOf(address)
    if (!this.#seen.has(key)) {
      const node = this.#nodeAt(address)
      const links = node.kind === 'shard' ? readHamt(node, this.#nodeAt) : node.links
      this.#seen.set(key, node.kind === 'file' ? undefined : yield* this.#measure(links, depth))
    }
    return this.#seen.get(key)
  }

  *#measure(links: Iterable<Link>, depth: number): Sliced<MeasuredFolder> {
    const folder: MeasuredFolder = { entries: [], paths: 0, pathBytes: 0, leaves: 0, height: 0 }
    const names = new Set<string>()
    for (const link of links) {
      checkLimit(depth + 1, MAX_PATH_DEPTH, 'levels of folders')
      const entry = yield* this.#entryOf(link, depth)
      if (names.has(entry.name)) throw badManifest(`a folder has the name ${quoted(entry.name)} twice`)
      names.add(entry.name)
      folder.entries.push(entry)
      const inner = entry.folder
      folder.paths += 1 + (inner?.paths ?? 0)
      folder.pathBytes += link.name.length + (inner ? inner.paths * (link.name.length + 1) + inner.pathBytes : 0)
      folder.leaves += (inner ?? (yield* this.#files.measure(link))).leaves
      folder.height = Math.max(folder.height, 1 + (inner?.height ?? 0))
      checkLimit(depth + folder.height, MAX_PATH_DEPTH, 'levels of folders')
      checkLimit(Math.max(folder.paths, this.#read), MAX_PATHS, 'files and folders')
      checkLimit(Math.max(folder.pathBytes, this.#readBytes), MAX_ALL_PATHS_BYTES, 'bytes of paths')
      checkLimit(folder.leaves, MAX_LEAVES, 'leaves')
      if (endsStep(this.#read)) yield
    }
    folder.entries = yield* sortSliced(folder.entries, (a, b) => (a.order < b.order ? -1 : 1))
    return folder
  }

  *#entryOf(link: Link, depth: number): Sliced<FolderEntry> {
    this.#read++
    this.#readBytes += link.name.length
    const bytes = Buffer.from(link.name.buffer, link.name.byteOffset, link.name.length)
    const name = bytes.toString()
    if (!isUtf8(bytes)) throw badManifest(`the name ${quoted(name)} is not UTF-8`)
    if (name.includes('/')) throw badManifest(`the name ${quoted(name)} has a slash`)
    const folder = link.isLeaf ? undefined : yield* this.folderAt(link.address, depth + 1)
    return { name, order: bytes.toString('latin1') + (folder ? '/' : ''), link, folder }
  }
}
