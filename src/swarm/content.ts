import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, type TensorSwapError } from '../errors.js'
import type { Context } from '../peer/context.js'
import { type PeerErrors, spelledDuration } from '../session/peer-errors.js'
import { type HeldFile, type ModelTable, tableOf } from '../store/blocks/holding.js'
import { cacheName } from '../store/source/source.js'
import { Fetcher, type Supplier } from './fetcher.js'
import { LocalBlocks } from './local-blocks.js'

/** What a swarm has once its manifest is known. */
export interface Content {
  manifest: Manifest
  model: ModelTable
  localBlocks: LocalBlocks
  fetcher: Fetcher
  /** Set for each block that is served. */
  offered: Uint8Array
  /** The blocks that were served until their file changed, by the reason that other peers are given. */
  withdrawn: Map<string, number[]>
}

export interface ContentOptions {
  context: Context
  modelId: number
  peerErrors: PeerErrors
  /** What is served has changed. */
  changed(gained: number[], lost: number[], whyLost: string): void
}

export function fileOf({ files }: Manifest, block: number): string | undefined {
  return files.find((file) => file.blocks.includes(block))?.path
}

export async function makeContent(manifest: Manifest, options: ContentOptions): Promise<Content> {
  const { context, modelId, peerErrors, changed } = options
  const { home, onWarning, timeoutMs } = context.settings
  const model = tableOf(manifest, modelId)
  await context.pool.addModel(model)
  const offered = new Uint8Array(manifest.blockCount)
  const withdrawn = new Map<string, number[]>()

  const restock = (blocks: number[], whyLost: string): void => {
    const [gained, lost]: number[][] = [[], []]
    for (const block of blocks) {
      const isServed = Number(localBlocks.servedFrom(block) !== undefined)
      // A block that was only paused is lost once more when there is a reason to give.
      if (isServed !== offered[block] || (!isServed && whyLost !== '')) (isServed ? gained : lost).push(block)
      offered[block] = isServed
    }
    if (whyLost !== '' && lost.length > 0) withdrawn.set(whyLost, lost)
    fetcher.restock(blocks)
    changed(gained, lost, whyLost)
  }
  const spoiled = (file: HeldFile, reason: string): void => {
    onWarning(
      `${file.name} ${reason} since it was hashed, and is no longer offered from ${file.path}; share it again for a new ticket`,
    )
    context.events.emit('spoiled', manifest.root.toString(), file.path)
    // Its bytes may have changed under the same stamp, so that the cache would vouch for them again.
    home.forgetDigests(cacheName(file)).catch((error) => onWarning(asTensorSwapError(error).message))
  }
  const paused = (file: HeldFile, reason: string): void =>
    onWarning(`${file.name} ${reason}; it is offered again as soon as it can be`)
  const explainStuck = (block: number, supplier: Supplier | undefined): TensorSwapError => {
    const file = fileOf(manifest, block)
    if (supplier === undefined)
      return peerErrors.explain(`no peer that can be reached has the rest of ${file}`, 'UNREACHABLE')
    return peerErrors.explain(
      `waited ${spelledDuration(timeoutMs)} for a block of ${file} from ${supplier.name}`,
      'TIMEOUT',
    )
  }

  const localBlocks = new LocalBlocks(context.pool, {
    changed: (blocks, whyLost) => restock([...blocks], whyLost),
    spoiled,
    paused,
  })
  const fetcher = new Fetcher({ context, model, localBlocks, written: (blocks) => restock(blocks, ''), explainStuck })
  return { manifest, model, localBlocks, fetcher, offered, withdrawn }
}
