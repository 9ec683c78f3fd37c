// The catalog entry of a model that `add --as` names: its files as the Hub would list them, and a commit made from those.
import { createHash, type Hash } from 'node:crypto'
import { Writable } from 'node:stream'
import type { Model, Progress } from '../../index.js'
import type { Backend } from '../../peer/backend/backend.js'
import type { CatalogFile } from '../../peer/backend/catalog.js'

/** The Hub keeps a file in LFS if it has this size, or one of the endings in a new repo's `.gitattributes`. */
const LFS_BYTES = 10_000_000
const LFS_ENDING =
  /\.(7z|arrow|bin|bz2|ckpt|ftz|gguf|gz|h5|joblib|mlmodel|model|msgpack|npy|npz|onnx|ot|parquet|pb|pickle|pkl|pt|pth|rar|safetensors|tar|tflite|tgz|wasm|xz|zip|zst)$/

export interface ListingOptions {
  peer: Pick<Backend, 'writeRange'>
  signal: AbortSignal
  onProgress(progress: Progress): void
}

function gitHash(size: number): Hash {
  return createHash('sha1').update(`blob ${size}\0`)
}

function pointerOid(sha256: string, size: number): string {
  const pointer = `version https://git-lfs.github.com/spec/v1\noid sha256:${sha256}\nsize ${size}\n`
  return gitHash(pointer.length).update(pointer).digest('hex')
}

/** The same files give the same commit on any machine. */
export function commitOf(files: CatalogFile[]): string {
  const rows = files.map(({ path, gitOid }) => Buffer.from(`${path}\0${gitOid}\n`)).sort(Buffer.compare)
  return createHash('sha1').update('tensorswap/1 given commit\n').update(Buffer.concat(rows)).digest('hex')
}

/** The bytes are read as the model's blocks, so the hashes are those of its root even if a file changes meanwhile. */
export async function listFiles(model: Model, { peer, signal, onProgress }: ListingOptions): Promise<CatalogFile[]> {
  const totalBytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
  const files: CatalogFile[] = []
  let doneBytes = 0
  for (const [path, { size }] of model.files) {
    const isLfs = size >= LFS_BYTES || (size > 0 && LFS_ENDING.test(path))
    const hash = isLfs ? createHash('sha256') : gitHash(size)
    const client = new Writable({
      write(bytes: Buffer, _encoding, done) {
        hash.update(bytes)
        doneBytes += bytes.length
        onProgress({ doneBytes, totalBytes })
        done()
      },
    })
    await peer.writeRange(model, { path, range: [0, size], client, signal })
    const digest = hash.digest('hex')
    const hashes = isLfs ? { gitOid: pointerOid(digest, size), lfsSha256: digest } : { gitOid: digest }
    files.push({ path, size, ...hashes, held: true })
  }
  return files
}
