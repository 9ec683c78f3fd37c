/** How values lie in bytes. The numbers are those of `native/floats.h`. */
export const FORMATS = { F32: 0, F16: 1, BF16: 2, INT8: 3 } as const

export type FormatName = keyof typeof FORMATS
export type Format = (typeof FORMATS)[FormatName]
export type FloatDtype = Exclude<FormatName, 'INT8'>

/** An INT8 block is an f32 scale and then this many codes. A short one is filled with zeros. */
export const BLOCK_ELEMENTS = 256
export const INT8_BLOCK_BYTES = 4 + BLOCK_ELEMENTS

export function bytesOf(format: Format, count: number): number {
  if (format === FORMATS.INT8) return Math.ceil(count / BLOCK_ELEMENTS) * INT8_BLOCK_BYTES
  return count * (format === FORMATS.F32 ? 4 : 2)
}

/** One addend of a sum: `weight` times each value that `bytes` holds from `at` on. */
export interface Term {
  bytes: Uint8Array
  at: number
  format: Format
  weight: number
}

/**
 * Arithmetic is in f32, rounded to nearest even after every step, and terms are added in their order. Each offset is in
 * bytes and needs no alignment; it spares the caller a view for every call. An output may be the very bytes of an input
 * of its format, but may not overlap one in any other way.
 */
export interface FloatKernels {
  /** Writes the sum of `terms` over `divisor`, with every NaN the same. Returns whether all that it wrote is finite. */
  sum(
    terms: Term[],
    count: number,
    divisor: number,
    target: Uint8Array,
    targetAt: number,
    targetFormat: Format,
  ): boolean
  /**
   * Writes `(the sum of terms + residual / residualDivisor) / divisor` as INT8, and to `nextResidual` what the rounding
   * lost, before the division. Both residuals hold f32 from `residualAt` on.
   */
  quantiseSum(
    terms: Term[],
    count: number,
    divisor: number,
    target: Uint8Array,
    targetAt: number,
    residual: Uint8Array | undefined,
    residualDivisor: number,
    nextResidual: Uint8Array,
    residualAt: number,
  ): void
}
