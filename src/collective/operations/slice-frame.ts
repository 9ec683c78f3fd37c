// A slice's chunk in a frame: the envelope, the chunk's header, then its Arrow file.
import { grouped, TensorSwapError } from '../../errors.js'
import { readValues } from '../../gradient/arrow-file.js'
import { hasFraming, writeFraming } from '../../gradient/framing.js'
import { checksumError, HEADER_BYTES, readHeader, writeHeader } from '../../gradient/header.js'
import { ENVELOPE_BYTES } from '../frame.js'
import { type Checksummed, checksumOf } from '../jobs/slice-job.js'
import type { Slice } from './plan.js'

const FILE_AT = ENVELOPE_BYTES + HEADER_BYTES
/** The checksum is the last word of the header. */
const CHECKSUM_AT = FILE_AT - 4

/** A chunk's values start at `at` in `bytes`. */
export interface Values {
  bytes: Buffer
  at: number
}

export function frameBytesOf({ framing }: Slice): number {
  return FILE_AT + framing.fileBytes
}

function valuesIn(bytes: Buffer, { framing }: Slice): Values {
  return { bytes, at: FILE_AT + framing.head.length }
}

export function checksummed(bytes: Buffer): Checksummed {
  return { bytes, start: FILE_AT, checksumAt: CHECKSUM_AT }
}

/** Writes all of a chunk but its values and its checksum, which a job fills in. */
export function frameChunk(bytes: Buffer, plan: Slice[], slice: number): Values {
  const { framing } = plan[slice]
  writeFraming(framing, bytes, FILE_AT)
  const header = { chunkIndex: slice, totalChunks: plan.length, fileBytes: framing.fileBytes, checksum: 0 }
  writeHeader(header, bytes, ENVELOPE_BYTES)
  return valuesIn(bytes, plan[slice])
}

function nameOf(slice: number, rank: number): string {
  return `chunk ${slice} from rank ${rank}`
}

/** The error for a chunk whose bytes give the checksum `found`, which is not the one that it states. */
export function damageError(bytes: Buffer, slice: number, rank: number, found: number): TensorSwapError {
  return checksumError(nameOf(slice, rank), bytes.readUInt32LE(CHECKSUM_AT), found)
}

/** Checks a chunk that `rank` sent, and finds its values. With `defersChecksum`, a job must check that before their use. */
export function unseal(bytes: Buffer, plan: Slice[], slice: number, rank: number, defersChecksum = false): Values {
  const name = () => nameOf(slice, rank)
  const bad = (problem: string) => new TensorSwapError('BAD_CHUNK', `${name()} ${problem}`)
  if (bytes.length < FILE_AT) throw bad('is shorter than its header')
  const { chunkIndex, totalChunks, fileBytes, checksum } = readHeader(bytes, ENVELOPE_BYTES)
  if (fileBytes !== bytes.length - FILE_AT) {
    throw bad(`has ${grouped(bytes.length - FILE_AT)} bytes, but its header says ${grouped(fileBytes)}`)
  }
  if (chunkIndex !== slice || totalChunks !== plan.length) {
    throw bad(`says that it is chunk ${chunkIndex} of ${totalChunks}, in a round of ${plan.length}`)
  }
  const { framing } = plan[slice]
  const isFamiliar = hasFraming(framing, bytes, FILE_AT)
  if (!isFamiliar || !defersChecksum) {
    const found = checksumOf(checksummed(bytes))
    if (found !== checksum) throw damageError(bytes, slice, rank, found)
  }
  if (isFamiliar) return valuesIn(bytes, plan[slice])
  // Another release may lay out the same metadata differently.
  const batches = readValues(bytes.subarray(FILE_AT), framing.dtype, name())
  if (batches.length !== 1) throw bad(`has ${batches.length} record batches, not one`)
  const [{ length, byteOffset }] = batches
  if (length !== framing.valueBytes) {
    throw bad(`has ${grouped(length)} bytes of values, not ${grouped(framing.valueBytes)}`)
  }
  return { bytes, at: byteOffset - bytes.byteOffset }
}
