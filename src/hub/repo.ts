// What the Hub says of a repo.
import { checkPath } from '../dag/names.js'
import { grouped, TensorSwapError } from '../errors.js'
import { type CatalogEntry, type CatalogFile, isHex, isWellFormed } from './catalog.js'
import { type HubCall, request, retrying } from './request.js'

const MAX_PAGE_BYTES = 64 * 2 ** 20
const MAX_PAGES = 1000
/** The Hub's own limit for a repo. */
const MAX_FILES = 100_000

export type RepoFile = Omit<CatalogFile, 'held'>

/** Every file of a repo at one commit. */
export interface Tree extends Omit<CatalogEntry, 'root' | 'files'> {
  files: RepoFile[]
}

function unlikeHub({ environment, repo }: HubCall, problem: string): TensorSwapError {
  return new TensorSwapError(
    'PROTOCOL_ERROR',
    `${environment.endpoint} does not answer as the Hub does for ${repo}: ${problem}`,
  )
}

/** Runs a call of the Hub's client over our own HTTP, since the client neither retries nor times out. */
async function withClient<Result>(
  call: HubCall,
  use: (client: typeof import('@huggingface/hub'), options: { hubUrl: string; fetch: typeof fetch }) => Promise<Result>,
): Promise<Result> {
  let pages = 0
  const page = async (url: unknown): Promise<Response> => {
    const { headers, body } = await request(call, String(url), call.repo)
    const chunks: Uint8Array[] = []
    let bytes = 0
    for await (const chunk of body) {
      chunks.push(chunk)
      bytes += chunk.length
      if (bytes > MAX_PAGE_BYTES) throw unlikeHub(call, 'its answer does not end')
    }
    return new Response(Buffer.concat(chunks), { headers: { link: headers.get('link') ?? '' } })
  }
  const fetch = async (url: unknown): Promise<Response> => {
    if (++pages > MAX_PAGES) throw unlikeHub(call, 'its pages do not end')
    return retrying(call, () => page(url))
  }
  const client = await import('@huggingface/hub')
  return use(client, { hubUrl: call.environment.endpoint, fetch }).catch((error) => {
    throw error instanceof TensorSwapError ? error : unlikeHub(call, 'its answer is not the JSON that was expected')
  })
}

export function commitOf(call: HubCall): Promise<string> {
  return withClient(call, async ({ modelInfo }, options) => {
    const { sha } = await modelInfo({ ...options, name: call.repo, revision: call.revision, additionalFields: ['sha'] })
    if (!isHex(sha, 40)) throw unlikeHub(call, 'it names no commit')
    return sha
  })
}

export function filesAt(call: HubCall, commit: string): Promise<RepoFile[]> {
  return withClient(call, async ({ listFiles }, options) => {
    const repo = { type: 'model', name: call.repo } as const
    const files: RepoFile[] = []
    for await (const { type, path, size, oid, lfs } of listFiles({
      ...options,
      repo,
      revision: commit,
      recursive: true,
    })) {
      if (type !== 'file') continue
      checkPath(path)
      const file = { path, size: lfs?.size ?? size, gitOid: oid ?? '', ...(lfs && { lfsSha256: lfs.oid }) }
      // The Hub masks the hashes of a gated repo, and a request for the file tells why.
      if (lfs?.oid.includes('*')) await retrying(call, () => request(call, fileUrl(call, commit, path), path))
      if (!isWellFormed(file)) throw unlikeHub(call, `it gives no size or hash for ${path}`)
      if (files.push(file) > MAX_FILES)
        throw new TensorSwapError('LIMIT_EXCEEDED', `${call.repo} has more than ${grouped(MAX_FILES)} files`)
    }
    return files
  })
}

export function fileUrl({ environment, repo }: HubCall, commit: string, path: string): string {
  return `${environment.endpoint}/${repo}/resolve/${commit}/${path.split('/').map(encodeURIComponent).join('/')}`
}
