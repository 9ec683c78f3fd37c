// A slice's chunk in a frame: the envelope, the chunk's header, then its Arrow file.
import { grouped, TensorSwapError } from '../errors.js'
import { readValues } from '../gradient/arrow-file.js'
import { hasFraming, writeFraming } from '../gradient/framing.js'
import { checksumError, HEADER_BYTES, readHeader, writeHeader } from '../gradient/header.js'
import { crc32 } from '../kernels/crc32.js'
import { ENVELOPE_BYTES } from './frame.js'
import type { Slice } from './plan.js'

const FILE_AT = ENVELOPE_BYTES + HEADER_BYTES

/** A chunk's values start at `at` in `bytes`. */
export interface Values {
  bytes: Buffer
  at: number
}

export function frameBytesOf({ framing }: Slice): number {
  return FILE_AT + framing.fileBytes
}

export function valuesIn(bytes: Buffer, { framing }: Slice): Values {
  return { bytes, at: FILE_AT + framing.head.length }
}

/** Completes a chunk whose values are written. */
export function seal(bytes: Buffer, plan: Slice[], slice: number): void {
  const { framing } = plan[slice]
  writeFraming(framing, bytes, FILE_AT)
  const checksum = crc32(bytes, FILE_AT, bytes.length, 0)
  const header = { chunkIndex: slice, totalChunks: plan.length, fileBytes: framing.fileBytes, checksum }
  writeHeader(header, bytes, ENVELOPE_BYTES)
}

/** Checks all of a chunk that `rank` sent, and finds its values. */
export function unseal(bytes: Buffer, plan: Slice[], slice: number, rank: number): Values {
  const name = () => `chunk ${slice} from rank ${rank}`
  const bad = (problem: string) => new TensorSwapError('BAD_CHUNK', `${name()} ${problem}`)
  if (bytes.length < FILE_AT) throw bad('is shorter than its header')
  const { chunkIndex, totalChunks, fileBytes, checksum } = readHeader(bytes, ENVELOPE_BYTES)
  if (fileBytes !== bytes.length - FILE_AT) {
    throw bad(`has ${grouped(bytes.length - FILE_AT)} bytes, but its header says ${grouped(fileBytes)}`)
  }
  if (chunkIndex !== slice || totalChunks !== plan.length) {
    throw bad(`says that it is chunk ${chunkIndex} of ${totalChunks}, in a round of ${plan.length}`)
  }
  const found = crc32(bytes, FILE_AT, bytes.length, 0)
  if (found !== checksum) throw checksumError(name(), checksum, found)

  const { framing } = plan[slice]
  if (hasFraming(framing, bytes, FILE_AT)) return valuesIn(bytes, plan[slice])
  // Another release may lay out the same metadata differently.
  const batches = readValues(bytes.subarray(FILE_AT), framing.dtype, name())
  if (batches.length !== 1) throw bad(`has ${batches.length} record batches, not one`)
  const [{ length, byteOffset }] = batches
  if (length !== framing.valueBytes) {
    throw bad(`has ${grouped(length)} bytes of values, not ${grouped(framing.valueBytes)}`)
  }
  return { bytes, at: byteOffset - bytes.byteOffset }
}
