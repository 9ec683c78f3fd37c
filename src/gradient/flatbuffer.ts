// The `flatbuffers` builder packs its fields and leaves out zeros, so its bytes differ from those of the chunk format,
// and their length depends on the numbers. framing.ts recognises our chunks by their fixed layout.

/** An integer, boolean or enum of any width; a string; a table; or a vector of tables or of structs of i64. */
type Value = number | string | { table: Table } | { tables: Table[] } | { structs: number[][] }

/** The fields in the order of their ids, with gaps for those left out. */
export type Table = (Value | undefined)[]

const MAX_BYTES = 1024

/**
 * A small FlatBuffer, whose length is a multiple of 8. Every field gets an aligned slot of 8 bytes, which suits a
 * little-endian scalar of any width, so the layout does not depend on the numbers.
 */
export function flatbuffer(root: Table): Buffer {
  const bytes = Buffer.alloc(MAX_BYTES)
  let end = 4

  /** Room for `length` bytes, starting `lead` bytes before a multiple of 8. */
  function reserve(length: number, lead = 0): number {
    const at = Math.ceil((end + lead) / 8) * 8 - lead
    end = at + length
    return at
  }

  function vector(count: number, length: number): number {
    const at = reserve(4 + length, 4)
    bytes.writeUInt32LE(count, at)
    return at
  }

  function table(fields: Table): number {
    const vtable = reserve(4 + 2 * fields.length)
    const at = reserve(8 + 8 * fields.length)
    bytes.writeUInt16LE(4 + 2 * fields.length, vtable)
    bytes.writeUInt16LE(8 + 8 * fields.length, vtable + 2)
    bytes.writeInt32LE(at - vtable, at)
    for (const [id, value] of fields.entries()) {
      if (value === undefined) continue
      bytes.writeUInt16LE(8 + 8 * id, vtable + 4 + 2 * id)
      put(value, at + 8 + 8 * id)
    }
    return at
  }

  function place(value: Exclude<Value, number>): number {
    if (typeof value === 'string') {
      const at = vector(Buffer.byteLength(value), Buffer.byteLength(value) + 1)
      bytes.write(value, at + 4)
      return at
    }
    if ('table' in value) return table(value.table)
    if ('tables' in value) {
      const at = vector(value.tables.length, 4 * value.tables.length)
      for (const [index, table] of value.tables.entries()) put({ table }, at + 4 + 4 * index)
      return at
    }
    const numbers = value.structs.flat()
    const at = vector(value.structs.length, 8 * numbers.length)
    for (const [index, number] of numbers.entries()) put(number, at + 4 + 8 * index)
    return at
  }

  function put(value: Value, at: number): void {
    if (typeof value === 'number') bytes.writeBigInt64LE(BigInt(value), at)
    else bytes.writeUInt32LE(place(value) - at, at)
  }

  put({ table: root }, 0)
  return bytes.subarray(0, reserve(0))
}
