import type { CallOptions } from './api.js'

const EVERY_MS = 100

/** Returns a function that adds bytes, and tells the caller now and then, and when all are done. */
export function progressCounter(totalBytes: number, onProgress: CallOptions['onProgress']): (bytes: number) => void {
  let doneBytes = 0
  let toldAt = Number.NEGATIVE_INFINITY
  if (onProgress === undefined) return () => {}
  return (bytes) => {
    doneBytes += bytes
    if (doneBytes < totalBytes && performance.now() - toldAt < EVERY_MS) return
    toldAt = performance.now()
    onProgress({ doneBytes, totalBytes })
  }
}
