// The Hub's API for one repo: which commit a revision means, and which files a commit has.
import { checkPath } from '../../dag/names.js'
import { grouped, TensorSwapError } from '../../errors.js'
import { cardOf, isHex, isWellFormed, type RepoFile, type RepoTree } from '../../team/catalog-entry.js'
import { hasValidTimes, type Resolution, type TimedAnswer } from '../../team/resolution.js'
import type { HttpHeaders } from './http-get.js'
import { type RepoAccess, type RepoFacts, request, retrying } from './request.js'

const MAX_PAGE_BYTES = 64 * 2 ** 20
const MAX_PAGES = 1000
/** The Hub's own limit for a repo. */
const MAX_FILES = 100_000

export type { RepoFile, RepoTree }

export interface HubAnswer extends TimedAnswer {
  /** Set if the endpoint is a team's mirror, which only repeats what the Hub once said. */
  fromMirror?: Resolution
  /** Whether that mirror's team has pinned the revision, so that no newer answer counts. */
  isPinned?: boolean
}

function notLikeHub({ environment, repo }: RepoAccess, problem: string): TensorSwapError {
  return new TensorSwapError(
    'PROTOCOL_ERROR',
    `${environment.endpoint} does not answer as the Hub does for ${repo}: ${problem}`,
  )
}

/** The fields of a JSON object. Any other value has none. */
export function fieldsOf(value: unknown): Record<string, unknown> {
  return typeof value === 'object' && value !== null ? (value as Record<string, unknown>) : {}
}

export function getJson(access: RepoAccess, url: string): Promise<{ value: unknown; headers: HttpHeaders }> {
  return retrying(access, async () => {
    const { headers, body } = await request(access, url, access.repo)
    const chunks: Uint8Array[] = []
    let bytes = 0
    for await (const chunk of body) {
      chunks.push(chunk)
      bytes += chunk.length
      if (bytes > MAX_PAGE_BYTES) throw notLikeHub(access, 'its answer does not end')
    }
    try {
      return { value: JSON.parse(Buffer.concat(chunks).toString()), headers }
    } catch {
      throw notLikeHub(access, 'its answer is not JSON')
    }
  })
}

function timeOf(text: unknown): number | undefined {
  return (typeof text === 'string' && Date.parse(text)) || undefined
}

function factsOf(commit: string, fields: Record<string, unknown>): RepoFacts {
  const { id, pipeline_tag: pipelineTag, library_name: libraryName, tags } = fields
  const card = cardOf({ id, pipelineTag, libraryName, tags })
  return { commit, card, isGated: Boolean(fields.gated || fields.private) }
}

export async function askRevision(access: RepoAccess): Promise<HubAnswer> {
  const { environment, repo, revision } = access
  const url = `${environment.endpoint}/api/models/${repo}/revision/${encodeURIComponent(revision)}`
  const { value, headers } = await getJson(access, url)
  const { sha: commit, lastModified, tensorswap, ...rest } = fieldsOf(value)
  if (!isHex(commit, 40)) throw notLikeHub(access, 'it names no commit')
  if (isHex(revision, 40) && commit !== revision) throw notLikeHub(access, `it gives commit ${commit} for ${revision}`)
  access.onFacts?.(factsOf(commit, rest))
  if (tensorswap === undefined)
    return { commit, answeredAt: timeOf(headers.get('date')), committedAt: timeOf(lastModified) }
  const { resolvedAt, order, isPinned } = fieldsOf(tensorswap)
  const fromMirror = { commit, resolvedAt, order } as Resolution
  if (!hasValidTimes(fromMirror)) throw notLikeHub(access, 'it does not say when it learned of the commit')
  return { commit, fromMirror, isPinned: isPinned === true }
}

/** Ignoring a link would cut the listing short, so one that cannot be read is an error. */
function nextPage(access: RepoAccess, headers: HttpHeaders, url: string): string | undefined {
  const links = headers.get('link') ?? ''
  const next = [...links.matchAll(/<([^<>]*)>([^<]*)/g)].find(([, , rest]) =>
    /\brel\s*=\s*["']?[\w ]*\bnext\b/i.test(rest),
  )
  if (next !== undefined && URL.canParse(next[1], url)) return new URL(next[1], url).href
  if (/\bnext\b/i.test(links)) throw notLikeHub(access, 'its link to the next page cannot be read')
  return undefined
}

/** Reads one item of a listing. It returns undefined for a folder. */
async function fileOf(access: RepoAccess, commit: string, item: unknown): Promise<RepoFile | undefined> {
  const { type, path, size, oid, lfs } = fieldsOf(item)
  if (type === 'directory') return undefined
  if (type !== 'file' || typeof path !== 'string')
    throw notLikeHub(access, 'it lists what is neither a file nor a folder')
  checkPath(path)
  const large = fieldsOf(lfs)
  // The Hub masks the hashes of a gated repo, and a request for the file tells why.
  if (typeof large.oid === 'string' && large.oid.includes('*')) {
    const { body } = await retrying(access, () => request(access, fileUrl(access, commit, path), path))
    for await (const _chunk of body) break
  }
  const file = {
    path,
    size: large.size ?? size,
    gitOid: oid,
    ...(lfs ? { lfsSha256: large.oid ?? '' } : {}),
  } as RepoFile
  if (!isWellFormed(file)) throw notLikeHub(access, `it gives no size or hash for ${path}`)
  return file
}

/** Says why these cannot be the files of one commit, or returns undefined if they can. */
export function contradictionIn(files: RepoFile[]): string | undefined {
  const paths = new Set<string>()
  const sizes = new Map<string | undefined, number>()
  for (const { path, size, gitOid, lfsSha256: hash = gitOid } of files) {
    if (paths.has(path)) return `it lists ${path} twice`
    if (hash !== undefined && (sizes.get(hash) ?? size) !== size)
      return `it gives two sizes for the contents of ${path}`
    paths.add(path)
    sizes.set(hash, size)
  }
  for (const path of paths)
    for (let end = path.indexOf('/'); end >= 0; end = path.indexOf('/', end + 1))
      if (paths.has(path.slice(0, end))) return `it lists ${path.slice(0, end)} as a file and as a folder`
  return undefined
}

export async function filesAt(access: RepoAccess, commit: string): Promise<RepoFile[]> {
  const files: RepoFile[] = []
  let url: string | undefined =
    `${access.environment.endpoint}/api/models/${access.repo}/tree/${commit}?recursive=true&expand=false`
  for (let pages = 1; url !== undefined; pages++) {
    if (pages > MAX_PAGES) throw notLikeHub(access, 'its pages do not end')
    const { value, headers } = await getJson(access, url)
    if (!Array.isArray(value)) throw notLikeHub(access, 'its listing is not a list')
    for (const item of value) {
      const file = await fileOf(access, commit, item)
      if (file !== undefined && files.push(file) > MAX_FILES)
        throw new TensorSwapError('LIMIT_EXCEEDED', `${access.repo} has more than ${grouped(MAX_FILES)} files`)
    }
    url = nextPage(access, headers, url)
  }
  const contradiction = contradictionIn(files)
  if (contradiction !== undefined) throw notLikeHub(access, contradiction)
  return files
}

export function fileUrl({ environment, repo }: RepoAccess, commit: string, path: string): string {
  return `${environment.endpoint}/${repo}/resolve/${commit}/${path.split('/').map(encodeURIComponent).join('/')}`
}
