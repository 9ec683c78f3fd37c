import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { writeWeights } from '../support/weights.js'
import { filesUnder } from './oracles.js'

/** The links are slow enough for a transfer to take a second or two. */
export const MBIT = 20
/** No coding makes new weights smaller than this share of their bytes. */
const CODED = 0.6

/** The least that travels for each step. */
export const newBytes = ({ kib }) => CODED * kib * 1024

/**
 * Writes one step of a model, and returns its folder and a map of its files. Each step has a shard of new weights, one
 * in which an element in a hundred has changed, one that is the same, and a file that the next step lacks.
 */
export function writeModel({ root, plan: { seed, kib, isUpgrade } }, step) {
  // No fault comes while the version to upgrade from is fetched, so that one is small.
  const halfBytes = kib * (isUpgrade && step === 0 ? 64 : 512)
  const dir = join(root, `source${step}`)
  const sizes = [0.4, 0.3, 0.15, 0.1, 0.05].map((share, layer) => [
    `layers.${layer}.w`,
    2 * Math.ceil(share * halfBytes),
  ])
  writeWeights(join(dir, 'new.safetensors'), sizes, `${seed} ${step}`)
  writeWeights(join(dir, 'vision/same.safetensors'), [['patch.w', 200_000]], `${seed} same`)
  const tunedPath = join(dir, 'tuned.safetensors')
  writeWeights(tunedPath, [['head.w', 400_000]], `${seed} tuned`)
  const tuned = readFileSync(tunedPath)
  for (let at = tuned.length - 2; at > 1000; at -= 200) tuned[at] += step
  writeFileSync(tunedPath, tuned)
  writeFileSync(join(dir, 'step'), String(step))
  writeFileSync(join(dir, `notes-${step}.txt`), `seed ${seed}, step ${step}\n`)
  return { dir, files: new Map(filesUnder(dir).map((path) => [path, readFileSync(join(dir, path))])) }
}
