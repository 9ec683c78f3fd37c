/** A file with this very text or these very bytes as its header, valid or not. */
export function rawSafetensorsFile(header, data = Buffer.alloc(0)) {
  const json = Buffer.from(header)
  const length = Buffer.alloc(8)
  length.writeBigUInt64LE(BigInt(json.length))
  return Buffer.concat([length, json, data])
}

/** A valid file of `{ name, dtype = 'U8', shape = [data.length], data }`, back to back in the order given. */
export function safetensorsFile(tensors, metadata) {
  const members = metadata ? [`"__metadata__":${JSON.stringify(metadata)}`] : []
  const parts = []
  let end = 0
  for (const { name, data, dtype = 'U8', shape = [data.length] } of tensors) {
    members.push(
      `${JSON.stringify(name)}:${JSON.stringify({ dtype, shape, data_offsets: [end, end + data.byteLength] })}`,
    )
    parts.push(Buffer.from(data.buffer, data.byteOffset, data.byteLength))
    end += data.byteLength
  }
  const json = `{${members.join(',')}}`
  return rawSafetensorsFile(json + ' '.repeat(-Buffer.byteLength(json) & 7), Buffer.concat(parts))
}
