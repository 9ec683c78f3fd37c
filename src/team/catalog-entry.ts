// A catalog entry: what a Hub repo or an S3 prefix held at one commit, and the root under which the team has it.
import type { PrivateKey } from '@libp2p/interface'
import { checkPath } from '../dag/names.js'
import { type FileHash, isFileHash } from '../kernels/file-hash.js'
import { isShallow } from '../safetensors/json-reader.js'
import { parseRoot } from '../session/ticket.js'
import { hasValidTimes, newestFirst, type Resolution } from './resolution.js'
import type { SignedEntry } from './wire.js'

const MAX_CARD_TAGS = 256

interface HubFile {
  path: string
  size: number
  gitOid: string
  lfsSha256?: string
  etag?: undefined
  checksum?: undefined
  isWholeKey?: undefined
}

interface S3File {
  path: string
  size: number
  etag: string
  checksum?: FileHash
  /** Set if the `s3://` name is this object's own key, of which `path` is the last part. */
  isWholeKey?: true
  gitOid?: undefined
  lfsSha256?: undefined
}

/** A file as its origin lists it. Each kind names the other's fields as absent, so any field can be read with no test. */
export type RepoFile = HubFile | S3File

export type CatalogFile = RepoFile & {
  /** False if it is in the repo, and left out of the root. */
  held: boolean
}

/** What the Hub says of a repo beside its files, as far as its clients act on that. */
export interface RepoCard {
  /** The repo's real name. An entry has it only if it is listed under an old one. */
  id?: string
  pipelineTag?: string
  libraryName?: string
  /** transformers reads `base_model:` among them, and fixes some tokenizers by that. */
  tags?: string[]
}

export interface CatalogEntry extends Resolution {
  /** A Hub repo's `org/name`, or `s3://bucket/prefix`. A prefix's `commit` is a hash of its listing. */
  repo: string
  /** Names that led to this commit, such as `main`. */
  refs: string[]
  root: string
  files: CatalogFile[]
  /** Files of the root that the entry's holders did not fetch. */
  lacks?: string[]
  /** Set if its holders are still fetching. `root` is then the provisional root, and no file counts as held. */
  isProvisional?: true
  /** Set if it is a pull's, whose root is replaced as files are added. */
  isPulled?: true
  card?: RepoCard
}

/** Every file of a repo at one commit. */
export interface RepoTree extends Omit<CatalogEntry, 'root' | 'files' | 'lacks' | 'isProvisional' | 'isPulled'> {
  files: RepoFile[]
}

export interface LookUp {
  /** The entries of the revision's commit, this peer's own first. There are several if members took different files. */
  entries: CatalogEntry[]
  isRepoKnown: boolean
  /** Whether some member or named peer could not be asked. */
  isTeamAway: boolean
  /** The revision's newest entry, where `entries` is empty because only a member that is away has its commit. */
  ofAbsent?: CatalogEntry
  /** The commit that a pin or a given name has the revision mean, whatever the Hub says. `entries` are of that commit. */
  pinned?: string
  /** Set if the commit was made by `add --as`, so that the Hub must not be asked about it. */
  isTeamOnly?: true
}

export function isHex(text: unknown, digits: number): text is string {
  return typeof text === 'string' && text.length === digits && /^[0-9a-f]*$/.test(text)
}

/** Keeps the fields that are well formed. They go into answers and addresses, so each is one short word. */
export function cardOf(fields: unknown): RepoCard | undefined {
  const { id, pipelineTag, libraryName, tags } = (fields ?? {}) as RepoCard
  const isWord = (text: unknown): boolean => typeof text === 'string' && /^[\w.:/-]{1,250}$/.test(text)
  const card: RepoCard = Object.fromEntries(
    Object.entries({ id, pipelineTag, libraryName }).filter(([, text]) => isWord(text)),
  )
  if (Array.isArray(tags) && tags.length > 0) card.tags = tags.filter(isWord).slice(-MAX_CARD_TAGS)
  return Object.keys(card).length > 0 ? card : undefined
}

/** Whether the revision is the commit, or its start as git shortens it. A branch of that name would come first. */
export function isCommitsName(revision: string, commit: string): boolean {
  return revision.length >= 7 && commit.startsWith(revision)
}

/** The origin's hash of the file's contents. S3 often has none. */
export function hashOf({ gitOid, lfsSha256, checksum }: RepoFile): FileHash | undefined {
  if (lfsSha256 !== undefined) return { algorithm: 'sha256', value: lfsSha256 }
  return gitOid === undefined ? checksum : { algorithm: 'git-sha1', value: gitOid }
}

/** The name of the file's blob in the Hub cache, or its ETag at S3. An ETag is not safe to use as a file name. */
export function versionOf(file: RepoFile): string {
  return file.gitOid === undefined ? file.etag : (file.lfsSha256 ?? file.gitOid)
}

/** The hashes become file names in the cache, so they are checked like paths. */
export function isWellFormed({ size, gitOid, lfsSha256 }: RepoFile): boolean {
  const isSize = Number.isSafeInteger(size) && size >= 0
  return isSize && isHex(gitOid, 40) && (lfsSha256 === undefined || isHex(lfsSha256, 64))
}

/** An ETag goes into a request's header, so it must be printable. */
function isWellFormedAtS3({ size, etag, checksum, isWholeKey = true, gitOid, lfsSha256 }: RepoFile): boolean {
  const isSize = Number.isSafeInteger(size) && size >= 0
  const isVersion = typeof etag === 'string' && /^[ -~]{1,256}$/.test(etag)
  const hasHubFields = gitOid !== undefined || lfsSha256 !== undefined
  return isSize && isVersion && !hasHubFields && isWholeKey === true && (checksum === undefined || isFileHash(checksum))
}

export function isPrefix(repo: string): boolean {
  return repo.startsWith('s3://')
}

/** One spelling for each repo. The Hub ignores the case of a name, and S3 does not. */
export function repoKey(repo: string): string {
  return isPrefix(repo) ? repo : repo.toLowerCase()
}

/** The entry's files as the origin listed them. */
export function listingOf({ files }: CatalogEntry): RepoFile[] {
  return files.map(({ held, ...file }) => file)
}

export function pathsInRoot({ files }: CatalogEntry): string[] {
  return files.flatMap(({ path, held }) => (held ? [path] : []))
}

/** The files that the entry's holders can supply. */
export function pathsOffered(entry: CatalogEntry): Set<string> {
  const lacking = new Set(entry.lacks)
  return new Set(pathsInRoot(entry).filter((path) => !lacking.has(path)))
}

/** A key that two entries share if they offer the same files under the same root. */
export function offerKey({ root, lacks = [] }: CatalogEntry): string {
  return [root, ...lacks].join('\0')
}

export function answersTo({ commit, refs }: Pick<CatalogEntry, 'commit' | 'refs'>, revision: string): boolean {
  return isHex(revision, 40) ? commit === revision : refs.includes(revision)
}

/**
 * Picks, from one repo's entries, those of the newest commit that the revision led to. One is kept for each `offerKey`.
 */
export function ofRevision(entries: CatalogEntry[], revision: string): CatalogEntry[] {
  const newest = entries.toSorted(newestFirst)
  const named =
    newest.find((each) => answersTo(each, revision)) ?? newest.find(({ commit }) => isCommitsName(revision, commit))
  const ofCommit = newest.filter(({ commit }) => commit === named?.commit)
  return ofCommit.filter((entry) => {
    const twins = ofCommit.filter((other) => offerKey(other) === offerKey(entry))
    return entry === (twins.find((twin) => answersTo(twin, revision)) ?? twins[0])
  })
}

/** A decoded entry's fields are views, which would keep the whole answer, or a pooled buffer, in memory. */
export function copyOf({ body, signer, signature }: SignedEntry): SignedEntry {
  return { body: new Uint8Array(body), signer: new Uint8Array(signer), signature: new Uint8Array(signature) }
}

/** `teamTag` is derived from the team's key, so an entry that one team signed does not verify in another. */
function signedBytes(body: Uint8Array, teamTag: Uint8Array): Uint8Array {
  return Buffer.concat([Buffer.from('tensorswap/1 catalog entry'), teamTag, body])
}

export async function signEntry(entry: CatalogEntry, key: PrivateKey, teamTag: Uint8Array): Promise<SignedEntry> {
  const body = Buffer.from(JSON.stringify(entry))
  const signature = Buffer.from(await key.sign(signedBytes(body, teamTag)))
  return { body, signer: Buffer.from(key.publicKey.raw), signature }
}

/** Undefined unless it is well formed, and was signed within this team. */
export async function openEntry(signed: SignedEntry, teamTag: Uint8Array): Promise<CatalogEntry | undefined> {
  const { publicKeyFromRaw } = await import('@libp2p/crypto/keys')
  const { body, signer, signature } = signed
  try {
    if (signer.length !== 32 || !(await publicKeyFromRaw(signer).verify(signedBytes(body, teamTag), signature))) return
    const entry: CatalogEntry = JSON.parse(Buffer.from(body).toString())
    const { repo, commit, refs, resolvedAt, order, root, files, lacks, isProvisional } = entry
    if (!isShallow(files)) return
    for (const { path } of files) checkPath(path)
    const areNames = [[repo], refs, lacks ?? []].every((names) => names.every((name) => typeof name === 'string'))
    if (!areNames || !isHex(commit, 40) || !hasValidTimes(entry)) return
    if (!files.every(isPrefix(repo) ? isWellFormedAtS3 : isWellFormed)) return
    const opened = {
      repo,
      commit,
      refs,
      resolvedAt,
      order,
      root: parseRoot(root).toString(),
      files,
      lacks: lacks ?? undefined,
      card: cardOf(entry.card),
      isPulled: entry.isPulled === true || undefined,
    }
    return isProvisional ? { ...opened, isProvisional: true } : opened
  } catch {
    return undefined
  }
}

/** The newest of the entries that the revision leads to. */
export function newestAnswer(entries: CatalogEntry[], revision: string): CatalogEntry | undefined {
  return entries.filter((entry) => answersTo(entry, revision)).sort(newestFirst)[0]
}
