// A commit's list of files in the Hub cache, which tells a partial snapshot from a whole one.
import { mkdir, readFile, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { checkPath } from '../../../dag/names.js'
import { ifPresent, onDisk } from '../../../store/disk-error.js'
import { writeAtomically } from '../../../store/durable.js'
import { isWellFormed } from '../../../team/catalog-entry.js'
import { contradictionIn, fieldsOf, type RepoFile } from '../repo.js'

const FORMAT_VERSION = 1
/** Both folders use huggingface_hub's format, and it reads only the first. */
const FOLDERS = { python: 'trees', own: 'tensorswap-trees' }

export type ListingOwner = keyof typeof FOLDERS

export function listingPath(repoFolder: string, owner: ListingOwner, commit: string): string {
  return join(repoFolder, FOLDERS[owner], `${commit}.json`)
}

/** Returns undefined if the text is damaged or of another format. huggingface_hub ignores such a listing too. */
function parseListing(text: string): RepoFile[] | undefined {
  try {
    const listing = fieldsOf(JSON.parse(text))
    const files = Object.entries(fieldsOf(listing.files)).map(([path, info]) => {
      checkPath(path)
      const { size, blob_id: gitOid, lfs_sha256: lfsSha256, lfs_size: lfsSize } = fieldsOf(info)
      return { path, size: lfsSize ?? size, gitOid, ...(lfsSha256 ? { lfsSha256 } : {}) } as RepoFile
    })
    const isSound = files.length > 0 && files.every(isWellFormed) && contradictionIn(files) === undefined
    return listing.format_version === FORMAT_VERSION && isSound ? files : undefined
  } catch {
    return undefined
  }
}

export async function readListing(
  repoFolder: string,
  owner: ListingOwner,
  commit: string,
): Promise<RepoFile[] | undefined> {
  const path = listingPath(repoFolder, owner, commit)
  const text = await onDisk(`read ${path}`, () => ifPresent(readFile(path, 'utf8')))
  return text === undefined ? undefined : parseListing(text)
}

/** An existing listing of huggingface_hub's is left as it is, since it has hashes that ours lacks. */
export async function writeListing(
  repoFolder: string,
  owner: ListingOwner,
  commit: string,
  files: RepoFile[],
): Promise<void> {
  const path = listingPath(repoFolder, owner, commit)
  if (await (owner === 'python' ? ifPresent(stat(path)) : readListing(repoFolder, owner, commit))) return
  const rows = files.map(({ path, size, gitOid, lfsSha256 }) => [
    path,
    { size, blob_id: gitOid, ...(lfsSha256 && { lfs_sha256: lfsSha256, lfs_size: size }) },
  ])
  await mkdir(dirname(path), { recursive: true })
  await writeAtomically(path, JSON.stringify({ format_version: FORMAT_VERSION, files: Object.fromEntries(rows) }))
}
