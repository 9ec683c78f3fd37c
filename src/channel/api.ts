// The public types of channels.
import type { CallOptions } from '../model/api.js'

export interface PublishOptions extends CallOptions {
  /** Signed with the version. At most 64 KiB as JSON. */
  metadata?: Readonly<Record<string, string>> | undefined
  /** How many versions to go on serving. Default: 2. */
  keep?: number | undefined
  /** A key from `tensorswap keygen`. With the name, it gives the same channel from any machine. */
  keyFile?: string | undefined
  /** It must be above every earlier one. Default: the highest that is known, plus one. */
  number?: number | undefined
}

export interface Published {
  ticket: string
  version: number
  root: string
}

export interface FollowOptions extends CallOptions {
  /** Where versions are kept, with the link `current` at the newest. Default: under the home. */
  dir?: string | undefined
  /** How many whole versions stay on disk, beside the one in use. Default: 2. */
  keep?: number | undefined
  /**
   * Replace files in `dir` that TensorSwap did not write, where `current` or a version's own files belong. Without it,
   * such a file is a `WOULD_OVERWRITE` error.
   */
  overwrite?: boolean | undefined
}

export interface Version {
  version: number
  root: string
  metadata: Record<string, string>
  /** A folder, which stays until the follower has handed over a later version. */
  path: string
  bytes: number
  /** Block bytes that came from peers for it. */
  wireBytes: number
}

/** Yields the newest whole version that it has not yet handed over. Leaving the loop closes it. */
export interface Following extends AsyncIterableIterator<Version> {
  /** The same without waiting: undefined if there is none. */
  poll(): Version | undefined
  close(): Promise<void>
  /** The same as `close`, for `await using`. */
  [Symbol.asyncDispose](): Promise<void>
}
