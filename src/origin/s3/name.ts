import { TensorSwapError } from '../../errors.js'
import { cleanValue } from '../../store/saved-text.js'

/** Wider than AWS's rule for new buckets, because old buckets and other servers have capitals and underscores. */
const BUCKET = /^[A-Za-z0-9][\w.-]{0,254}$/
/** S3's own limit. */
const MAX_KEY_BYTES = 1024

export interface S3Name {
  bucket: string
  /** A folder without its last slash, or one object's key. It is empty for the whole bucket. */
  prefix: string
}

/** Takes off only what surrounds a pasted name, since a key may hold spaces and invisible characters. */
function unwrapped(text: string): string {
  return cleanValue(text.replace(/^[\s\p{Cf}]+/u, '')).replace(/^<(.*)>$/s, '$1')
}

export function isS3Name(text: unknown): boolean {
  return typeof text === 'string' && /^s3:/i.test(unwrapped(text))
}

/** The key is taken as it is written, as `aws s3` takes it: `%20` is not a space, and `*` is no glob. */
export function parseS3Name(text: string): S3Name {
  const name = unwrapped(text)
  const bad = (problem: string): TensorSwapError => new TensorSwapError('BAD_ARGUMENT', problem)
  const [, bucket = '', key = ''] = /^s3:\/\/([^/]*)(?:\/(.*))?$/is.exec(name) ?? []
  // A secret key may hold slashes, so a login is looked for in the whole name, which is then not repeated.
  if (/^s3:\/\/[^/]*:.*@/is.test(name))
    throw bad('an s3:// name takes no login; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead')
  if (/\p{Cc}|\p{Cs}/u.test(name)) throw bad(`${JSON.stringify(name)} has a control character in it`)
  if (!BUCKET.test(bucket)) {
    const advice = bucket.includes(':') ? "; a server's address goes in AWS_ENDPOINT_URL" : ''
    throw bad(`${name} is not of the form s3://bucket/prefix${advice}`)
  }
  const prefix = key.replace(/\/$/, '')
  // Servers and proxies may resolve dots in a path, and would then answer for another key.
  if (prefix.split('/').some((part) => part === '.' || part === '..') || /^\/$|\/\/$/.test(key))
    throw bad(`${name} has a folder named . or .., or ends in //; write the prefix as the bucket's keys have it`)
  if (Buffer.byteLength(prefix) > MAX_KEY_BYTES) throw bad(`${name} is longer than any key can be`)
  return { bucket, prefix }
}

/** The one spelling of a name, which parses back to the same bucket and prefix. */
export function formatS3Name({ bucket, prefix }: S3Name): string {
  // A space at the very end would be taken for part of the paste.
  return prefix === '' ? `s3://${bucket}` : `s3://${bucket}/${prefix}${/\s$/.test(prefix) ? '/' : ''}`
}
