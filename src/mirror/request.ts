// What a client of the Hub asks for. Nothing here trusts the request.
import type { IncomingMessage } from 'node:http'
import { grouped } from '../errors.js'
import { HttpRefusal } from './refusal.js'

const MAX_BODY_BYTES = 2 ** 20
const FILE_VERBS = ['resolve', 'raw'] as const
const API_VERBS = ['revision', 'tree', 'paths-info'] as const
/** These are about a repo as a whole, so no revision follows them. */
const REPO_VERBS = ['refs', 'auth-check'] as const
const SERVED = "a model's files, info, tree, paths-info and refs"
const REPO = /^\w[\w.-]{0,95}(\/\w[\w.-]{0,95})?$/

export interface HubRoute {
  verb: (typeof FILE_VERBS | typeof API_VERBS | typeof REPO_VERBS)[number]
  repo: string
  revision: string
  /** Empty for the top of the repo. */
  path: string
  query: URLSearchParams
}

function decoded(segment: string): string {
  try {
    return decodeURIComponent(segment)
  } catch {
    throw new HttpRefusal(400, `${segment} is not percent-encoded UTF-8`)
  }
}

export function routeOf(url: string): HubRoute {
  const [, pathname, search] = /^([^?]*)\??(.*)$/s.exec(url) as RegExpExecArray
  const all = pathname.replace(/\/$/, '').split('/').slice(1).map(decoded)
  const isApi = all[0] === 'api'
  if (['datasets', 'spaces', 'kernels', 'buckets'].includes(all[isApi ? 1 : 0]))
    throw new HttpRefusal(
      404,
      'this TensorSwap mirror holds only models',
      { 'x-error-code': 'RepoNotFound' },
      'not_found',
    )
  const segments = isApi ? all.slice(2) : all
  const verbs: readonly string[] = isApi ? API_VERBS : FILE_VERBS
  // The oldest repos, such as gpt2, have no owner in their names.
  const isRepoVerb = (at: number): boolean => isApi && REPO_VERBS.some((verb) => verb === segments.slice(at).join('/'))
  const verbAt =
    [2, 1].find((at) => verbs.includes(segments[at]) && segments.length > at + 1) ?? [2, 1].find(isRepoVerb)
  const repo = segments.slice(0, verbAt).join('/')
  const [verb = 'revision', revision = 'main', ...rest] = verbAt === undefined ? [] : segments.slice(verbAt)
  const isServed = isApi ? all[1] === 'models' && (verb === 'tree' || rest.length === 0) : rest.length > 0
  if (!isServed || !REPO.test(repo))
    throw new HttpRefusal(404, `this TensorSwap mirror serves only ${SERVED}`, {}, 'not_found')
  if (!/^[^\p{Cc}]{1,255}$/u.test(revision))
    throw new HttpRefusal(400, 'the revision is not a branch, a tag or a commit')
  return {
    verb: verb as HubRoute['verb'],
    repo,
    revision: revision === 'HEAD' ? 'main' : revision,
    path: rest.join('/').replace(/\/$/, ''),
    query: new URLSearchParams(search),
  }
}

/** Whether a flag of a query or a form is on. Python spells that `True`. */
export function isSet(value: unknown): boolean {
  return /^(true|1)$/i.test(String(value))
}

/** The body of paths-info: a form from Python, and JSON from JavaScript. */
export async function pathsOf(request: IncomingMessage): Promise<{ paths: string[]; expand: boolean }> {
  const parts: Buffer[] = []
  let bytes = 0
  for await (const part of request as AsyncIterable<Buffer>) {
    bytes += part.length
    if (bytes <= MAX_BODY_BYTES) parts.push(part)
  }
  if (bytes > MAX_BODY_BYTES) throw new HttpRefusal(413, `the body has more than ${grouped(MAX_BODY_BYTES)} bytes`)
  const text = Buffer.concat(parts).toString()
  if (!/^application\/json/i.test(request.headers['content-type'] ?? '')) {
    const form = new URLSearchParams(text)
    return { paths: form.getAll('paths'), expand: isSet(form.get('expand')) }
  }
  let body: { paths?: unknown; expand?: unknown } | null
  try {
    body = JSON.parse(text)
  } catch {
    throw new HttpRefusal(400, 'the body is not JSON')
  }
  const paths = [body?.paths].flat()
  if (!paths.every((path) => typeof path === 'string')) throw new HttpRefusal(400, 'paths must be a list of strings')
  return { paths, expand: body?.expand === true }
}

/** Whether the client wants the whole file, or all of it from some byte on, which is how clients resume. */
export function isOpenEnded({ headers }: IncomingMessage): boolean {
  return headers.range === undefined || /^bytes=\d+-$/i.test(headers.range)
}

/** The range asked for, half-open. Undefined means the whole file, which RFC 9110 allows for several ranges or a malformed one. */
export function rangeOf({ headers }: IncomingMessage, size: number, etag: string): [number, number] | undefined {
  const [, first, last] = /^bytes=(\d*)-(\d*)$/i.exec(headers.range ?? '') ?? []
  if ((!first && !last) || size === 0 || (headers['if-range'] ?? etag) !== etag) return undefined
  if (first && last && Number(last) < Number(first)) return undefined
  const start = first ? Number(first) : Math.max(0, size - Number(last))
  if (start >= size)
    throw new HttpRefusal(416, `the file has only ${grouped(size)} bytes`, { 'content-range': `bytes */${size}` })
  return [start, first && last ? Math.min(size, Number(last) + 1) : size]
}
