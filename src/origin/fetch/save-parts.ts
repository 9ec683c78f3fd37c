import type { Manifest } from '../../dag/manifest.js'
import type { SaveResult } from '../../model/api.js'
import type { Models } from '../../model/models.js'
import type { HashedSource } from '../../store/source/source.js'
import type { Arrived } from '../../swarm/arrived.js'
import type { Swarms } from '../../swarm/swarms.js'
import type { SaveTo } from './version.js'
import { layoutsIn } from './whole-files.js'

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
  return { result, source: { path: dir, manifest, layouts: await layoutsIn(dir, manifest.files) } }
}
