// The hashes that origins give for whole files.
import { createHash } from 'node:crypto'
import { crc32 } from './crc32.js'
import { type CrcKernel, updateCrc32c, updateCrc64Nvme } from './object-crc.js'

const DIGEST_BYTES = { sha256: 32, 'git-sha1': 20, sha1: 20, md5: 16, crc64nvme: 8, crc32c: 4, crc32: 4 }
/** S3 takes no part below 5 MiB, but for the last. Tiny parts would make hashing very slow. */
const MIN_PART_BYTES = 2 ** 20

/** A hash of a file's contents. It is plain data, because it goes to worker threads and to other members of a team. */
export interface FileHash {
  algorithm: keyof typeof DIGEST_BYTES
  /** In lower-case hex. */
  value: string
  /** Set if `value` is the hash of the hashes of the file's parts, each of this size but for a shorter last one. */
  partBytes?: number
}

/** Takes a file's bytes in order. */
export interface FileHasher {
  update(bytes: Uint8Array): void
  /** Call it once, after the last byte. */
  matches(): boolean
}

interface Digester {
  update(bytes: Uint8Array): unknown
  digest(): Buffer
}

function crcDigester(kernel: CrcKernel, digestBytes: number): Digester {
  const register = Uint32Array.of(~0, digestBytes === 8 ? ~0 : 0)
  return {
    update: (bytes) => kernel(register, bytes),
    digest: () => bigEndian(~register[1], ~register[0]).subarray(-digestBytes),
  }
}

function bigEndian(...words: number[]): Buffer {
  const bytes = Buffer.alloc(4 * words.length)
  for (const [index, word] of words.entries()) bytes.writeUInt32BE(word >>> 0, 4 * index)
  return bytes
}

function digesterOf(algorithm: FileHash['algorithm'], size: number): Digester {
  if (algorithm === 'git-sha1') return createHash('sha1').update(`blob ${size}\0`)
  if (algorithm === 'crc32c') return crcDigester(updateCrc32c, 4)
  if (algorithm === 'crc64nvme') return crcDigester(updateCrc64Nvme, 8)
  if (algorithm !== 'crc32') return createHash(algorithm)
  let crc = 0
  return {
    update(bytes) {
      crc = crc32(bytes, 0, bytes.length, crc)
    },
    digest: () => bigEndian(crc),
  }
}

function inParts(start: () => Digester, partBytes: number): Digester {
  const whole = start()
  let [part, room] = [start(), partBytes]
  return {
    update(bytes) {
      for (let at = 0; at < bytes.length; ) {
        if (room === 0) {
          whole.update(part.digest())
          part = start()
          room = partBytes
        }
        const piece = bytes.subarray(at, at + room)
        part.update(piece)
        at += piece.length
        room -= piece.length
      }
    },
    digest() {
      whole.update(part.digest())
      return whole.digest()
    },
  }
}

export function createFileHasher({ algorithm, value, partBytes }: FileHash, size: number): FileHasher {
  const start = (): Digester => digesterOf(algorithm, size)
  const hash = partBytes === undefined ? start() : inParts(start, partBytes)
  return { update: (bytes) => void hash.update(bytes), matches: () => hash.digest().toString('hex') === value }
}

/** Whether a value that came from a server or another member is a hash that `createFileHasher` takes. */
export function isFileHash(hash: unknown): hash is FileHash {
  const { algorithm, value, partBytes = MIN_PART_BYTES } = (hash ?? {}) as Partial<FileHash>
  if (typeof algorithm !== 'string' || !Object.hasOwn(DIGEST_BYTES, algorithm)) return false
  if (!Number.isSafeInteger(partBytes) || partBytes < MIN_PART_BYTES) return false
  return typeof value === 'string' && value.length === 2 * DIGEST_BYTES[algorithm] && /^[0-9a-f]*$/.test(value)
}
