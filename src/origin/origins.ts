// The entry point of this folder. An origin is where a model comes from when no peer has it. The Hugging Face Hub is
// the only one, and hub/ holds everything that is particular to it.
import type { OpenOptions, Share, ShareOptions } from '../model/api.js'
import { subfolderOf } from '../model/listing.js'
import type { OpenModel } from '../model/model.js'
import { escapeGlob } from '../store/glob.js'
import { globWarnings } from '../store/glob-warnings.js'
import type { SignedEntry } from '../team/wire.js'
import { hubEnvironment } from './hub/environment.js'
import { type InCache, type InTeam, type LocateOptions, Locator, type LocatorOptions } from './hub/locate.js'
import { parseHubName } from './hub/name.js'
import { askRevision, type RepoTree } from './hub/repo.js'

export type { LocateOptions }

type Abortable = { signal: AbortSignal }

export interface OriginsOptions extends LocatorOptions {
  models: LocatorOptions['models'] & {
    share(dir: string, options: ShareOptions): Promise<Share>
    /** The files of a model that is shared or open. */
    pathsOf(root: string): string[]
  }
}

/** Shares, opens and finds models by the name that they have at an origin, such as `hf://org/name`. */
export class Origins {
  readonly #options: OriginsOptions

  constructor(options: OriginsOptions) {
    this.#options = options
  }

  /** Gets the files into the cache and shares them from there. The repo is in the catalog until the share is closed. */
  async share(name: string, options: ShareOptions & Abortable): Promise<Share> {
    const { models, catalog, settings } = this.#options
    const { dir, include, tree } = await new Locator(this.#options, name, options).intoCache()
    const share = await models.share(dir, { ...options, include, exclude: undefined })
    for (const warning of globWarnings(options, models.pathsOf(share.root))) settings.onWarning(warning)
    const unlist = tree && (await catalog.list(await this.signEntry(tree, share.root)))
    return { ...share, close: () => share.close().finally(unlist) }
  }

  /**
   * From the team, this fetches only the manifest. From the Hub it downloads the files, since a root needs their
   * hashes.
   */
  async open(name: string, options: OpenOptions & LocateOptions): Promise<OpenModel> {
    const subfolder = subfolderOf(options)
    const within = subfolder && `${escapeGlob(subfolder)}/`
    const found = await new Locator(this.#options, name, { ...options, within }).inCacheOrTeam(options)
    return 'model' in found ? found.model : this.#openInCache(found, options)
  }

  /** Opens the team's copy if the cache lacks some of the files, and otherwise gets the files into the cache. */
  locate(name: string, options: LocateOptions): Promise<InCache | InTeam> {
    return new Locator(this.#options, name, options).inCacheOrTeam({})
  }

  /** Makes and signs the catalog entry of a snapshot that this peer shares under `root`. */
  signEntry(tree: RepoTree, root: string): Promise<SignedEntry> {
    const shared = new Set(this.#options.models.pathsOf(root))
    const files = tree.files.map((file) => ({ ...file, held: shared.has(file.path) }))
    return this.#options.catalog.sign({ ...tree, root, files })
  }

  /** Asks the Hub once which commit a name means. It uses neither the cache nor the team. */
  async askHub(
    name: string,
    options: Abortable & { timeoutMs: number },
  ): Promise<{ endpoint: string; commit: string }> {
    const environment = hubEnvironment()
    const { onWarning } = this.#options.settings
    const { commit } = await askRevision({ ...parseHubName(name), ...options, environment, onWarning, tries: 1 })
    return { endpoint: environment.endpoint, commit }
  }

  /** The cached files are shared for as long as the model is open, which makes them its source. */
  async #openInCache({ dir, include }: InCache, options: OpenOptions): Promise<OpenModel> {
    const { models } = this.#options
    const share = await models.share(dir, { include, signal: options.signal })
    try {
      const model = await models.openFiles(share.ticket, options)
      const close = model.close.bind(model)
      model.close = () => close().finally(share.close)
      return model
    } catch (error) {
      await share.close()
      throw error
    }
  }
}
