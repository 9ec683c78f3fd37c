const BITS = {
  BOOL: 8,
  U8: 8,
  I8: 8,
  U16: 16,
  I16: 16,
  U32: 32,
  I32: 32,
  U64: 64,
  I64: 64,
  F4: 4,
  F6_E2M3: 6,
  F6_E3M2: 6,
  F8_E5M2: 8,
  F8_E4M3: 8,
  F8_E8M0: 8,
  F8_E4M3FNUZ: 8,
  F8_E5M2FNUZ: 8,
  F16: 16,
  BF16: 16,
  F32: 32,
  F64: 64,
  C64: 64,
} as const

/** The dtypes of safetensors 0.8. A file may have a newer one, which comes under its own name. */
export type Dtype = keyof typeof BITS

const BITS_BY_NAME = new Map<string, number>(Object.entries(BITS))

/** The width of one element, or undefined for a dtype that safetensors 0.8 does not have. */
export function dtypeBits(dtype: string): number | undefined {
  return BITS_BY_NAME.get(dtype)
}
