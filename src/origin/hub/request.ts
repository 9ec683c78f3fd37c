// HTTP to the Hub: its token, redirects, silence, retries and refusals.
import { setTimeout as sleep } from 'node:timers/promises'
import { errnoOf, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { HubEnvironment } from './environment.js'
import { type HttpHeaders, httpGet } from './http-get.js'
import type { HubName } from './name.js'

const MAX_REDIRECTS = 10
const TRIES = 5
const FIRST_RETRY_MS = 250
/** The Hub counts requests in windows of five minutes. */
const MAX_RETRY_AFTER_MS = 330_000
const TELL_OF_WAIT_MS = 3000

/** The repo and revision to ask the Hub about, and how to ask. */
export interface RepoAccess extends HubName {
  environment: HubEnvironment
  signal: AbortSignal
  /** How long the Hub may be silent. */
  timeoutMs: number
  /** How many tries in a row may fail without progress. */
  tries?: number
  onWarning(message: string): void
}

/** A failure that is worth another try. */
export class TransientError extends TensorSwapError {
  readonly afterMs: number

  constructor(message: string, afterMs = 0) {
    super('UNREACHABLE', message)
    this.afterMs = afterMs
  }
}

interface ReplyHead {
  status: number
  headers: HttpHeaders
}

export interface Reply extends ReplyHead {
  /** Reading it to its end, or leaving the loop, frees the connection. */
  body: AsyncGenerator<Uint8Array>
}

interface HubRequest {
  url: string
  /** The repo or file that is asked for, as messages name it. */
  what: string
  fromByte: number
  token?: string
}

const isReply = (answer: ReplyHead): answer is Reply => 'body' in answer

/** The environments whose token the Hub has turned down. Each lasts for one look-up of a name. */
const withoutToken = new WeakSet<HubEnvironment>()

function retryAfterMs(headers: HttpHeaders): number {
  const text = headers.get('retry-after') ?? /\bt=(\d+)/.exec(headers.get('ratelimit') ?? '')?.[1] ?? '0'
  return (/^\d+$/.test(text) ? 1000 * Number(text) : Date.parse(text) - Date.now()) || 0
}

function refusal({ status, headers }: ReplyHead, access: RepoAccess, what: string, hasToken: boolean): TensorSwapError {
  const { repo, revision, environment } = access
  const code = headers.get('x-error-code')
  const login = hasToken ? 'check that your token may read it' : 'set HF_TOKEN, or run hf auth login'
  const at = revision === 'main' ? '' : ` at the revision ${revision}`
  if (status === 408 || status === 429 || status >= 500)
    return new TransientError(
      `the Hub answers ${status} for ${what}`,
      status === 429 || status === 503 ? retryAfterMs(headers) : 0,
    )
  if (code === 'GatedRepo')
    return new TensorSwapError(
      'REFUSED',
      `${repo} is gated; ask for access at ${environment.endpoint}/${repo}, and ${login}`,
    )
  if (code === 'RevisionNotFound')
    return new TensorSwapError('NOT_FOUND', `${repo} has no branch, tag or commit '${revision}'`)
  if (code === 'EntryNotFound') return new TensorSwapError('NOT_FOUND', `the Hub no longer has ${what}`)
  // Without a token, the Hub answers 401 for a repo that does not exist.
  if (code === 'RepoNotFound' || (what === repo && (status === 404 || (status === 401 && !hasToken))))
    return new TensorSwapError(
      'NOT_FOUND',
      `the Hub has no model ${repo}${at}; check the spelling, or if it is private, ${login}`,
    )
  const advice = status === 401 || status === 403 ? `; check the spelling, and ${login}` : ''
  return new TensorSwapError('REFUSED', `the Hub answers ${status} for ${what}${advice}`)
}

/** The error for `count` things that only the Hub could supply, when it cannot be asked. */
export function notInCache({ environment }: RepoAccess, what: string, count = 1): TensorSwapError {
  const problem = `${what} ${count === 1 ? 'is' : 'are'} not in the cache at ${environment.cache}`
  if (environment.isOffline) return new TensorSwapError('NOT_FOUND', `${problem}, and HF_HUB_OFFLINE is set`)
  return new TensorSwapError('UNREACHABLE', `${problem}, and the Hub cannot be reached`)
}

/**
 * Makes one try. The Hub turns down an expired token even for a public repo, so after a 401 it asks without the token.
 */
export async function request(access: RepoAccess, url: string, what: string, fromByte = 0): Promise<Reply> {
  const { environment, repo, revision } = access
  if (environment.isOffline)
    throw notInCache(access, what === repo && revision !== 'main' ? `${repo}@${revision}` : what)
  const token = withoutToken.has(environment) ? undefined : await environment.token()
  const reply = await follow(access, { url, what, fromByte, token })
  if (reply.status === 401 && token !== undefined) {
    const second = await follow(access, { url, what, fromByte })
    if (!isReply(second)) throw refusal(reply, access, what, true)
    if (!withoutToken.has(environment))
      access.onWarning(`the Hub turns down your token, so ${repo} is read without it; run hf auth login for a new one`)
    withoutToken.add(environment)
    return second
  }
  if (!isReply(reply)) throw refusal(reply, access, what, token !== undefined)
  return reply
}

/**
 * Follows redirects, and returns a refusal without its body. The token goes to the endpoint's origin alone, and no
 * message shows a URL, since those of files are signed.
 */
async function follow(
  access: RepoAccess,
  { url: first, what, fromByte, token }: HubRequest,
): Promise<Reply | ReplyHead> {
  const { environment, signal, timeoutMs } = access
  const { origin } = new URL(environment.endpoint)
  const cut = new AbortController()
  const either = AbortSignal.any([signal, cut.signal])
  const watched = async <Result>(host: string, action: () => Promise<Result>): Promise<Result> => {
    const timer = setTimeout(() => cut.abort(), timeoutMs)
    try {
      throwIfAborted(signal)
      const result = await action()
      // A body with no length seems to have ended when its connection is closed from this side.
      either.throwIfAborted()
      return result
    } catch (error) {
      throwIfAborted(signal)
      const problem = cut.signal.aborted ? `silent for ${timeoutMs / 1000} s` : (errnoOf(error) ?? messageOf(error))
      throw new TransientError(`cannot get ${what} from ${host}: ${problem}`)
    } finally {
      clearTimeout(timer)
    }
  }
  let url = new URL(first)
  for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
    const { host } = url
    const headers = {
      'user-agent': 'tensorswap',
      'accept-encoding': 'identity',
      ...(fromByte > 0 && { range: `bytes=${fromByte}-` }),
      ...(token !== undefined && url.origin === origin && { authorization: `Bearer ${token}` }),
    }
    const { body: stream, ...head } = await watched(host, () => httpGet(url, headers, either))
    async function* body(): AsyncGenerator<Uint8Array> {
      const chunks: AsyncIterator<Uint8Array> = stream[Symbol.asyncIterator]()
      try {
        for (;;) {
          const { done, value } = await watched(host, () => chunks.next())
          if (done) return
          yield value
        }
      } finally {
        stream.destroy()
      }
    }
    if (head.status < 300) return { ...head, body: body() }
    stream.destroy()
    const location = head.status < 400 ? head.headers.get('location') : null
    if (location === null || !URL.canParse(location, url.href)) return head
    url = new URL(location, url)
  }
  throw new TensorSwapError('PROTOCOL_ERROR', `the Hub redirects more than ${MAX_REDIRECTS} times for ${what}`)
}

/**
 * Tries again after each `TransientError`. A try that raises `reached` starts the count and the back-off over, and the
 * Hub may name the wait. p-retry can do neither.
 */
export async function retrying<Result>(
  access: RepoAccess,
  action: () => Promise<Result>,
  reached = () => 0,
): Promise<Result> {
  const { signal, tries = TRIES } = access
  for (let failures = 0, furthest = reached(); ; ) {
    try {
      return await action()
    } catch (error) {
      if (!(error instanceof TransientError)) throw error
      failures = reached() > furthest ? 1 : failures + 1
      furthest = Math.max(furthest, reached())
      const waitMs = Math.max(error.afterMs, FIRST_RETRY_MS * 2 ** (failures - 1))
      const wait = `${Math.ceil(waitMs / 1000)} s`
      if (waitMs > MAX_RETRY_AFTER_MS) throw new TransientError(`${error.message}, and asks for a wait of ${wait}`)
      if (failures >= tries) throw error
      if (waitMs >= TELL_OF_WAIT_MS) access.onWarning(`${error.message}; trying again in ${wait}`)
      await sleep(waitMs, undefined, { signal }).catch(() => throwIfAborted(signal))
    }
  }
}
