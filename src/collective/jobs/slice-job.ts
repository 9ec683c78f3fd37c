// The arithmetic and checksums of one slice, as plain data, so that this thread or another can carry them out.
import { crc32 } from '../../kernels/crc32.js'
import { quantiseSum, sum } from '../../kernels/floats.js'
import type { Format, Term } from '../../kernels/formats.js'

/** The bytes of a chunk from `start` on, and where its header holds their CRC-32. */
export interface Checksummed {
  bytes: Buffer
  start: number
  checksumAt: number
}

/** The error feedback of an INT8 target. Both arrays hold f32 from byte `at` on. */
export interface Feedback {
  current: Uint8Array | undefined
  /** `current` is divided by this before it is added. */
  divisor: number
  next: Uint8Array
  at: number
}

/** One pass over a segment: `target = (the weighted sum of the terms) / divisor`. */
export interface Pass {
  terms: Term[]
  count: number
  divisor: number
  target: Uint8Array
  at: number
  format: Format
  /** Set if, and only if, the format is INT8. */
  feedback: Feedback | undefined
}

/** Carried out in this order. If a check fails, nothing is written. */
export interface SliceJob {
  checks: Checksummed[]
  passes: Pass[]
  /** The chunk whose checksum is written last. */
  seal: Checksummed | undefined
}

export interface JobOutcome {
  /** The index of the check that failed, and the checksum that its bytes give. */
  damage?: { check: number; found: number }
  /** The indices of the passes that wrote a NaN or an infinity to a float target. */
  nonFinite: number[]
}

/** Carries out jobs elsewhere, in any order. */
export interface JobPool {
  /** Returns a ticket for `cancel`. `done` is called later, and never from within this call. */
  run(job: SliceJob, done: (outcome: JobOutcome) => void): number
  /** Once it returns, these jobs touch no memory, and their `done` is not called. */
  cancel(tickets: number[]): void
}

export function checksumOf({ bytes, start }: Checksummed): number {
  return crc32(bytes, start, bytes.length, 0)
}

/** Returns whether all that it wrote to a float target is finite. */
function runPass({ terms, count, divisor, target, at, format, feedback }: Pass): boolean {
  if (feedback === undefined) return sum(terms, count, divisor, target, at, format)
  quantiseSum(terms, count, divisor, target, at, feedback.current, feedback.divisor, feedback.next, feedback.at)
  return true
}

/** Carries out a job on this thread. Its twin is `RunJob` in `native/job-queue.cc`. */
export function runJob({ checks, passes, seal }: SliceJob): JobOutcome {
  const nonFinite: number[] = []
  for (const [check, chunk] of checks.entries()) {
    const found = checksumOf(chunk)
    if (found !== chunk.bytes.readUInt32LE(chunk.checksumAt)) return { damage: { check, found }, nonFinite }
  }
  for (let index = 0; index < passes.length; index++) if (!runPass(passes[index])) nonFinite.push(index)
  seal?.bytes.writeUInt32LE(checksumOf(seal), seal.checksumAt)
  return { nonFinite }
}
