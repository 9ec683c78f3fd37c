// What the publisher's pass tells whoever sends a version's deltas before its root is known.
import type { Manifest } from '../../dag/manifest.js'
import type { VersionRecord } from '../record.js'

/** Some blocks of a new version, back to back in one file, and how they differ from the previous version's. */
export interface PassedBlocks {
  file: string
  /** That of the whole file. */
  size: number
  offset: number
  lengths: Uint32Array
  digests: Uint8Array
  /** The previous version's block in the same place of the same tensor, or -1. */
  baseBlocks: Int32Array
  /** 0 for a block that has no delta, and `EMPTY_DELTA_BYTES` for one that is unchanged. */
  deltaLengths: Uint32Array
  /** End to end. The listener may keep them. */
  deltas: Uint8Array
}

export interface PassStart {
  base: { record: VersionRecord; manifest: Manifest }
  files: { name: string; size: number }[]
}

export interface PassListener {
  /** While this is false, blocks are only hashed, and the previous version is not read. */
  readonly wantsDeltas: boolean
  /** Is given every block of every file, in order. The pass waits for a promise, which must not reject. */
  blocks(blocks: PassedBlocks): void | Promise<void>
  /** The version is stored and served, and is announced next. */
  finish(record: VersionRecord, manifest: Manifest): void
  abort(): void
}
