// Watches from outside how much space a folder takes while another process writes and deletes there.
import { lstatSync, readdirSync } from 'node:fs'
import { join } from 'node:path'

function statsBelow(path, found = new Map()) {
  const stats = lstatSync(path, { throwIfNoEntry: false })
  if (stats === undefined) return found
  // A file that is renamed during the walk is met twice.
  found.set(stats.ino, { path, stats })
  try {
    if (stats.isDirectory()) for (const name of readdirSync(path)) statsBelow(join(path, name), found)
  } catch (error) {
    if (error.code !== 'ENOENT') throw error
  }
  return found
}

/** A walk takes time, so it counts only the files that are still there at its end, and thus were there together. */
export function sizesOf(...folders) {
  const found = new Map()
  for (const folder of folders) statsBelow(folder, found)
  const lasting = [...found.values()].filter(
    ({ path, stats }) => lstatSync(path, { throwIfNoEntry: false })?.ino === stats.ino,
  )
  const sum = (bytesOf) => lasting.reduce((bytes, { stats }) => bytes + bytesOf(stats), 0)
  return { apparent: sum(({ size }) => size), allocated: sum(({ blocks }) => 512 * blocks) }
}

/** Gives a function that ends the sampling, and returns the largest sizes and the count of samples. */
export function sampleSizes(folders, everyMs = 10) {
  const peak = { apparent: 0, allocated: 0, samples: 0 }
  const timer = setInterval(() => {
    const { apparent, allocated } = sizesOf(...folders)
    peak.apparent = Math.max(peak.apparent, apparent)
    peak.allocated = Math.max(peak.allocated, allocated)
    peak.samples++
  }, everyMs).unref()
  return () => {
    clearInterval(timer)
    return peak
  }
}
