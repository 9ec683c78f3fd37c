// Gets one file from a root that a member offers. It fills the same partial file as a fetch from the Hub does, so either
// resumes what the other has left.
import { stat } from 'node:fs/promises'
import { abortError, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { UNORDERED } from '../../exchange/rank.js'
import type { OpenModel } from '../../model/model.js'
import { parseTicket } from '../../session/ticket.js'
import { noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { digestOf } from '../../store/blocks/hasher.js'
import { createHolding, type Holding } from '../../store/blocks/holding.js'
import { onDisk } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import { PartialFile } from '../../store/partial/partial-file.js'
import { stampOf } from '../../store/stamp.js'
import type { Content } from '../../swarm/content.js'
import type { Swarm } from '../../swarm/swarm.js'
import { type CatalogEntry, hashOf, versionOf } from '../../team/catalog-entry.js'
import { type PullingPeer, type Transfer, type TransferRequest, Users } from './transfer.js'

/** Where there is another source, a root that has had no peer for this long is given up, well before its timeout. */
const ALONE_MS = 4000
const LOOK_EVERY_MS = 500

class TeamFile {
  readonly #peer: PullingPeer
  readonly #swarm: Swarm
  readonly #content: Content
  readonly #request: TransferRequest
  readonly #partial: PartialFile
  readonly #holding: Holding
  readonly #blocks: number[]
  /** The places of each block that is lacking. A file may have one block at several. */
  readonly #lacking = new Map<number, number[]>()

  constructor(peer: PullingPeer, { root, swarm }: OpenModel, request: TransferRequest) {
    const { file, folder } = request
    const content = swarm.content as Content
    const cut = content.manifest.file(file.path)
    if (cut?.size !== file.size)
      throw new TensorSwapError('BAD_MANIFEST', `${root} does not have ${file.path} as the catalog lists it`)
    const { blocks, offsets } = cut
    const path = folder.partial(file)
    this.#peer = peer
    this.#swarm = swarm
    this.#content = content
    this.#request = request
    this.#blocks = [...blocks]
    this.#partial = new PartialFile({ path, version: versionOf(file), hash: hashOf(file), offsets }, peer.pool)
    const held = { name: file.path, path, finalPath: folder.blob(file) }
    this.#holding = createHolding(content.model, 'unfinished', [{ file: held, blocks, offsets }])
  }

  async open(): Promise<void> {
    const { file, folder, signal, onDoubt, onBytes } = this.#request
    const partial = this.#partial
    await partial.make()
    const { leaves, digests } = await partial.resume(signal)
    const isRight = (leaf: number, index: number): boolean => this.#digestsOf([leaf]).equals(digestOf(digests, index))
    const right = new Set(leaves.filter(isRight))
    if (right.size < leaves.length) onDoubt()
    for (const [leaf, block] of this.#blocks.entries()) {
      if (right.has(leaf) || file.size === 0) continue
      this.#holding.has[block] = 0
      if (!this.#lacking.get(block)?.push(leaf)) this.#lacking.set(block, [leaf])
    }
    partial.add([...right])
    onBytes(this.#bytesOf([...right]))
    await checkSpace(folder.blobs, file.size - this.#bytesOf([...right]))
    await this.#content.localBlocks.add(this.#holding)
  }

  async fetch(root: string, hasOtherSource: boolean): Promise<void> {
    const { file, folder, keep, onDoubt } = this.#request
    const partial = this.#partial
    try {
      await this.#fill(hasOtherSource)
      await this.#peer.pool.flush(this.#holding)
    } catch (error) {
      await this.stop()
      throw error
    }
    if ((await partial.check()) === undefined) {
      onDoubt()
      await this.stop()
      await partial.remove()
      throw new TensorSwapError(
        'BAD_CHECKSUM',
        `${file.path} of ${root} does not have the hash that the Hub gives for it`,
      )
    }
    await partial.flush()
    const stamp = stampOf(await stat(partial.path, { bigint: true }))
    if (!this.#blocks.some((block) => this.#content.model.wrapped?.[block]))
      noteFreshHashes(stamp, partial.lengths, this.#digestsOf([...this.#blocks.keys()]))
    await keep()
    await folder.place(file, true)
  }

  /** The partial file stays, for a later try to resume. */
  async stop(): Promise<void> {
    await this.release()
    await this.#partial.close()
  }

  release(): Promise<void> {
    return this.#content.localBlocks.remove(this.#holding)
  }

  #fill(hasOtherSource: boolean): Promise<void> {
    const { file, priority, signal, onBytes } = this.#request
    const { fetcher } = this.#content
    const holding = this.#holding
    throwIfAborted(signal)
    const { promise, resolve, reject } = Promise.withResolvers<void>()
    let aloneMs = 0
    const look = (): void => {
      aloneMs = this.#swarm.sessionCount > 0 ? 0 : aloneMs + LOOK_EVERY_MS
      if (aloneMs >= ALONE_MS) reject(new TensorSwapError('UNREACHABLE', `the members that had ${file.path} have gone`))
    }
    const timer = hasOtherSource ? setInterval(look, LOOK_EVERY_MS) : undefined
    const take = (block: number): boolean => {
      if (Atomics.load(holding.has, block) === 0) return false
      aloneMs = 0
      const leaves = this.#lacking.get(block) ?? []
      this.#lacking.delete(block)
      this.#partial.add(leaves, this.#digestsOf(leaves))
      onBytes(this.#bytesOf(leaves))
      return true
    }
    const tag = { holding, take, done: resolve, fail: reject }
    const blocks = [...this.#lacking.keys()]
    const deadline = Number.POSITIVE_INFINITY
    const demand = fetcher.demand({ blocks, priority, deadline, order: UNORDERED, bulk: true, tag })
    const onAbort = (): void => reject(abortError(signal))
    signal.addEventListener('abort', onAbort)
    return promise.finally(() => {
      signal.removeEventListener('abort', onAbort)
      clearInterval(timer)
      fetcher.cancel(demand)
    })
  }

  #digestsOf(leaves: number[]): Buffer {
    return Buffer.concat(leaves.map((leaf) => digestOf(this.#content.model.digests, this.#blocks[leaf])))
  }

  #bytesOf(leaves: number[]): number {
    return leaves.reduce((sum, leaf) => sum + this.#partial.lengths[leaf], 0)
  }
}

export async function fromTeam(
  peer: PullingPeer,
  { root }: CatalogEntry,
  request: TransferRequest,
  hasOtherSource: boolean,
): Promise<Transfer> {
  const { file, folder, signal } = request
  const writing = `write to ${folder.blobs}`
  const model = await peer.models.open(parseTicket(peer.catalog.ticketFor(root)), { signal })
  try {
    const teamFile = new TeamFile(peer, model, request)
    await onDisk(writing, () => teamFile.open()).catch((error) => teamFile.stop().then(() => Promise.reject(error)))
    const close = (): void => {
      teamFile
        .release()
        .finally(() => model.close())
        .catch((error) => signal.aborted || peer.settings.onWarning(messageOf(error)))
    }
    const done = onDisk(writing, () => teamFile.fetch(root, hasOtherSource))
    // Its readers would wait out their own timeouts, and can go on from the next source instead.
    done.catch(close)
    return { source: 'team', model, path: file.path, done, users: new Users(close).add() }
  } catch (error) {
    await model.close()
    throw error
  }
}
