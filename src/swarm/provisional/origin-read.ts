import { BLOCK_BYTES } from '../../dag/cut.js'
import type { ProvisionalManifest } from '../../dag/provisional.js'
import { TensorSwapError } from '../../errors.js'
import { batches } from '../../store/blocks/block-io.js'

/** Enough for two batches on each of 16 connections. */
const MAX_SPARE_BUFFERS = 32

/** The origin, as a swarm reads it. */
export interface OriginRanges {
  /** What messages call it. */
  readonly name: string
  readonly ignoresRanges: boolean
  /** Yields exactly these bytes of a file. It retries by itself, so an error is final. */
  read(path: string, start: number, end: number, signal: AbortSignal): AsyncIterable<Uint8Array>
}

export interface ReadEvents {
  heard(bytes: number): void
  /** Some blocks have come, back to back in shared memory. The next batch is gathered until this resolves. */
  batch(blocks: number[], payload: Uint8Array): Promise<void>
}

/** V8 does not count shared memory when it decides to collect garbage, so these buffers are reused. */
const spare: Uint8Array[] = []

function takeBuffer(): Uint8Array {
  return spare.pop() ?? new Uint8Array(new SharedArrayBuffer(BLOCK_BYTES))
}

function giveBack(buffer: Uint8Array): void {
  if (spare.length < MAX_SPARE_BUFFERS) spare.push(buffer)
}

/** Reads a run of one file's blocks with one request, and cuts it into batches. `run.end` may fall meanwhile. */
export async function readRun(
  origin: OriginRanges,
  manifest: ProvisionalManifest,
  run: { readonly first: number; readonly end: number },
  signal: AbortSignal,
  events: ReadEvents,
): Promise<void> {
  const { first, end } = run
  const index = manifest.fileIndexOf(first)
  const { path, offsets } = manifest.files[index]
  const offsetOf = (block: number): number => offsets[block - manifest.fileStarts[index]]
  const chunks = origin.read(path, offsetOf(first), offsetOf(end), signal)[Symbol.asyncIterator]()
  const buffers = [takeBuffer(), takeBuffer()]
  let unread: Uint8Array = new Uint8Array()
  let delivering: Promise<void> = Promise.resolve()
  try {
    for (const [from, to, bytes] of batches(manifest.lengths.subarray(first, end), BLOCK_BYTES)) {
      if (first + from >= run.end) return
      const [buffer] = buffers.reverse()
      for (let filled = 0; filled < bytes; ) {
        if (unread.length === 0) {
          const { done, value } = await chunks.next()
          if (done) throw new TensorSwapError('PROTOCOL_ERROR', `${origin.name} sent only part of ${path}`)
          events.heard(value.length)
          unread = value
        }
        const taken = unread.subarray(0, bytes - filled)
        buffer.set(taken, filled)
        filled += taken.length
        unread = unread.subarray(taken.length)
      }
      await delivering
      const blocks = Array.from({ length: to - from }, (_, at) => first + from + at)
      delivering = events.batch(blocks, buffer.subarray(0, bytes))
      // It is awaited only once the next batch has come.
      delivering.catch(() => {})
    }
    // Reading to the end lets the connection be used again.
    await chunks.next()
  } finally {
    await chunks.return?.()
    await delivering.finally(() => buffers.forEach(giveBack))
  }
}
