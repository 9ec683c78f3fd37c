import { randomBytes } from 'node:crypto'
import type { Manifest } from '../dag/manifest.js'
import { withTicketHidden } from '../printable.js'
import { SECRET_BYTES } from '../session/secrets.js'
import type { Ticket } from '../session/ticket.js'
import { globWarnings } from '../store/glob-warnings.js'
import type { HashedSource } from '../store/source/source.js'
import type { Content } from '../swarm/content.js'
import { type Offer, offerFiles } from '../swarm/offer.js'
import type { Hold, Swarms } from '../swarm/swarms.js'
import type { OpenOptions, Share } from './api.js'
import { keepModel } from './kept-model.js'
import { Listing } from './listing.js'
import { LoopLimiter } from './loop-limiter.js'
import { MemoryTurns } from './memory-turns.js'
import { type ModelResources, OpenModel } from './model.js'
import { type OfferOptions, Offers, type OffersOptions } from './offers.js'
import { type RangeOptions, RangeWriter } from './range-writer.js'

export type ModelsOptions = Omit<ModelResources, 'loops'> & OffersOptions & { settings: { maxStreams: number } }

/** The entry point of this folder: the models that one peer has open or shares. */
export class Models {
  readonly loops: LoopLimiter
  readonly #swarms: Swarms
  readonly #resources: ModelResources
  readonly #offers: Offers
  readonly #turns: MemoryTurns
  readonly #unclosed = new Set<{ close(): Promise<void> }>()

  constructor({ swarms, host, pool, memory, bytes, settings }: ModelsOptions) {
    this.loops = new LoopLimiter(settings.maxStreams, settings.timeoutMs)
    this.#swarms = swarms
    this.#resources = { pool, memory, bytes, settings, loops: this.loops }
    this.#offers = new Offers({ swarms, host, settings })
    this.#turns = new MemoryTurns(memory)
  }

  /**
   * Joins the ticket's swarm and fetches only the manifest, which is enough for `files` and `save`. Tensors can be asked
   * about after `chooseWeights`. If the caller already has the manifest and passes it as `known`, no peer is needed.
   */
  async open(ticket: Ticket, options: OpenOptions & { signal: AbortSignal }, known?: Manifest): Promise<OpenModel> {
    const hold = await this.#swarms.join(ticket, known, options.signal)
    try {
      const { manifest } = hold.swarm.content as Content
      const listing = new Listing(manifest, options)
      for (const warning of globWarnings(options, manifest.paths)) this.#resources.settings.onWarning(warning)
      return this.openOn(hold, listing, (...model) => new OpenModel(...model), ticket.peers)
    } catch (error) {
      await hold.release()
      throw error
    }
  }

  /** Opens files of this machine under a secret that no other peer has, not even one of the team. */
  async openSource(
    { manifest, layouts }: HashedSource,
    options: OpenOptions & { signal: AbortSignal },
  ): Promise<OpenModel> {
    const secret = new Uint8Array(randomBytes(SECRET_BYTES))
    const offer = await offerFiles(this.#swarms, manifest, layouts, [secret])
    try {
      const model = await this.open({ root: manifest.root, secret, peers: [] }, options)
      const close = model.close.bind(model)
      model.close = () => close().finally(offer.close)
      return model
    } catch (error) {
      await offer.close()
      throw error
    }
  }

  /** Opens a model on a swarm that has its manifest. Closing the model releases the hold. */
  openOn(
    { swarm, release }: Hold,
    listing: Listing,
    make: (...model: ConstructorParameters<typeof OpenModel>) => OpenModel,
    peers: Ticket['peers'] = [],
  ): OpenModel {
    const lease = {
      peers,
      borrow: () => this.#swarms.borrowable(swarm),
      release: () => release().finally(() => this.#unclosed.delete(model)),
    }
    const model = make(swarm, swarm.content as Content, listing, lease, this.#resources)
    this.#unclosed.add(model)
    return model
  }

  async share(source: HashedSource, options: OfferOptions): Promise<Share> {
    return this.#track(await this.#offers.share(source, options))
  }

  async republish(model: OpenModel, isPublic: boolean): Promise<Offer & { ticket: string }> {
    return this.#track(await this.#offers.republish(model, isPublic))
  }

  keepBlocks(model: OpenModel, folder: string): Promise<() => Promise<void>> {
    return keepModel(model, folder, this.#resources.settings)
  }

  writeRange(model: OpenModel, options: RangeOptions): Promise<void> {
    return new RangeWriter(model, this.#turns, options).run()
  }

  /** The files of a model that is shared or open. */
  pathsOf(root: string): string[] {
    const swarm = this.#swarms.all.find((each) => each.content !== undefined && each.root.toString() === root)
    return swarm?.content?.manifest.files.map(({ path }) => path) ?? []
  }

  /** Closes every model and share, and then throws the first failure, if there was one. */
  async close(): Promise<void> {
    const results = await Promise.allSettled([...this.#unclosed].map((each) => each.close()))
    for (const result of results) if (result.status === 'rejected') throw result.reason
  }

  /** Returns a copy of the offer that `close` will close too, and whose ticket is left out when it is logged. */
  #track<Tracked extends Offer & { ticket: string }>(offer: Tracked): Tracked {
    this.#unclosed.add(offer)
    return withTicketHidden({ ...offer, close: () => offer.close().finally(() => this.#unclosed.delete(offer)) })
  }
}
