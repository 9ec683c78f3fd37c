import type { Manifest } from '../dag/manifest.js'
import type { ProvisionalManifest } from '../dag/provisional.js'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import { Inventory, type InventoryChange } from '../exchange/inventory.js'
import { type PeerErrors, spelledDuration } from '../session/peer-errors.js'
import { type HeldFile, type ModelTable, tableOf } from '../store/blocks/holding.js'
import type { Home } from '../store/home/home.js'
import { cacheName } from '../store/source/source.js'
import { Fetcher, type FetchingPeer, type Supplier } from './fetcher.js'
import { LocalBlocks } from './local-blocks.js'
import type { Provisional, ProvisionalHooks } from './provisional/provisional.js'

/** What a swarm has once its manifest is known. */
export interface Content {
  manifest: Manifest
  model: ModelTable
  localBlocks: LocalBlocks
  fetcher: Fetcher
  inventory: Inventory
  /** Set if the manifest is a provisional one. */
  provisional: Provisional | undefined
}

export interface ContentOptions {
  peer: FetchingPeer & {
    readonly settings: { readonly home: Home; onWarning(message: string): void }
    readonly events: { emit(name: 'spoiled', root: string, path: string): unknown }
  }
  modelId: number
  peerErrors: PeerErrors
  changed(change: InventoryChange): void
  /** A demand has been made, so the scheduler needs ticks. */
  demanded(): void
  /** Set for a provisional swarm. */
  hooks: ProvisionalHooks | undefined
}

export function fileOf({ files }: Manifest, block: number): string | undefined {
  return files.find((file) => file.blocks.includes(block))?.path
}

export async function makeContent(manifest: Manifest, options: ContentOptions): Promise<Content> {
  const { peer, modelId, peerErrors, changed, hooks } = options
  const { home, onWarning, timeoutMs } = peer.settings
  const model = tableOf(manifest, modelId)
  await peer.pool.addModel(model)
  let provisional: Provisional | undefined
  const inventory = new Inventory(manifest.blockCount)

  const isOffered = (block: number): boolean => localBlocks.servedFrom(block) !== undefined
  const update = (blocks: number[], whyLost: string): void => {
    const change = inventory.update(blocks, isOffered, whyLost)
    fetcher.localBlocksChanged(blocks)
    changed(change)
  }
  const spoiled = (file: HeldFile, reason: string): void => {
    onWarning(
      `${file.name} ${reason} since it was hashed, and is no longer offered from ${file.path}; share it again for a new ticket`,
    )
    peer.events.emit('spoiled', manifest.root.toString(), file.path)
    // Its bytes may have changed under the same stamp, and then the cached hashes would be trusted again.
    home.forgetDigests(cacheName(file)).catch((error) => onWarning(asTensorSwapError(error).message))
  }
  const paused = (file: HeldFile, reason: string): void =>
    onWarning(`${file.name} ${reason}; it is offered again as soon as it can be`)
  const explainStuck = (block: number, supplier: Supplier | undefined): TensorSwapError => {
    const file = fileOf(manifest, block)
    if (provisional !== undefined) {
      // Members refuse once they have left the swarm, so their errors would only mislead.
      const { code = 'UNREACHABLE', message = 'the origin has not answered' } = provisional.origin.failure ?? {}
      return new TensorSwapError(code, `${message}; no other member has sent the rest of ${file}`)
    }
    const [whyLost] = [...inventory.withdrawn].find(([, blocks]) => blocks.includes(block)) ?? []
    if (supplier === undefined && whyLost !== undefined)
      return new TensorSwapError(
        'SOURCE_CHANGED',
        `this machine no longer has the model (${whyLost}), and no peer that can be reached has the rest of ${file}`,
      )
    if (supplier === undefined)
      return peerErrors.explain(`no peer that can be reached has the rest of ${file}`, 'UNREACHABLE')
    return peerErrors.explain(
      `waited ${spelledDuration(timeoutMs)} for a block of ${file} from ${supplier.name}`,
      'TIMEOUT',
    )
  }

  const localBlocks = new LocalBlocks(peer.pool, {
    changed: (blocks, whyLost) => update([...blocks], whyLost),
    spoiled,
    paused,
  })
  const fetcher = new Fetcher({
    peer,
    model,
    localBlocks,
    demanded: () => {
      options.demanded()
      provisional?.demanded(fetcher.scheduler.demands.size === 0)
    },
    handedOver: (block) => provisional?.handedOver.fill(1, block, block + 1),
    written: (blocks, failures) => {
      update(blocks, '')
      provisional?.events.emit('written', blocks, failures)
    },
    explainStuck,
  })
  const content = { manifest, model, localBlocks, fetcher, inventory }
  if (hooks !== undefined) {
    const { Provisional } = await import('./provisional/provisional.js')
    provisional = new Provisional({ ...hooks, ...content, peer, manifest: manifest as ProvisionalManifest })
  }
  return { ...content, provisional }
}
