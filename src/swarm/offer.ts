import type { Manifest } from '../dag/manifest.js'
import { isPublic } from '../session/secrets.js'
import { createHolding, type FileLayout } from '../store/blocks/holding.js'
import type { Swarms } from './swarms.js'

export interface Offer {
  close(): Promise<void>
}

/** Serves files that hold a model's blocks, under each of the secrets. A public model is served over Bitswap too. */
export async function offerFiles(
  swarms: Swarms,
  manifest: Manifest,
  layouts: FileLayout[],
  secrets: Uint8Array<ArrayBuffer>[],
): Promise<Offer> {
  const undo: (() => void | Promise<void>)[] = []
  let closing: Promise<void> | undefined
  const undoAll = async (): Promise<void> => {
    const step = undo.pop()
    if (step !== undefined) await (async () => step())().finally(undoAll)
  }
  try {
    for (const secret of secrets) {
      const { swarm, release } = swarms.hold(manifest.root, secret)
      undo.push(release)
      const content = await swarm.adopt(manifest)
      const holding = createHolding(content.model, 'whole', layouts)
      undo.push(() => content.localBlocks.remove(holding))
      await content.localBlocks.add(holding)
      swarm.show()
      if (isPublic(secret)) undo.push(await swarm.bitswapPeers.serve(content))
    }
  } catch (error) {
    await undoAll()
    throw error
  }
  return {
    close() {
      closing ??= undoAll()
      return closing
    },
  }
}
