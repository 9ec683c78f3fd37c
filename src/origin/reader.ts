// What a fetch needs of an origin, once a name has been resolved to one version of its files.
import type { RepoFile } from './hub/repo.js'

/** Reads byte ranges of the files of one listing. Many reads may run at once, each on a connection of its own. */
export interface OriginReader {
  /** What messages call the origin, such as `the Hub`. */
  readonly name: string
  /** Set once the origin has answered a request for a range with the whole file. Each read then costs all that precedes it. */
  readonly ignoresRanges: boolean
  /**
   * Yields exactly the bytes from `start` up to `end`, in order and at the listed version. A cut or a stall is retried from
   * the next byte, so an error is final. It is `SOURCE_CHANGED` if the origin no longer has that version. The signal, or
   * leaving the loop, ends the request. The caller must copy a chunk before it takes the next.
   */
  read(file: RepoFile, start: number, end: number, signal: AbortSignal): AsyncGenerator<Uint8Array, void>
  /** Closes the idle connections. */
  close(): void
}
