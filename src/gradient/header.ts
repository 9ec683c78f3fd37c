import { TensorSwapError } from '../errors.js'

export const HEADER_BYTES = 16
/** What a chunk holds at most, unless the caller chooses. */
export const CHUNK_ELEMENTS = 65_536

/** The four little-endian u32 before a chunk's Arrow file. */
export interface ChunkHeader {
  chunkIndex: number
  totalChunks: number
  fileBytes: number
  checksum: number
}

export function writeHeader(header: ChunkHeader, target: Buffer, at: number): void {
  target.writeUInt32LE(header.chunkIndex, at)
  target.writeUInt32LE(header.totalChunks, at + 4)
  target.writeUInt32LE(header.fileBytes, at + 8)
  target.writeUInt32LE(header.checksum, at + 12)
}

export function readHeader(bytes: Buffer, at: number): ChunkHeader {
  return {
    chunkIndex: bytes.readUInt32LE(at),
    totalChunks: bytes.readUInt32LE(at + 4),
    fileBytes: bytes.readUInt32LE(at + 8),
    checksum: bytes.readUInt32LE(at + 12),
  }
}

export function checksumError(chunkName: string, stated: number, found: number): TensorSwapError {
  const [says, has] = [stated, found].map((checksum) => `0x${(checksum >>> 0).toString(16).padStart(8, '0')}`)
  return new TensorSwapError(
    'BAD_CHECKSUM',
    `checksum mismatch in ${chunkName}: it says ${says}, its bytes give ${has}`,
  )
}
