// Sends one file, or a range of it, to one client. No response is completed before its file's hash has matched.
import type { IncomingMessage, OutgoingHttpHeaders } from 'node:http'
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises'
import type { MirrorCounts, MirrorResult } from '../daemon/mirror-counts.js'
import type { Pulls } from '../daemon/pulls/pulls.js'
import { asTensorSwapError, throwIfAborted } from '../errors.js'
import type { Backend } from '../peer/backend/backend.js'
import type { FoundRepo, OpenFile, RepoFile } from '../peer/backend/catalog.js'
import { canStartAgain } from './client-traits.js'
import { askAgain } from './refusal.js'
import type { Reply } from './reply.js'
import { isOpenEnded, rangeOf } from './request.js'
import type { UncheckedFiles } from './unchecked-files.js'

/** A file of up to this size is checked before any of it is sent. It comes in one block, so streaming gains nothing. */
const SMALL_FILE_BYTES = 2 ** 20
/** After a failure that may pass, the file is opened again, which may find another source. */
const TRIES_WITHOUT_PROGRESS = 2
/** A fetch that has failed takes a moment to end, and a file that was opened before that would fail with it. */
const REOPEN_AFTER_MS = 500

/** What all the downloads of a mirror share. */
export interface DownloadResources {
  pulls: Pick<Pulls, 'open'>
  peer: Pick<Backend, 'writeRange'>
  unchecked: UncheckedFiles
  counts: MirrorCounts
}

async function hasResolved(promise: Promise<void>): Promise<boolean> {
  return Promise.race([promise.then(() => true), nextTurn(false)])
}

function unlessAborted(work: Promise<void>, signal: AbortSignal): Promise<void> {
  throwIfAborted(signal)
  const { promise, resolve, reject } = Promise.withResolvers<void>()
  const abort = (): void => reject(signal.reason)
  signal.addEventListener('abort', abort)
  work.then(resolve, reject)
  return promise.finally(() => signal.removeEventListener('abort', abort))
}

export class Download {
  readonly status: 200 | 206
  readonly headers: OutgoingHttpHeaders
  /** Where the file came from. It is undefined until the file has been opened. */
  result: MirrorResult | undefined
  readonly #resources: DownloadResources
  readonly #reply: Reply
  readonly #found: FoundRepo
  readonly #file: RepoFile
  readonly #hash: string
  readonly #start: number
  readonly #end: number
  /** Whether this client, if it is cut off, will resume in a way that lets the mirror start it again. */
  readonly #isRestartable: boolean
  /** The next byte to write. */
  #offset: number
  /** Whether the client has been sent bytes that have not proved right. */
  #hasUnproven = false
  #countedBytes = 0

  constructor(resources: DownloadResources, request: IncomingMessage, reply: Reply, found: FoundRepo, file: RepoFile) {
    this.#resources = resources
    this.#reply = reply
    this.#found = found
    this.#file = file
    this.#hash = `${file.lfsSha256 ?? file.gitOid}`
    this.#isRestartable = isOpenEnded(request) && canStartAgain(request)
    const etag = `"${this.#hash}"`
    const isDoubtful = resources.unchecked.isDoubtful(this.#hash)
    // A 200 to its Range makes Python start again. llama.cpp does so only if HEAD says that there are no ranges.
    const range = isDoubtful && this.#isRestartable ? undefined : rangeOf(request, file.size, etag)
    const [start, end] = range ?? [0, file.size]
    this.#start = this.#offset = start
    this.#end = end
    this.status = range === undefined ? 200 : 206
    this.headers = {
      'x-repo-commit': found.commit,
      'content-type': 'application/octet-stream',
      'content-length': end - start,
      'accept-ranges': isDoubtful ? 'none' : 'bytes',
      etag,
    }
    if (range !== undefined) this.headers['content-range'] = `bytes ${start}-${end - 1}/${file.size}`
    // The JavaScript client learns a size from this header alone, and an empty file has no range to give.
    else if (file.size === 0) this.headers['content-range'] = 'bytes */0'
  }

  async send(signal: AbortSignal): Promise<void> {
    const { counts, unchecked } = this.#resources
    this.#reply.prepare(this.status, this.headers)
    counts.downloads++
    try {
      await this.#writeAll(signal)
      if (this.#isRestartable && this.#start > 0) {
        // What the client already has may have come from a fetch whose check has yet to end.
        await unlessAborted(unchecked.settled(this.#hash), signal)
        if (unchecked.isDoubtful(this.#hash)) throw askAgain(`${this.#file.path} must be downloaded from its start`)
      }
      this.#reply.end()
    } finally {
      counts.downloads--
      this.#countBytes()
    }
  }

  async #writeAll(signal: AbortSignal): Promise<void> {
    for (let failures = 0; ; ) {
      const opened = await this.#resources.pulls.open(this.#found, this.#file.path, signal)
      const sentBefore = this.#reply.sentBytes
      try {
        this.#countFile(opened)
        return await this.#writeFrom(opened, signal)
      } catch (thrown) {
        const { code, retryable } = asTensorSwapError(thrown)
        // A few bytes may be the trickle, which is no progress.
        failures = this.#reply.sentBytes - sentBefore > SMALL_FILE_BYTES ? 1 : failures + 1
        const mayPass = retryable || code === 'BAD_CHECKSUM' || code === 'CLOSED'
        if (signal.aborted || !mayPass || failures >= TRIES_WITHOUT_PROGRESS) throw thrown
        if (this.#reply.sentBytes === 0) this.#rewind()
        // Another fetch's check would say nothing about the bytes that this one gave.
        else if (this.#hasUnproven) await unlessAborted(opened.checked, signal)
        this.#hasUnproven = false
      } finally {
        opened.release()
      }
      await sleep(REOPEN_AFTER_MS, undefined, { signal })
    }
  }

  async #writeFrom({ model, path, checked }: OpenFile, signal: AbortSignal): Promise<void> {
    const { peer, unchecked } = this.#resources
    const isChecked = await hasResolved(checked)
    // A doubtful file is not streamed again, or Python would start it over for as long as the Hub sends it wrong.
    const isStreamed =
      !isChecked && this.#isRestartable && this.#file.size > SMALL_FILE_BYTES && !unchecked.isDoubtful(this.#hash)
    if (!isChecked && !isStreamed) {
      // The JavaScript client asks for the first byte to learn the size, and reads only the head.
      if (this.status === 206 && this.#end === 1) this.#reply.sendHead()
      await unlessAborted(checked, signal)
    }
    const over = new AbortController()
    const stop = (): void => over.abort()
    signal.addEventListener('abort', stop)
    let noted: Promise<void> | undefined
    const writeChecked = (bytes: Uint8Array, done: () => void): void => this.#write(bytes, done)
    const writeUnchecked = (bytes: Uint8Array, done: () => void): void => {
      // If the note cannot be stored, as on a full disk, the bytes wait for their check.
      noted ??= unchecked.note(this.#hash, checked).catch(() => checked)
      noted.then(() => {
        if (over.signal.aborted) return
        this.#hasUnproven = true
        this.#write(bytes, done)
      }, stop)
    }
    try {
      throwIfAborted(signal)
      const range: [number, number] = [this.#offset, this.#end]
      const write = isStreamed ? writeUnchecked : writeChecked
      const written = peer.writeRange(model, { path, range, client: { write }, signal: over.signal })
      await Promise.all([unlessAborted(checked, signal), written])
    } finally {
      signal.removeEventListener('abort', stop)
      stop()
    }
  }

  #write(bytes: Uint8Array, done: () => void): void {
    this.#offset += bytes.length
    this.#reply.write(bytes, done)
    this.#countBytes()
  }

  #rewind(): void {
    this.#reply.rewind()
    this.#offset = this.#start
  }

  #countFile({ source }: OpenFile): void {
    if (this.result !== undefined) return
    this.result = source === 'here' ? 'hit' : source
    this.#resources.counts.files[this.result]++
  }

  #countBytes(): void {
    if (this.result === undefined) return
    this.#resources.counts.sentBytes[this.result] += this.#reply.sentBytes - this.#countedBytes
    this.#countedBytes = this.#reply.sentBytes
  }
}
