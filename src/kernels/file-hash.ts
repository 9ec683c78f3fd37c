// The hashes that origins give for whole files.
import { createHash } from 'node:crypto'

/** A hash of a file's contents. It is plain data, because it goes to worker threads and to other members of a team. */
export interface FileHash {
  algorithm: 'sha256' | 'git-sha1'
  /** In lower-case hex. */
  value: string
}

/** Takes a file's bytes in order. */
export interface FileHasher {
  update(bytes: Uint8Array): void
  /** Call it once, after the last byte. */
  matches(): boolean
}

export function createFileHasher({ algorithm, value }: FileHash, size: number): FileHasher {
  const hash = algorithm === 'git-sha1' ? createHash('sha1').update(`blob ${size}\0`) : createHash(algorithm)
  return { update: (bytes) => void hash.update(bytes), matches: () => hash.digest('hex') === value }
}

/** Whether another member's word is a hash that `createFileHasher` takes. */
export function isFileHash(value: unknown): value is FileHash {
  const { algorithm, value: digits } = (value ?? {}) as Partial<FileHash>
  const length = algorithm === 'sha256' ? 64 : algorithm === 'git-sha1' ? 40 : undefined
  return typeof digits === 'string' && digits.length === length && /^[0-9a-f]*$/.test(digits)
}
