import { BLOCK_BYTES } from '../dag/cut.js'
import { guarded } from '../errors.js'
import type { CallOptions } from './api.js'

const EVERY_MS = 100

/**
 * Returns a function that counts bytes as done. Small amounts are reported together, so tiny tensors cause few calls.
 */
export function progressCounter(totalBytes: number, onProgress: CallOptions['onProgress']): (bytes: number) => void {
  let doneBytes = 0
  let told = { bytes: 0, at: Number.NEGATIVE_INFINITY }
  if (onProgress === undefined) return () => {}
  const tell = guarded(onProgress)
  return (bytes) => {
    doneBytes += bytes
    const at = performance.now()
    if (doneBytes < totalBytes && doneBytes - told.bytes < BLOCK_BYTES && at - told.at < EVERY_MS) return
    told = { bytes: doneBytes, at }
    tell({ doneBytes, totalBytes })
  }
}
