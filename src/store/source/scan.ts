import { lstat, readdir, readlink, realpath, stat } from 'node:fs/promises'
import { basename, join, relative, resolve, sep } from 'node:path'
import { checkPath } from '../../dag/names.js'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { diskError, ifPresent, onDisk } from '../disk-error.js'
import { journalPath, STATE_FOLDER } from '../fetched/folder-state.js'
import { type Filter, pathFilter } from '../glob.js'
import { globWarnings, noFileMatches, unusedExcludeWarnings } from '../glob-warnings.js'
import { PrivacyFilter } from './privacy-filter.js'
import type { SourceFile } from './source-file.js'

/** Other programs' state, and our own. These are never shared, whatever the options say. */
const LEFT_OUT = new Set(['.git', '.cache', '.env', STATE_FOLDER])

export interface ScanOptions extends Filter {
  /** Follow links that lead out of the source and its Hub cache. */
  followLinks?: boolean
  /** The folder is our own copy of a model, so it is taken as it is, whatever a new share would leave out or refuse. */
  isVerbatim?: boolean
  /** The folder is a copy that was made with this same filter, so it is no news that a glob matches nothing. */
  isFiltered?: boolean
  /** The peer's home, which is left out if it lies in the source. */
  home?: { path: string }
  onWarning: (message: string) => void
}

export interface Scan {
  /** The source, with every link resolved. */
  path: string
  isFolder: boolean
  files: SourceFile[]
  /** The model paths that the filter left out. */
  filteredOut: Set<string>
}

function isWithin(folder: string, path: string): boolean {
  return path === folder || path.startsWith(folder.endsWith(sep) ? folder : folder + sep)
}

/** A Hub snapshot links into its repo's `blobs`, and those may link on into a `blobs` that all the repos share. */
function isInHubCache(source: string, target: string): boolean {
  const cache = /^(.*)\/(?:models|datasets|spaces)--[^/]+\/snapshots(?:\/|$)/.exec(source)?.[1]
  return cache !== undefined && isWithin(cache || sep, target) && relative(cache, target).split(sep).includes('blobs')
}

/** Undefined if the link leads nowhere. */
async function follow(link: string): Promise<string | undefined> {
  try {
    return await ifPresent(realpath(link))
  } catch (error) {
    if (errnoOf(error) === 'ELOOP') return undefined
    throw error
  }
}

async function danglingLinkError(link: string, name: string): Promise<TensorSwapError> {
  const message = `${name} is a link to ${await readlink(link)}, which does not exist; download it again or exclude it`
  return new TensorSwapError('BAD_PATH', message)
}

/** Adds a folder's files to `scan`. Returns the names that it passed over, with a slash after each folder's. */
async function scanFolder(
  root: string,
  scan: Scan,
  privacy: PrivacyFilter | undefined,
  options: ScanOptions,
): Promise<string[]> {
  const passedOver: string[] = []
  const isWanted = pathFilter(options)
  const isExcluded = pathFilter({ include: options.exclude?.filter((glob) => /[*/]$/.test(glob)).concat('') ?? [''] })

  const walk = async (folder: string, prefix: string, above: string[], outwardLinkAbove?: string): Promise<void> => {
    const all = await onDisk(`list ${folder}`, () => readdir(folder, { withFileTypes: true }))
    const entries = (await privacy?.outsideHome(folder, prefix, all)) ?? all
    if (entries !== all) passedOver.push(prefix)
    for (const entry of entries) {
      const name = prefix + entry.name
      if (LEFT_OUT.has(entry.name)) {
        if (entry.name === '.env' && isWanted(name)) privacy?.note(name, 'environment settings')
        passedOver.push(name, `${name}/`)
        continue
      }
      const own = join(folder, entry.name)
      const path = entry.isSymbolicLink() ? await follow(own) : own
      const kind = path !== undefined && entry.isSymbolicLink() ? await stat(path) : entry
      const isInside = path === undefined || options.followLinks || isWithin(root, path) || isInHubCache(root, path)
      const outwardLink = outwardLinkAbove ?? (isInside ? undefined : `${name} is a link to ${path}`)

      if (kind.isDirectory() && path !== undefined) {
        if (isExcluded(`${name}/`) || privacy?.leavesOut({ name: `${name}/`, path })) passedOver.push(`${name}/`)
        else if (above.includes(path))
          throw new TensorSwapError('BAD_PATH', `${name} is a link to a folder that holds it`)
        else await walk(path, `${name}/`, [...above, path], outwardLink)
      } else if (!isWanted(name)) {
        scan.filteredOut.add(name)
      } else if (privacy?.leavesOut({ name, path: path ?? own })) {
        passedOver.push(name)
      } else if (path === undefined) {
        throw await danglingLinkError(own, name)
      } else if (outwardLink !== undefined) {
        throw new TensorSwapError(
          'BAD_PATH',
          `${outwardLink}, outside ${root}; pass --follow-links to share what it leads to`,
        )
      } else if (!kind.isFile()) {
        options.onWarning(`${name} is not a regular file, so it is left out`)
      } else if (name.includes('\uFFFD') && (await ifPresent(lstat(own))) === undefined) {
        throw new TensorSwapError('BAD_PATH', `the name of ${name} is not UTF-8; rename it or exclude it`)
      } else {
        scan.files.push({ name, path })
      }
    }
  }
  await walk(root, '', [root])
  return passedOver
}

/** Lists the files of a folder, or the one file, that is to be shared. */
export async function scanSource(source: string, options: ScanOptions): Promise<Scan> {
  if (typeof source !== 'string' || source === '')
    throw new TensorSwapError('BAD_ARGUMENT', 'the path to share is empty')
  try {
    const path = await follow(source)
    if (path === undefined) {
      await lstat(source)
      throw await danglingLinkError(source, source)
    }
    const stats = await stat(path)
    const scan: Scan = { path, isFolder: stats.isDirectory(), files: [], filteredOut: new Set() }
    const name = basename(resolve(source))
    const privacy = options.isVerbatim ? undefined : await PrivacyFilter.of(path, options.home?.path, options)
    let passedOver: string[] = []
    if (stats.isDirectory()) {
      if (await ifPresent(lstat(journalPath(path)))) {
        throw new TensorSwapError('DAMAGED', `a get into ${source} stopped between two versions; run it again first`)
      }
      passedOver = await scanFolder(path, scan, privacy, options)
    } else if (!stats.isFile()) throw new TensorSwapError('BAD_PATH', `${source} is neither a file nor a folder`)
    else if (pathFilter(options)(name)) scan.files.push({ name, path })
    else scan.filteredOut.add(name)

    passedOver = passedOver.concat(scan.files.map((file) => file.name))
    // A file that the user named directly, and the files of a Hub repo, are shared even if they seem to hold a secret.
    const isAlwaysShared = (file: SourceFile): boolean => !scan.isFolder || isInHubCache(path, file.path)
    scan.files = (await privacy?.withoutSecrets(scan.files, isAlwaysShared)) ?? scan.files
    for (const warning of privacy?.warnings ?? []) options.onWarning(warning)

    const names = scan.files.map((file) => file.name)
    names.forEach(checkPath)
    if (names.length > 0) {
      if (options.isFiltered) return scan
      const seen = [...names, ...scan.filteredOut]
      for (const warning of [
        ...globWarnings(options, seen),
        ...unusedExcludeWarnings(options, [...seen, ...passedOver]),
      ])
        options.onWarning(warning)
      return scan
    }
    if (scan.filteredOut.size > 0) throw noFileMatches(options, [...scan.filteredOut])
    throw new TensorSwapError(
      'NO_MATCH',
      `${source} holds no file${privacy?.warnings.length ? ' but private ones' : ''}`,
    )
  } catch (error) {
    throw diskError(error, `read ${(error as NodeJS.ErrnoException).path ?? source}`)
  }
}
