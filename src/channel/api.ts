// The public types of channels.
import type { CallOptions, FileFilter } from '../model/api.js'

/** The options of `peer.publish`. */
export interface PublishOptions extends CallOptions, FileFilter {
  /** Strings and numbers that are signed with the version and reach its followers. At most 64 KiB as JSON. */
  metadata?: Readonly<Record<string, string | number>> | undefined
  /** How many of the latest versions to go on serving. Default: 2. */
  keep?: number | undefined
  /**
   * A key from `tensorswap keygen`. The same key and name give the same channel on any machine. Default: a key in the
   * home.
   */
  keyFile?: string | undefined
  /** The version's number, which must be above every earlier one. Default: the highest that is known, plus one. */
  number?: number | undefined
}

/** A version that has been published. */
export interface Published {
  /** The channel's ticket, which is the same for all its versions. */
  ticket: string
  /** The version's number. */
  version: number
  /** The CID that names the version's contents. */
  root: string
}

/** The options of `peer.follow`. */
export interface FollowOptions extends CallOptions {
  /** The folder that keeps the versions. Its link `current` points to the newest. Default: a folder under the home. */
  dir?: string | undefined
  /** How many whole versions stay on disk, in addition to the one in use. Default: 2. */
  keep?: number | undefined
  /**
   * Replace files in `dir` that TensorSwap did not write, where `current` or a version's own files belong. Without it,
   * such a file is a `WOULD_OVERWRITE` error.
   */
  overwrite?: boolean | undefined
}

/** A version of a channel that is whole and verified on this machine. `Metadata` is the type of what its publisher gives. */
export interface Version<Metadata = Record<string, string>> {
  /** The version's number. */
  version: number
  /** The CID that names the version's contents. */
  root: string
  /** The strings and numbers that the publisher gave it. */
  metadata: Metadata
  /** The folder with the version's files. It stays until the follower has returned a later version. */
  path: string
  /** The size of those files. */
  bytes: number
  /** The block bytes that came from peers for this version. */
  wireBytes: number
}

/**
 * A channel that is being followed. A `for await` loop gets the newest whole version each time, so a slow loop skips
 * versions. Leaving the loop closes it.
 */
export interface Following<Metadata = Record<string, string>> extends AsyncIterableIterator<Version<Metadata>> {
  /**
   * Returns the newest whole version without waiting, or undefined if there is none that has not been returned yet.
   *
   * @example
   * ```ts
   * const following = peer.follow(ticket)
   * setInterval(() => console.log(following.poll()?.path ?? 'nothing new'), 1000)
   * ```
   */
  poll(): Version<Metadata> | undefined
  /**
   * Tells the publisher that this version is now in use here, which a trainer may be waiting for.
   *
   * @example
   * ```ts
   * const following = peer.follow(ticket)
   * for await (const { version, path } of following) {
   *   console.log(`loading ${path}`)
   *   following.markApplied(version)
   * }
   * ```
   */
  markApplied(version: number): void
  /**
   * Stops following, and ends a loop that is waiting. The versions stay on disk.
   *
   * @example
   * ```ts
   * const following = peer.follow(ticket)
   * process.once('SIGTERM', () => following.close())
   * for await (const { path } of following) console.log(path)
   * ```
   */
  close(): Promise<void>
  /** The same as `close`, for `await using`. */
  [Symbol.asyncDispose](): Promise<void>
}
