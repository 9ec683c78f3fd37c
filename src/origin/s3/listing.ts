// Which files an `s3://` name means: the objects under `prefix/`, or else the one object of that key.
import { createHash } from 'node:crypto'
import type { _Object } from '@aws-sdk/client-s3'
import { checkPath } from '../../dag/names.js'
import { asTensorSwapError, grouped, TensorSwapError } from '../../errors.js'
import { inSlices } from '../../slices.js'
import type { RepoFile } from '../../team/catalog-entry.js'
import type { Bucket, RequestOptions } from './bucket.js'
import { notLikeS3, Refusal } from './refusal.js'

/** The same as for a repo on the Hub. */
const MAX_KEYS = 100_000
const MAX_PAGES = 2000
/** How the console, Hadoop and others mark a folder, with an empty object. */
const FOLDER_MARKER = /(\/|_\$folder\$)$/
const DOUBLED_SLASH = /^\/|\/\//

export type S3File = Extract<RepoFile, { etag: string }>

export interface Listed {
  files: S3File[]
  answeredAt: number | undefined
  /** The files that S3 itself has said to have no hash, so that request for one would be a waste. */
  hashless: Set<string>
}

/** The library keeps an answer's headers only for an error, so a step in the command's stack takes them. */
export function watchHeaders<Command extends { middlewareStack: object }>(
  command: Command,
  onHeaders: (headers: Record<string, string | undefined>) => void,
): Command {
  type Handler = (args: unknown) => Promise<{ response: { headers: Record<string, string> } }>
  const stack = command.middlewareStack as { add(step: (next: Handler) => Handler): void }
  stack.add((next) => async (args) => {
    const result = await next(args)
    onHeaders(result.response.headers)
    return result
  })
  return command
}

/** An ETag without its quotes, which some servers leave out, or the mark of a weak one, which a proxy may add. */
export function bareEtag(etag: string | undefined): string | undefined {
  return /^(?:W\/)?"?([!#-~]{1,256})"?$/.exec(etag ?? '')?.[1]
}

export function keyOf(prefix: string, { path, isWholeKey }: RepoFile): string {
  return isWholeKey ? prefix : prefix === '' ? path : `${prefix}/${path}`
}

export function commitOf(files: S3File[]): string {
  const hash = createHash('sha256')
  for (const { path, size, etag } of files) hash.update(`${path}\0${size}\0${etag}\0`)
  return hash.digest('hex').slice(0, 40)
}

function fileOf(name: string, path: string, size: number | undefined, quotedEtag: string | undefined): S3File {
  const etag = bareEtag(quotedEtag)
  if (size === undefined || !Number.isSafeInteger(size) || size < 0 || etag === undefined)
    throw notLikeS3(name, 'it gives no size or no ETag')
  return { path, size, etag }
}

/** XML cannot hold every key, so they are asked for escaped. Not every server obeys. */
function unescaped(name: string, key: string): string {
  try {
    return decodeURIComponent(key.replaceAll('+', ' '))
  } catch {
    throw notLikeS3(name, 'it lists a key that is not escaped as it says')
  }
}

async function listObjects(bucket: Bucket, folder: string, request: RequestOptions) {
  const name = bucket.nameOf(folder)
  const objects = new Map<string, _Object>()
  let headers: Record<string, string | undefined> | undefined
  for (let pages = 1, token: string | undefined; ; pages++) {
    const input = { Bucket: bucket.name, Prefix: folder, EncodingType: 'url', ContinuationToken: token } as const
    const page = await bucket.send('list', folder, request, (client, sdk, options) =>
      client.send(
        watchHeaders(new sdk.ListObjectsV2Command(input), (each) => {
          headers ??= each
        }),
        options,
      ),
    )
    if (page.Name === undefined && page.IsTruncated === undefined) throw notLikeS3(name, 'its answer is no listing')
    for (const object of page.Contents ?? []) {
      const key = page.EncodingType === 'url' ? unescaped(name, object.Key ?? '') : (object.Key ?? '')
      if (!key.startsWith(folder)) throw notLikeS3(name, 'it lists a key that is not under the prefix')
      objects.set(key.slice(folder.length), object)
    }
    if (objects.size > MAX_KEYS)
      throw new TensorSwapError(
        'LIMIT_EXCEEDED',
        `${name} has more than ${grouped(MAX_KEYS)} objects; name the model's own prefix`,
      )
    if (!page.IsTruncated) return { objects, headers }
    if (!page.NextContinuationToken || page.NextContinuationToken === token || pages === MAX_PAGES)
      throw notLikeS3(name, 'its pages do not end')
    token = page.NextContinuationToken
  }
}

function problemWith(path: string, folders: ReadonlySet<string>): string | undefined {
  if (/\p{Cc}/u.test(path)) return `${JSON.stringify(path)} cannot be a path in a model: it has a control character`
  if (folders.has(path)) return `${JSON.stringify(path)} is both a file and a folder`
  try {
    checkPath(path)
    return undefined
  } catch (error) {
    return (error as Error).message
  }
}

/** A key that cannot be a path is left out whoever asks, so that all members have the same listing. */
function* filesAmong(objects: Map<string, _Object>, name: string, isWanted: (path: string) => boolean) {
  const paths = [...objects.keys()].sort()
  const isEmpty = (path: string): boolean => objects.get(path)?.Size === 0
  const unmarked = paths.filter((path) => !(isEmpty(path) && (path === '' || FOLDER_MARKER.test(path))))
  const folders = new Set<string>()
  for (const path of unmarked) {
    for (let end = path.indexOf('/'); end >= 0; end = path.indexOf('/', end + 1)) folders.add(path.slice(0, end))
    yield
  }
  const files: S3File[] = []
  for (const path of unmarked) {
    const problem = problemWith(path, folders)
    if (problem === undefined) files.push(fileOf(name + path, path, objects.get(path)?.Size, objects.get(path)?.ETag))
    // Some tools mark a folder with an empty object of its very name.
    else if (!(isEmpty(path) && folders.has(path)) && isWanted(path))
      throw new TensorSwapError('BAD_PATH', `in ${name}, ${problem}; rename it, or leave it out with --exclude`)
    yield
  }
  return files
}

async function listFolder(
  bucket: Bucket,
  prefix: string,
  isWanted: (path: string) => boolean,
  request: RequestOptions,
): Promise<Listed> {
  const folder = prefix === '' ? '' : `${prefix}/`
  const { objects, headers } = await listObjects(bucket, folder, request)
  const files = await inSlices(filesAmong(objects, bucket.nameOf(folder), isWanted))
  // Other servers may keep a checksum and leave it out of their listings.
  const isHashless = ({ path, etag }: S3File): boolean =>
    headers?.server === 'AmazonS3' && etag.includes('-') && !objects.get(path)?.ChecksumAlgorithm?.length
  const hashless = new Set(files.filter(isHashless).map(({ path }) => path))
  return { files, hashless, answeredAt: Date.parse(headers?.date ?? '') || undefined }
}

async function listObject(bucket: Bucket, key: string, request: RequestOptions): Promise<Listed> {
  let answeredAt: number | undefined
  const { ContentLength, ETag } = await bucket.send('read', key, request, (client, sdk, options) =>
    client.send(
      watchHeaders(new sdk.HeadObjectCommand({ Bucket: bucket.name, Key: key }), ({ date }) => {
        answeredAt = Date.parse(date ?? '') || undefined
      }),
      options,
    ),
  )
  const path = key.slice(key.lastIndexOf('/') + 1)
  checkPath(path)
  return {
    files: [{ ...fileOf(bucket.nameOf(key), path, ContentLength, ETag), isWholeKey: true }],
    hashless: new Set(),
    answeredAt,
  }
}

function adviceOn(prefix: string): string {
  if (prefix.includes('*')) return 'a * is no pattern here, so name the folder alone, and pick its files with --include'
  if (DOUBLED_SLASH.test(prefix)) return 'the name has a doubled slash, which S3 takes as part of the key'
  return 'check the spelling: case counts, and a prefix must be a whole folder'
}

/** The files come sorted by path, and have no checksums yet. */
export async function listFiles(
  bucket: Bucket,
  prefix: string,
  isWanted: (path: string) => boolean,
  request: RequestOptions,
): Promise<Listed> {
  let failure = new TensorSwapError('NOT_FOUND', `there is nothing at ${bucket.nameOf(prefix)}; ${adviceOn(prefix)}`)
  try {
    const listed = await listFolder(bucket, prefix, isWanted, request)
    if (listed.files.length > 0) return listed
  } catch (error) {
    // A user may be allowed to read an object and not to list.
    if (error instanceof Refusal) failure = error
    // Some servers take a doubled slash for one, and then list keys that were not asked for.
    else if (DOUBLED_SLASH.test(prefix) && asTensorSwapError(error).code === 'PROTOCOL_ERROR') throw failure
    else throw error
  }
  if (prefix === '') throw failure
  return listObject(bucket, prefix, request).catch((error) => {
    // The answer to a HEAD has no body, so the listing's says more.
    throw error instanceof Refusal ? failure : error
  })
}
