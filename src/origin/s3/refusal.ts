// Words what an S3 server answered as one of our errors.
import { type ErrorCode, messageOf, TensorSwapError } from '../../errors.js'
import { RateLimitError, TransientError } from '../network/retry.js'
import { SilenceError } from '../network/silence.js'
import type { Settings } from './settings.js'
import { ConnectionError } from './transport.js'

/** The fields that AWS's library gives the error for an answer. */
export interface ServerError {
  name?: string
  Region?: string
  $metadata?: { httpStatusCode?: number; clockSkewCorrected?: boolean }
  $response?: { statusCode?: number; headers?: Record<string, string | undefined> }
}

export interface Subject {
  bucket: string
  /** The object or prefix, as an `s3://` name. */
  name: string
  action: 'list' | 'read'
}

/** An answer that another try would not change. */
export class Refusal extends TensorSwapError {
  readonly status: number

  constructor(code: ErrorCode, message: string, status: number) {
    super(code, message)
    this.status = status
  }
}

export const EXPIRED = /^(ExpiredToken|TokenRefreshRequired)/

export function changed(name: string, how = 'has changed'): TensorSwapError {
  return new TensorSwapError('SOURCE_CHANGED', `${name} ${how} since it was listed; fetch it again`)
}

export function notLikeS3(name: string, problem: string): TensorSwapError {
  const advice = 'check that AWS_ENDPOINT_URL is the address of its S3 API'
  return new TensorSwapError(
    'PROTOCOL_ERROR',
    `the server does not answer as S3 does for ${name}: ${problem}; ${advice}`,
  )
}

function adviceOnDenial(code: string, said: string, { action }: Subject, { isAnonymous, endpoint }: Settings): string {
  if (isAnonymous)
    return 'no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY'
  if (code === 'InvalidAccessKeyId')
    return `the access key is not known there; check it${endpoint ? '' : ', or for a server other than AWS set AWS_ENDPOINT_URL'}`
  if (code === 'SignatureDoesNotMatch') return 'check the secret key, and that no proxy rewrites requests'
  if (EXPIRED.test(code) || code === 'InvalidToken')
    return 'the session token is wrong or has expired; get new credentials'
  if (/kms/i.test(code + said)) return 'the credentials need kms:Decrypt on its key'
  return `check the name, and that the credentials allow ${action === 'list' ? 's3:ListBucket' : 's3:GetObject'}`
}

/** The server's own message and the library's error are left out, since they may repeat a key or a token. */
export function refusalOf(error: unknown, subject: Subject, settings: Settings | undefined): TensorSwapError {
  const { bucket, name, action } = subject
  if (error instanceof ConnectionError)
    return new (error.isSilence ? SilenceError : TransientError)(`cannot ${action} ${name} at ${error.message}`)
  if (error instanceof TensorSwapError) return error
  const { name: given = '', $metadata, $response } = error as ServerError
  const status = $metadata?.httpStatusCode ?? $response?.statusCode
  if (status === undefined || settings === undefined)
    return new TensorSwapError('BAD_ARGUMENT', `cannot ${action} ${name} with these AWS settings: ${messageOf(error)}`)
  const code = /^(?!Unknown|(\w*Error)$)[A-Za-z][\w.]{0,63}$|^InternalError$/.test(given) ? given : ''
  const server = settings.endpoint?.host ?? 'S3'
  const answer = `cannot ${action} ${name}: ${server} answers ${`${status} ${code}`.trim()}`
  const refused = (advice: string): Refusal => new Refusal('REFUSED', `${answer}; ${advice}`, status)
  if (status < 300) return notLikeS3(name, 'its answer cannot be read')
  // The library has set its clock by the server's, so the next try is signed in time.
  if (code === 'RequestTimeTooSkewed' || $metadata?.clockSkewCorrected)
    return new TransientError(`${answer}; check this machine's clock`)
  const afterMs = 1000 * Number($response?.headers?.['retry-after']) || 0
  if (status === 429 || code === 'SlowDown') return new RateLimitError(answer, afterMs)
  if ((status >= 500 && status !== 501) || status === 408 || code === 'RequestTimeout')
    return new TransientError(answer, afterMs)
  if (code === 'NoSuchBucket')
    return new TensorSwapError(
      'NOT_FOUND',
      `${server} has no bucket ${bucket}; check the spelling, and AWS_ENDPOINT_URL`,
    )
  if (status === 404) return new Refusal('NOT_FOUND', `${answer}; check the name, and AWS_ENDPOINT_URL`, status)
  if (status === 412 || status === 416) return changed(name)
  if (code === 'InvalidObjectState')
    return refused('it is archived, so restore it first with `aws s3api restore-object`')
  if (status < 400 || code === 'AuthorizationHeaderMalformed')
    return refused("set AWS_REGION to the bucket's region, and check AWS_ENDPOINT_URL")
  if (status === 407) return refused("check the user name and password in the proxy's address")
  if (status === 401 || status === 403 || /Token/.test(code))
    return refused(adviceOnDenial(code, messageOf(error), subject, settings))
  if (/server.side encryption/i.test(messageOf(error)))
    return refused("it is encrypted with a customer's key, which cannot be given; copy it with another encryption")
  return refused('check the name, and that AWS_ENDPOINT_URL is the address of an S3 API')
}
