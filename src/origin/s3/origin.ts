// An S3 bucket as an origin.
import { setMaxListeners } from 'node:events'
import type { IncomingMessage } from 'node:http'
import type { GetObjectOutput } from '@aws-sdk/client-s3'
import pMap from 'p-map'
import { throwIfAborted } from '../../errors.js'
import type { RepoFile } from '../../team/catalog-entry.js'
import type { OriginReader } from '../reader.js'
import { Bucket, type Tries } from './bucket.js'
import { checksumOf } from './checksum.js'
import { bareEtag, commitOf, keyOf, listFiles, type S3File } from './listing.js'
import { parseS3Name } from './name.js'
import { changed, notLikeS3, Refusal, refusalOf } from './refusal.js'
import { chunksOf, connectionError } from './transport.js'

const CHECKSUMS_AT_ONCE = 16

export interface S3Options {
  signal: AbortSignal
  /** How long the server may be silent. */
  timeoutMs: number
  /** Requests go unsigned, and no credential is looked for. */
  isAnonymous?: boolean
  onWarning(message: string): void
}

export interface S3Listing {
  /** 40 hex digits that follow from the paths, sizes and ETags, so every member computes the same. */
  commit: string
  files: RepoFile[]
  /** The server's clock when it answered. */
  answeredAt?: number
  /** The server's address. */
  endpoint: string
}

export interface S3Origin extends OriginReader {
  /** Lists every file under the name. Only those that are wanted get a checksum, or are refused for a bad key. */
  list(
    isWanted: (path: string) => boolean,
    options?: { tries?: number; timeoutMs?: number; signal?: AbortSignal },
  ): Promise<S3Listing>
}

/** Where in the object an answer's body starts. It throws unless the answer is of the listed version. */
function offsetOf(answer: GetObjectOutput, isPartial: boolean, file: RepoFile, name: string): number {
  // Not every server heeds If-Match.
  if ((bareEtag(answer.ETag) ?? file.etag) !== file.etag) throw changed(name)
  if (!isPartial) {
    if (answer.ContentLength === file.size) return 0
    if (answer.ETag === undefined || answer.ContentLength === undefined)
      throw notLikeS3(name, 'its answer is not the object as it is stored')
    throw changed(name)
  }
  const [first, last, size] =
    /^bytes (\d+)-(\d+)\/(\d+|\*)$/
      .exec(answer.ContentRange ?? '')
      ?.slice(1)
      .map(Number) ?? []
  if (first === undefined || (answer.ContentLength ?? last + 1 - first) !== last + 1 - first)
    throw notLikeS3(name, 'its Content-Range is missing, or does not fit its length')
  if (!Number.isNaN(size) && size !== file.size) throw changed(name)
  return first
}

class PrefixReader implements S3Origin {
  readonly name = 'S3'
  ignoresRanges = false
  readonly #options: S3Options
  readonly #bucket: Bucket
  readonly #prefix: string

  constructor(repo: string, options: S3Options) {
    const { bucket, prefix } = parseS3Name(repo)
    this.#options = options
    this.#bucket = new Bucket(bucket, options)
    this.#prefix = prefix
  }

  async list(...[isWanted, options = {}]: Parameters<S3Origin['list']>): Promise<S3Listing> {
    const { tries, timeoutMs = this.#options.timeoutMs, signal: given } = options
    const over = new AbortController()
    const signal = AbortSignal.any([this.#options.signal, over.signal, ...(given ? [given] : [])])
    setMaxListeners(0, signal)
    const request = { ...this.#options, tries, timeoutMs, signal }
    try {
      const { files, hashless, answeredAt } = await listFiles(this.#bucket, this.#prefix, isWanted, request)
      const addChecksum = async (file: S3File): Promise<void> => {
        const checksum = await checksumOf(this.#bucket, keyOf(this.#prefix, file), file, request)
        if (checksum !== undefined) file.checksum = checksum
      }
      const asked = files.filter(({ path, size }) => size > 0 && !hashless.has(path) && isWanted(path))
      await pMap(asked, addChecksum, { concurrency: CHECKSUMS_AT_ONCE })
      return { commit: commitOf(files), files, answeredAt, endpoint: this.#bucket.endpoint }
    } finally {
      over.abort()
    }
  }

  async *read(file: RepoFile, start: number, end: number, signal: AbortSignal): AsyncGenerator<Uint8Array, void> {
    const key = keyOf(this.#prefix, file)
    const name = this.#bucket.nameOf(key)
    const tries = this.#bucket.startTries({ ...this.#options, signal })
    // Many reads may share the signal.
    setMaxListeners(0, signal)
    for (let next = start; next < end; ) {
      const from = next
      let body: IncomingMessage | undefined
      try {
        const answer = await this.#ask(file, from, end, tries)
        let { at } = answer
        body = answer.body
        for await (const chunk of chunksOf(body, tries.silence)) {
          throwIfAborted(signal)
          const part = chunk.subarray(Math.max(0, next - at), Math.max(0, end - at))
          at += chunk.length
          next += part.length
          if (part.length > 0) yield part
          // An answer that ends with the range is taken to its very end, which frees its connection for the next.
          if (at > end) return
        }
        // A server may send less than the range, and is then asked for the rest.
        if (next === from) throw new Error('it sent none of the range')
      } catch (error) {
        const subject = { bucket: this.#bucket.name, name, action: 'read' } as const
        const cut = body && refusalOf(connectionError(new URL(this.#bucket.endpoint).host, error), subject, undefined)
        throwIfAborted(signal)
        if (next < end) await tries.after(cut ?? error, next - from)
      }
    }
  }

  close(): void {
    this.#bucket.closeIdle()
  }

  /** Makes one try. `at` is where in the object the body starts, which is never after `start`. */
  async #ask(file: RepoFile, start: number, end: number, tries: Tries): Promise<{ body: IncomingMessage; at: number }> {
    const key = keyOf(this.#prefix, file)
    const name = this.#bucket.nameOf(key)
    const input = { Bucket: this.#bucket.name, Key: key, IfMatch: `"${file.etag}"`, Range: `bytes=${start}-${end - 1}` }
    const answer = await this.#bucket
      .sendOnce('read', key, tries, (client, sdk, options) => client.send(new sdk.GetObjectCommand(input), options))
      .catch((error) => {
        throw error instanceof Refusal && error.status === 404 ? changed(name, 'has been deleted') : error
      })
    const body = answer.Body as IncomingMessage
    const isPartial = answer.$metadata.httpStatusCode === 206
    try {
      const at = offsetOf(answer, isPartial, file, name)
      if (at > start) throw notLikeS3(name, 'it sends another range than was asked for')
      // A server may answer 200 to a range that is the whole file.
      if (!isPartial && end - start < file.size) this.ignoresRanges = true
      return { body, at }
    } catch (error) {
      body.destroy()
      throw error
    }
  }
}

/** Sends nothing, and loads AWS's library only at the first request. */
export async function openS3(repo: string, options: S3Options): Promise<S3Origin> {
  return new PrefixReader(repo, options)
}
