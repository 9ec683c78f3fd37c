// The entry point of this folder. An origin is where a model comes from when no peer has it. hub/ and s3/ hold what is
// particular to each, and fetch/ gets the files of either.
import type { OpenOptions, Share, ShareOptions } from '../model/api.js'
import { Listing, subfolderOf } from '../model/listing.js'
import type { OpenModel } from '../model/model.js'
import type { OfferOptions } from '../model/offers.js'
import { parseTicket } from '../session/ticket.js'
import { escapeGlob } from '../store/glob.js'
import { globWarnings } from '../store/glob-warnings.js'
import type { HashedSource } from '../store/source/source.js'
import type { RepoTree } from '../team/catalog-entry.js'
import type { SignedEntry } from '../team/wire.js'
import type { Downloaded } from './fetch/download.js'
import { Membership } from './fetch/membership.js'
import type { Stored } from './fetch/version.js'
import { hubEnvironment } from './hub/environment.js'
import { askRevision } from './hub/repo.js'
import { type InTeam, type LocateOptions, type LocatingPeer, Locator, type OnDisk, type OpenEarly } from './locate.js'
import { parseOriginName } from './name.js'
import type { Puller, PullerOptions } from './pull/puller.js'
import { isS3Name } from './s3/name.js'

export type { LocateOptions }

type Abortable = { signal: AbortSignal }

export interface OriginsOptions extends LocatingPeer {
  /** Hashes a folder, as a share does. */
  read(dir: string, options: ShareOptions): Promise<HashedSource>
}

/** Shares, opens and finds models by the name that they have at an origin: `hf://org/name` or `s3://bucket/prefix`. */
export class Origins {
  readonly #options: OriginsOptions

  constructor(options: OriginsOptions) {
    this.#options = options
  }

  /** Gets the files onto this machine and shares them from there. The name is in the catalog until the share is closed. */
  async share(name: string, options: ShareOptions & Abortable): Promise<Share> {
    const { models, catalog, settings } = this.#options
    const found = await this.download(name, options)
    const share = await this.shareStored(found, options)
    for (const warning of globWarnings(options, models.pathsOf(share.root))) settings.onWarning(warning)
    const unlist = found.tree && (await catalog.list(await this.signEntry(found.tree, share.root)))
    return { ...share, close: () => share.close().finally(unlist) }
  }

  /**
   * From the team, this fetches only the manifest. From the origin it downloads the files, since a root needs their
   * hashes, unless the model is to be `early`.
   */
  async open(name: string, options: OpenOptions & LocateOptions): Promise<OpenModel> {
    const subfolder = subfolderOf(options)
    const within = subfolder && `${escapeGlob(subfolder)}/`
    const openEarly = options.early ? this.#earlyOpener(options) : undefined
    const found = await new Locator(this.#options, name, { ...options, within }).onDiskOrInTeam(options, openEarly)
    return 'model' in found ? found.model : this.#openStored(found, options)
  }

  /** Opens the team's copy if this machine lacks some of the files, and otherwise gets the files. */
  locate(name: string, options: LocateOptions): Promise<OnDisk | InTeam> {
    return new Locator(this.#options, name, options).onDiskOrInTeam({})
  }

  download(name: string, options: LocateOptions): Promise<OnDisk> {
    return new Locator(this.#options, name, options).onDisk()
  }

  async shareStored({ dir, include, source }: Stored, options: OfferOptions): Promise<Share> {
    const { models, read } = this.#options
    return models.share(source ?? (await read(dir, { include, signal: options.signal })), options)
  }

  /** Makes and signs the catalog entry of files that this peer shares under `root`. */
  signEntry(tree: RepoTree, root: string): Promise<SignedEntry> {
    const shared = new Set(this.#options.models.pathsOf(root))
    const files = tree.files.map((file) => ({ ...file, held: shared.has(file.path) }))
    return this.#options.catalog.sign({ ...tree, root, files })
  }

  async puller(options: PullerOptions): Promise<Puller> {
    return new (await import('./pull/puller.js')).Puller(this.#options, options)
  }

  /** Asks the origin once which version a name means. It uses neither this machine's copy nor the team. */
  async ask(name: string, options: Abortable & { timeoutMs: number }): Promise<{ endpoint: string; commit: string }> {
    const access = { ...parseOriginName(name), ...options, onWarning: this.#options.settings.onWarning, tries: 1 }
    if (isS3Name(name)) {
      const origin = await (await import('./s3/origin.js')).openS3(access.repo, access)
      return origin.list(() => false, access).finally(() => origin.close())
    }
    const environment = hubEnvironment()
    return { endpoint: environment.endpoint, commit: (await askRevision({ ...access, environment })).commit }
  }

  /** The stored files are shared for as long as the model is open, which makes them its source. */
  async #openStored(stored: Stored | Downloaded, options: OpenOptions & Abortable): Promise<OpenModel> {
    const share = await this.shareStored(stored, { signal: options.signal, isLocal: true })
    try {
      const model = await this.#options.models.open(parseTicket(share.ticket), options)
      if ('arrived' in stored) model.arrived = stored.arrived
      const close = model.close.bind(model)
      model.close = () => close().finally(share.close)
      return model
    } catch (error) {
      await share.close()
      throw error
    }
  }

  #earlyOpener(options: OpenOptions & LocateOptions): OpenEarly<{ model: OpenModel }> {
    const peer = this.#options
    const { signal, onWarning = peer.settings.onWarning } = options
    return async (version, isSupplied) => {
      const { EarlyModel } = await import('./fetch/early-model.js')
      const membership = await Membership.join(peer, version, { needed: version.picked, signal, isSupplied })
      try {
        const picked = new Set(version.picked.map(({ path }) => path))
        const listing = new Listing(membership.content.manifest, options, (path) => picked.has(path))
        for (const warning of globWarnings(options, [...picked])) onWarning(warning)
        const openStored = (stored: Stored): Promise<OpenModel> => this.#openStored(stored, options)
        const early = { peer, version, membership, onWarning, isSupplied, openStored }
        // The model's own fetch leaves the swarm, so its lease has nothing to release.
        const hold = { swarm: membership.swarm, release: async () => {} }
        return { model: peer.models.openOn(hold, listing, (...model) => new EarlyModel(early, ...model)) }
      } catch (error) {
        await membership.leave()
        throw error
      }
    }
  }
}
