// An S3 bucket as an origin.
import { TensorSwapError } from '../../errors.js'
import type { RepoFile } from '../hub/repo.js'
import type { OriginReader } from '../reader.js'

export interface S3Options {
  signal: AbortSignal
  /** How long the server may be silent. */
  timeoutMs: number
  onWarning(message: string): void
}

export interface S3Listing {
  /** 40 hex digits that follow from the paths, sizes and ETags, so every member computes the same. */
  commit: string
  files: RepoFile[]
  /** The server's clock when it answered. */
  answeredAt?: number
}

export interface S3Origin extends OriginReader {
  /** Lists every file under the name. Only those that are wanted get a checksum, or are refused for a bad key. */
  list(
    isWanted: (path: string) => boolean,
    options?: { tries?: number; timeoutMs?: number; signal?: AbortSignal },
  ): Promise<S3Listing>
}

/** Sends nothing, and loads AWS's library only at the first request. */
export async function openS3(repo: string, _options: S3Options): Promise<S3Origin> {
  throw new TensorSwapError('UNSUPPORTED_FORMAT', `${repo} cannot be read by this build`)
}
