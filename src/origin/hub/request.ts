// HTTP to the Hub: its token, redirects and refusals.
import { setImmediate as nextTurn } from 'node:timers/promises'
import { type ErrorCode, TensorSwapError } from '../../errors.js'
import type { RepoCard } from '../../team/catalog-entry.js'
import { BlockedError, RateLimitError, type RetryOptions, retrying, TransientError } from '../network/retry.js'
import type { SilenceLimit } from '../network/silence.js'
import type { HubEnvironment } from './environment.js'
import { HttpGet, type HttpHeaders } from './http-get.js'
import type { HubName } from './name.js'

export { retrying, TransientError }

const MAX_REDIRECTS = 10
/** A mirror's answer to a request that another mirror makes for a pull. */
const LOOP_DETECTED = 508

/** What the Hub says of a repo along with a commit. */
export interface RepoFacts {
  commit: string
  card: RepoCard | undefined
  /** Whether its files need a token. */
  isGated: boolean
}

/** The repo and revision to ask the Hub about, and how to ask. */
export interface RepoAccess extends HubName, RetryOptions {
  environment: HubEnvironment
  /** How long the Hub may be silent. */
  timeoutMs: number
  /** Marks the requests, so that a mirror at the endpoint does not pull for them in turn. */
  isForPull?: boolean
  onFacts?(facts: RepoFacts): void
}

export interface HubRequest {
  url: URL
  /** The repo or file that is asked for, as messages name it. */
  what: string
  /** The value of the Range header. */
  range?: string | undefined
  /** The default is the access's timeout. */
  silence?: SilenceLimit
  needsNewConnection?: boolean
  /** Ends at a redirect that leaves the endpoint, without following it. */
  staysOnEndpoint?: boolean
  /** Is shown each answer of the endpoint itself that is no refusal, and may throw. */
  check?(answer: HttpGet): void
}

/** Where the redirects ended. */
export interface Arrival {
  url: URL
  /** Undefined if `url` was not asked, because of `staysOnEndpoint`. */
  answer: HttpGet | undefined
  /** Those of the last answer, which may be a redirect. */
  headers: HttpHeaders
}

/** An answer that the same request would get again. */
export class Refusal extends TensorSwapError {
  readonly status: number
  /** The Hub's own name for the cause. */
  readonly hubCode: string | null

  constructor(code: ErrorCode, message: string, status: number, hubCode: string | null) {
    super(code, message)
    this.status = status
    this.hubCode = hubCode
  }
}

/** The environments whose token the Hub has turned down. Each lasts for one look-up of a name. */
const withoutToken = new WeakSet<HubEnvironment>()

export function withoutCredentials(environment: HubEnvironment): HubEnvironment {
  return { ...environment, token: async () => undefined }
}

/** The time at the server that sent these headers. A time that it names is compared with this, as our clock may differ. */
export function serverTime(headers: HttpHeaders): number {
  return Date.parse(headers.get('date') ?? '') || Date.now()
}

function retryAfterMs(headers: HttpHeaders): number {
  const text = headers.get('retry-after') ?? /\bt=(\d+)/.exec(headers.get('ratelimit') ?? '')?.[1] ?? '0'
  return (/^\d+$/.test(text) ? 1000 * Number(text) : Date.parse(text) - serverTime(headers)) || 0
}

function refusal({ status, headers }: HttpGet, access: RepoAccess, what: string, hasToken: boolean): TensorSwapError {
  const { repo, revision, environment } = access
  const code = headers.get('x-error-code')
  const login = hasToken ? 'check that your token may read it' : 'set HF_TOKEN, or run hf auth login'
  const at = revision === 'main' ? '' : ` at the revision ${revision}`
  const answers = `the Hub answers ${status} for ${what}`
  const afterMs = retryAfterMs(headers)
  if (status === 429 || (status === 503 && afterMs > 0)) return new RateLimitError(answers, afterMs)
  if (status === LOOP_DETECTED && access.isForPull) {
    const problem = `the daemon's own HF_ENDPOINT, ${environment.endpoint}, is a TensorSwap mirror, which it cannot pull from`
    return new BlockedError(`${problem}; unset that for the daemon, or set it to the Hub`)
  }
  if (status === 408 || status >= 500) return new TransientError(answers)
  const refused = (kind: ErrorCode, message: string) => new Refusal(kind, message, status, code)
  if (code === 'GatedRepo')
    return refused('REFUSED', `${repo} is gated; ask for access at ${environment.endpoint}/${repo}, and ${login}`)
  if (code === 'RevisionNotFound') return refused('NOT_FOUND', `${repo} has no branch, tag or commit '${revision}'`)
  if (code === 'EntryNotFound') return refused('NOT_FOUND', `the Hub no longer has ${what}`)
  // Without a token, the Hub answers 401 for a repo that does not exist.
  if (code === 'RepoNotFound' || (what === repo && (status === 404 || (status === 401 && !hasToken))))
    return refused('NOT_FOUND', `the Hub has no model ${repo}${at}; check the spelling, or if it is private, ${login}`)
  const advice = status === 401 || status === 403 ? `; check the spelling, and ${login}` : ''
  return refused('REFUSED', `${answers}${advice}`)
}

/** The error for `count` things that only the Hub could supply, when it cannot be asked. */
export function notInCache({ environment }: RepoAccess, what: string, count = 1): TensorSwapError {
  const problem = `${what} ${count === 1 ? 'is' : 'are'} not in the cache at ${environment.cache}`
  if (environment.isOffline) return new TensorSwapError('NOT_FOUND', `${problem}, and HF_HUB_OFFLINE is set`)
  return new TensorSwapError('UNREACHABLE', `${problem}, and the Hub cannot be reached`)
}

const isEndpoint = (url: URL, { endpoint }: HubEnvironment): boolean => url.origin === new URL(endpoint).origin

const isRefused = (arrival: Arrival): arrival is Arrival & { answer: HttpGet } => (arrival.answer?.status ?? 0) >= 300

/**
 * Makes one try. The Hub turns down an expired token even for a public repo, so after a 401 it asks without the token.
 */
export async function send(access: RepoAccess, hubRequest: HubRequest): Promise<Arrival> {
  const { environment, repo, revision } = access
  const { url, what } = hubRequest
  if (environment.isOffline)
    throw notInCache(access, what === repo && revision !== 'main' ? `${repo}@${revision}` : what)
  const token = isEndpoint(url, environment) && !withoutToken.has(environment) ? await environment.token() : undefined
  const first = await follow(access, hubRequest, token)
  if (!isRefused(first)) return first
  if (first.answer.status !== 401 || token === undefined) throw refusal(first.answer, access, what, token !== undefined)
  const second = await follow(access, hubRequest, undefined)
  if (isRefused(second)) throw refusal(first.answer, access, what, true)
  if (!withoutToken.has(environment))
    access.onWarning(`the Hub turns down your token, so ${repo} is read without it; run hf auth login for a new one`)
  withoutToken.add(environment)
  return second
}

/** Follows redirects, and returns a refusal closed. The token goes to the endpoint's scheme, host and port alone. */
async function follow(access: RepoAccess, hubRequest: HubRequest, token: string | undefined): Promise<Arrival> {
  const { environment, signal, timeoutMs } = access
  const { what, range, needsNewConnection, silence = { limitMs: () => timeoutMs } } = hubRequest
  const { network } = environment
  let { url } = hubRequest
  for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
    const isAtEndpoint = isEndpoint(url, environment)
    const sent = {
      'user-agent': 'tensorswap',
      'accept-encoding': 'identity',
      ...(range !== undefined && { range }),
      ...(access.isForPull && isAtEndpoint && { 'x-tensorswap-pull': '1' }),
      ...(token !== undefined && isAtEndpoint && { authorization: `Bearer ${token}` }),
    }
    const answer = await HttpGet.start({ url, headers: sent, what, network, signal, silence, needsNewConnection })
    const { status, headers } = answer
    try {
      if (isAtEndpoint && status < 400) hubRequest.check?.(answer)
    } catch (error) {
      answer.close()
      throw error
    }
    if (status < 300) return { url, answer, headers }
    answer.close()
    const location = status < 400 ? headers.get('location') : null
    if (location === null || !URL.canParse(location, url.href)) return { url, answer, headers }
    url = new URL(location, url)
    if (hubRequest.staysOnEndpoint && !isEndpoint(url, environment)) return { url, answer: undefined, headers }
    // The connection is free for the next hop only after this turn of the event loop.
    await nextTurn()
  }
  throw new TensorSwapError('PROTOCOL_ERROR', `the Hub redirects more than ${MAX_REDIRECTS} times for ${what}`)
}

interface Reply {
  headers: HttpHeaders
  /** Reading it to its end, or leaving the loop, frees the connection. */
  body: AsyncGenerator<Uint8Array>
}

/** Makes one try, and follows its redirects to their end. */
export async function request(access: RepoAccess, url: string, what: string): Promise<Reply> {
  const answer = (await send(access, { url: new URL(url), what })).answer as HttpGet
  async function* body(): AsyncGenerator<Uint8Array> {
    try {
      for (let chunks = await answer.take(); chunks.length > 0; chunks = await answer.take()) yield* chunks
    } finally {
      answer.close()
    }
  }
  return { headers: answer.headers, body: body() }
}
