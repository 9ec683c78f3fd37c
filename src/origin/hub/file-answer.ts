// Checks an answer for a file against the listing, before any of its bytes is used.
import { grouped, TensorSwapError } from '../../errors.js'
import type { HttpGet } from './http-get.js'
import type { RepoFile } from './repo.js'

/** The bytes of the file that a body holds. */
export interface Span {
  start: number
  end: number
}

export function wrongAnswer({ path }: RepoFile, problem: string): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', `the Hub's answer for ${path} is wrong: ${problem}`)
}

function checkSize(file: RepoFile, text: string | null): void {
  if (text !== null && /^\d+$/.test(text) && Number(text) !== file.size)
    throw wrongAnswer(file, `it gives a size of ${grouped(BigInt(text))} bytes, and the listing ${grouped(file.size)}`)
}

/**
 * Checks what the endpoint says of a file's version. A CDN or a proxy makes up ETags of its own, so a plain one counts
 * only beside the Hub's own header for the commit, and only if it has the form of the listed hash.
 */
export function checkVersion({ status, headers }: HttpGet, file: RepoFile, commit: string): void {
  const servedCommit = headers.get('x-repo-commit') ?? ''
  if (/^[0-9a-f]{40}$/.test(servedCommit) && servedCommit !== commit)
    throw wrongAnswer(file, `it is of commit ${servedCommit}, and the listing of ${commit}`)
  checkSize(file, headers.get('x-linked-size'))
  const etag = headers.get('x-linked-etag') ?? (servedCommit !== '' && status < 300 ? headers.get('etag') : null)
  const served = /^(?:W\/)?"?([0-9a-f]+)"?$/.exec(etag ?? '')?.[1]
  const listed = file.lfsSha256 ?? file.gitOid
  if (served !== undefined && served.length === listed?.length && served !== listed)
    throw wrongAnswer(file, `it gives the hash ${served}, and the listing ${listed}`)
}

export function isPartial({ status, headers }: HttpGet): boolean {
  return status === 206 || headers.get('content-range') !== null
}

/**
 * Says which bytes an answer holds, which must include the one at `wanted`. It returns undefined for a range of a
 * compressed copy of the file, which is of no use.
 */
export function spanOf(answer: HttpGet, file: RepoFile, wanted: number): Span | undefined {
  const { status, headers, isEncoded } = answer
  if (status !== 200 && status !== 206) throw wrongAnswer(file, `it has status ${status}`)
  const length = isEncoded ? null : headers.get('content-length')
  if (!isPartial(answer)) {
    checkSize(file, length)
    return { start: 0, end: file.size }
  }
  const [, first, last, size] = /^bytes[ =](\d+)-(\d+)\/(\d+|\*)$/i.exec(headers.get('content-range') ?? '') ?? []
  if (first === undefined) throw wrongAnswer(file, 'it does not say which range it holds')
  if (isEncoded && Number(size) !== file.size) return undefined
  checkSize(file, size)
  const [start, end] = [Number(first), Number(last) + 1]
  if (start > wanted || end <= wanted || end > file.size)
    throw wrongAnswer(file, `it holds bytes ${first}-${last}, and was asked for those from ${wanted}`)
  if (length !== null && Number(length) !== end - start) throw wrongAnswer(file, 'its length is not that of its range')
  return { start, end }
}
