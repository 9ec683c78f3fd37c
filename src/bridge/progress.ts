import type { Progress } from '../index.js'

const EVERY_MS = 100

/** An `onProgress` that tells the client, whose progress bar has no use for a line about every block. */
export function progressTo(report: (progress: unknown) => void): (progress: Progress) => void {
  let toldAt = Number.NEGATIVE_INFINITY
  return ({ doneBytes, totalBytes }) => {
    if (doneBytes < totalBytes && performance.now() - toldAt < EVERY_MS) return
    toldAt = performance.now()
    report({ doneBytes, totalBytes })
  }
}
