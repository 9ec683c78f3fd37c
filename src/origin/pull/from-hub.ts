// Gets the files of one commit from the Hub, each for itself, in provisional swarms that they share.
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../../errors.js'
import { IDLE_MS } from '../../exchange/neighbours.js'
import { Listing } from '../../model/listing.js'
import { OpenModel } from '../../model/model.js'
import { isIndex } from '../../safetensors/index-file.js'
import type { Holding } from '../../store/blocks/holding.js'
import type { RepoFile, RepoTree } from '../../team/catalog-entry.js'
import { fillHolding } from '../fetch/download.js'
import { areFew } from '../fetch/heads.js'
import { Keeper } from '../fetch/keeper.js'
import { Membership } from '../fetch/membership.js'
import type { OpenStore, ReadableTree } from '../fetch/version.js'
import type { HubAccess } from './hub-access.js'
import { type PullingPeer, type Transfer, type TransferRequest, Users } from './transfer.js'
import { isWeights, setKeyOf } from './weight-sets.js'

type Group = { key: string; needed: RepoFile[]; others?: RepoFile[] }

/**
 * Which files share a swarm with this one. Every member works out the same. Joining reads the heads of the swarm's files,
 * so small files have a swarm of their own: they come at once, and cost no byte of weights that may then be refused.
 */
function groupOf(file: RepoFile, { files }: RepoTree): Group {
  if (isIndex(file.path)) return { key: `index ${file.path}`, needed: [file], others: [] }
  if (!isWeights(file))
    return { key: 'small', needed: files.filter((each) => !isWeights(each) && !isIndex(each.path)), others: [] }
  const set = setKeyOf(file.path)
  return { key: areFew(files) ? 'all' : `set ${set}`, needed: files.filter(({ path }) => setKeyOf(path) === set) }
}

function storeOf({ file, folder, keep }: TransferRequest): OpenStore {
  return {
    folder: folder.blobs,
    lock: undefined,
    whole: [],
    lacking: [file],
    partialPath: () => folder.partial(file),
    keptPath: () => folder.blob(file),
    keep,
    finish: () => folder.place(file, true).then(() => ({ dir: folder.snapshot })),
    close: async () => {},
  }
}

/** A pull's place in one provisional swarm. */
class HubSwarm {
  readonly users = new Users(() => void this.#closeWhenIdle())
  readonly joined: Promise<{ membership: Membership; model: OpenModel }>
  /** Unset once it has failed or is closing. The next file then joins anew, and so tries the Hub again. */
  isUsable = true
  /** How much it has sent to other members. */
  sentBytes = (): number => 0
  readonly #peer: PullingPeer
  readonly #version: ReadableTree
  readonly #onClosed: () => void
  readonly #keepers = new Set<Keeper>()
  #idleTurn = 0
  #closing: Promise<void> | undefined

  constructor(peer: PullingPeer, version: ReadableTree, group: Group, signal: AbortSignal, onClosed: () => void) {
    this.#peer = peer
    this.#version = version
    this.#onClosed = onClosed
    this.joined = this.#join(group, signal)
  }

  async fetch(request: TransferRequest): Promise<Transfer> {
    const { membership, model } = await this.joined
    const { file, signal, onBytes } = request
    const { pool, settings } = this.#peer
    const { home, onWarning } = settings
    const [version, store, { content }] = [this.#version, storeOf(request), membership]
    const keeper = new Keeper({ pool, home, version, store, content, signal, onWarning, onBytes })
    this.#keepers.add(keeper)
    const giveUp = async (error: unknown): Promise<never> => {
      this.isUsable = false
      this.#keepers.delete(keeper)
      await Promise.allSettled([keeper.close()])
      throw error
    }
    await keeper.open().catch(giveUp)
    const done = this.#fill(membership, keeper, request).catch(giveUp)
    return { source: 'hub', model, path: file.path, done, users: this.users }
  }

  close(): Promise<void> {
    this.isUsable = false
    this.#closing ??= (async () => {
      const joined = await this.joined.catch(() => undefined)
      await Promise.allSettled([joined?.model.close(), ...[...this.#keepers].map((keeper) => keeper.close())])
      await joined?.membership.leave().catch((error) => this.#peer.settings.onWarning(messageOf(error)))
      this.#version.reader.close()
      this.#onClosed()
    })()
    return this.#closing
  }

  async #join({ needed, others }: Group, signal: AbortSignal): Promise<{ membership: Membership; model: OpenModel }> {
    const membership = await Membership.join(this.#peer, this.#version, {
      needed,
      others,
      signal,
      isSupplied: () => false,
    })
    try {
      await membership.announce()
      // The membership leaves the swarm, so the model's lease has nothing to release.
      const hold = { swarm: membership.swarm, release: async () => {} }
      const listing = new Listing(membership.content.manifest, {})
      const model = this.#peer.models.openOn(hold, listing, (...parts) => new OpenModel(...parts))
      this.sentBytes = () => membership.swarm.tally.sent
      return { membership, model }
    } catch (error) {
      await membership.leave()
      throw error
    }
  }

  async #fill(membership: Membership, keeper: Keeper, request: TransferRequest): Promise<void> {
    const { file, priority, onDoubt } = request
    const { provisional, misled } = membership
    const { manifest } = provisional
    const doubted = (blocks: number[]): void => {
      if (blocks.some((block) => manifest.files[manifest.fileIndexOf(block)].path === file.path)) onDoubt()
    }
    const holding = keeper.holding as Holding
    const wanted = { holding, isHeldBack: true, priority, lacking: () => keeper.lackingBlocks }
    const signal = AbortSignal.any([request.signal, misled])
    provisional.events.on('doubted', doubted)
    try {
      await provisional.writeHeads(holding)
      await fillHolding(membership, wanted, {
        payload: { fetchedBytes: 0, peerBytes: 0 },
        until: keeper.allKept,
        signal,
      })
    } finally {
      provisional.events.off('doubted', doubted)
      if (misled.aborted) onDoubt()
    }
    await keeper.finish()
  }

  /** Members that looked for an entry just before there was one come here, so it stays until nobody asks for blocks. */
  async #closeWhenIdle(): Promise<void> {
    const turn = ++this.#idleTurn
    for (let sent = -1; this.#keepers.size > 0 && sent < this.sentBytes(); ) {
      sent = this.sentBytes()
      await sleep(IDLE_MS, undefined, { ref: false })
    }
    if (turn === this.#idleTurn && this.users.count === 0) await this.close()
  }
}

export class HubSwarms {
  readonly #peer: PullingPeer
  readonly #hub: HubAccess
  readonly #signal: AbortSignal
  readonly #all = new Set<HubSwarm>()
  readonly #newest = new Map<string, HubSwarm>()

  constructor(peer: PullingPeer, hub: HubAccess, signal: AbortSignal) {
    this.#peer = peer
    this.#hub = hub
    this.#signal = signal
  }

  get sentBytes(): number {
    return [...this.#all].reduce((sum, swarm) => sum + swarm.sentBytes(), 0)
  }

  get isRead(): boolean {
    return [...this.#all].some(({ users }) => users.count > 0)
  }

  async fetch(tree: RepoTree, request: TransferRequest): Promise<Transfer> {
    const group = groupOf(request.file, tree)
    for (;;) {
      const earlier = this.#newest.get(group.key)
      const swarm = earlier?.isUsable ? earlier : this.#join(tree, group)
      swarm.users.add()
      try {
        // The heads of files that were not needed then may not have come.
        if ((await swarm.joined).model.manifest.file(request.file.path)) return await swarm.fetch(request)
      } catch (error) {
        swarm.isUsable = false
        swarm.users.remove()
        throw error
      }
      swarm.isUsable = false
      swarm.users.remove()
    }
  }

  async close(): Promise<void> {
    await Promise.all([...this.#all].map((swarm) => swarm.close()))
  }

  #join(tree: RepoTree, group: Group): HubSwarm {
    const version = { tree, reader: this.#hub.reader(tree.repo, tree.commit) }
    const swarm = new HubSwarm(this.#peer, version, group, AbortSignal.any([this.#signal]), () => {
      this.#all.delete(swarm)
      if (this.#newest.get(group.key) === swarm) this.#newest.delete(group.key)
    })
    this.#all.add(swarm)
    this.#newest.set(group.key, swarm)
    return swarm
  }
}
