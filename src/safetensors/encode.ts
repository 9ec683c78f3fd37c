import { grouped, TensorSwapError } from '../errors.js'
import { LENGTH_BYTES, MAX_JSON_BYTES, METADATA_KEY, quoted } from './header.js'

const ALIGNMENT_BYTES = 8
const SPACE = 0x20

// Objects are written out as text, because a JavaScript object reorders keys such as `1` and swallows `__proto__`.

/** The first 8+N bytes of a new file whose tensors follow back to back, in the order given. */
export function encodeHeader(
  tensors: { name: string; dtype: string; shape: number[]; byteLength: number }[],
  metadata: Record<string, string>,
): Uint8Array {
  const pairs = Object.keys(metadata)
    .sort()
    .map((key) => `${JSON.stringify(key)}:${JSON.stringify(metadata[key])}`)
  const members = pairs.length > 0 ? [`"${METADATA_KEY}":{${pairs.join(',')}}`] : []
  const taken = new Set([METADATA_KEY])
  let end = 0
  for (const { name, dtype, shape, byteLength } of tensors) {
    if (taken.has(name)) {
      throw new TensorSwapError('BAD_ARGUMENT', `cannot write tensor ${quoted(name)}: the name is taken in its file`)
    }
    taken.add(name)
    members.push(`${JSON.stringify(name)}:${JSON.stringify({ dtype, shape, data_offsets: [end, end + byteLength] })}`)
    end += byteLength
  }

  const json = new TextEncoder().encode(`{${members.join(',')}}`)
  const length = Math.ceil(json.length / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
  if (length > MAX_JSON_BYTES) {
    throw new TensorSwapError(
      'LIMIT_EXCEEDED',
      `a header for ${grouped(tensors.length)} tensors takes ${grouped(length)} bytes, ` +
        `and safetensors allows ${grouped(MAX_JSON_BYTES)}; pick fewer`,
    )
  }
  const bytes = new Uint8Array(LENGTH_BYTES + length).fill(SPACE, LENGTH_BYTES + json.length)
  new DataView(bytes.buffer).setBigUint64(0, BigInt(length), true)
  bytes.set(json, LENGTH_BYTES)
  return bytes
}

/** An index in the layout that transformers writes, from each tensor's file name and the size of all tensors' data. */
export function encodeIndex(shards: Map<string, string>, totalBytes: number): Uint8Array {
  const lines = [...shards.keys()]
    .sort()
    .map((name) => `\n    ${JSON.stringify(name)}: ${JSON.stringify(shards.get(name))}`)
  return new TextEncoder().encode(
    `{\n  "metadata": {\n    "total_size": ${totalBytes}\n  },\n  "weight_map": {${lines.join(',')}\n  }\n}\n`,
  )
}
