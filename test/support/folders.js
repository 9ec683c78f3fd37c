import { createHash } from 'node:crypto'
import { mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { seededBytes } from './random.js'
import { rawSafetensorsFile, safetensorsFile } from './safetensors.js'
import { scratch } from './scratch.js'

export const MIB = 2 ** 20

/** Writes `{ path: contents }` into a folder, by default a new one. */
export function folderOf(files, dir = scratch()) {
  for (const [path, contents] of Object.entries(files)) {
    mkdirSync(dirname(join(dir, path)), { recursive: true })
    writeFileSync(join(dir, path), contents)
  }
  return dir
}

export function sha256(bytes) {
  return createHash('sha256').update(bytes).digest('hex')
}

/** `{ path: SHA-256 }` of every file outside `.tensorswap`, links followed. */
export function digestsOf(dir) {
  const paths = readdirSync(dir, { recursive: true }).filter((path) => !path.split('/').includes('.tensorswap'))
  const files = paths.filter((path) => statSync(join(dir, path)).isFile())
  return Object.fromEntries(files.map((path) => [path, sha256(readFileSync(join(dir, path)))]))
}

/** A safetensors file of `{ name: size }`, whose every tensor holds `seededBytes(size, name)`. */
export function tensorFile(sizes, metadata) {
  return safetensorsFile(
    Object.entries(sizes).map(([name, size]) => ({ name, data: seededBytes(size, name) })),
    metadata,
  )
}

export function flipByte(path, offset) {
  const bytes = readFileSync(path)
  bytes[offset < 0 ? bytes.length + offset : offset] ^= 1
  writeFileSync(path, bytes)
}

/** Subfolders, empty files, spaces, non-Latin names, repeated blocks, an empty tensor and an unaligned header. */
export function awkwardModel() {
  const odd =
    '{"e":{"dtype":"F32","shape":[0,3],"data_offsets":[0,0]},"v":{"dtype":"F32","shape":[2],"data_offsets":[0,8]} }'
  return {
    'config.json': '{"model_type":"test"}\n',
    'model.safetensors': safetensorsFile([
      { name: 'layers.10.weight', data: seededBytes(MIB + 1, 'ten') },
      { name: 'layers.2.weight', data: seededBytes(2 * MIB, 'two') },
      { name: 'layers.2.zeros', data: Buffer.alloc(3 * MIB) },
      { name: 'embed.weight', data: seededBytes(4097, 'tied') },
      { name: 'lm_head.weight', data: seededBytes(4097, 'tied') },
    ]),
    'sub folder/odd.safetensors': rawSafetensorsFile(odd, Buffer.from(Float32Array.of(1.5, -2).buffer)),
    'sub folder/deeper/empty': '',
    'модель/权重 ✓.bin': seededBytes(3 * MIB - 1, 'plain'),
    '.gitattributes': '*.bin filter=lfs\n',
  }
}
