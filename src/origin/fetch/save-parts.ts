import { stat } from 'node:fs/promises'
import { join } from 'node:path'
import type { Manifest } from '../../dag/manifest.js'
import type { SaveResult } from '../../model/api.js'
import type { Models } from '../../model/models.js'
import { onDisk } from '../../store/disk-error.js'
import { pMapDrained } from '../../store/file-batches.js'
import type { HashedSource } from '../../store/source/source.js'
import { stampOf } from '../../store/stamp.js'
import type { Arrived } from '../../swarm/arrived.js'
import type { Swarms } from '../../swarm/swarms.js'
import type { SaveTo } from './version.js'

export interface SavingPeer {
  models: Models
  swarms: Swarms
}

/** Gives a folder's parts their names, by an ordinary save of the model that they make, which finds them all whole. */
export async function saveParts(
  { models, swarms }: SavingPeer,
  manifest: Manifest,
  { dir, overwrite }: SaveTo,
  options: { signal: AbortSignal; arrived: Arrived; onWarning(message: string): void },
): Promise<{ result: SaveResult; source: HashedSource }> {
  const { signal, arrived, onWarning } = options
  const { root } = manifest
  const model = await models.open({ root, secret: swarms.localSecret(root), peers: [] }, { signal }, manifest)
  model.arrived = arrived
  const result = await model.save(dir, { overwrite, signal }, onWarning).finally(() => model.close())
  const layouts = await onDisk(`read ${dir}`, () =>
    pMapDrained(manifest.files, async ({ path: name, blocks, offsets }) => {
      const path = join(dir, name)
      return { file: { name, path, stamp: stampOf(await stat(path, { bigint: true })) }, blocks, offsets }
    }),
  )
  return { result, source: { path: dir, manifest, layouts } }
}
