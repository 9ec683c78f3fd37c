// The entry point of this folder, which fetches files for a daemon's Hub mirror. The daemon keeps the list of its pulls.
import type { TensorSwapError } from '../../errors.js'
import { hubEnvironment } from '../hub/environment.js'
import { offers } from './arrival.js'
import { HubAccess, type HubAccessOptions } from './hub-access.js'
import { HubRefs, type RepoRefs } from './hub-refs.js'
import { NotServed } from './not-served.js'
import { Pull } from './pull.js'
import type { PullContext, PullHooks, PullRecord } from './pull-context.js'
import { type FoundRepo, RepoFinder } from './repo-finder.js'
import type { PullingPeer } from './transfer.js'

export interface PullerOptions extends PullHooks, Pick<HubAccessOptions, 'mayPull' | 'mayUseToken'> {
  /** Whether new pulls go to the user's Hub cache. */
  usesHubCache: boolean
}

export class Puller {
  readonly #context: PullContext
  readonly #refs: HubRefs
  readonly #cache: string | undefined

  constructor(peer: PullingPeer, options: PullerOptions) {
    const { timeoutMs, onWarning } = peer.settings
    const hub = new HubAccess({ ...options, timeoutMs, onWarning })
    const { cache, usesSymlinks = true } = options.usesHubCache ? hubEnvironment() : {}
    const finder = new RepoFinder(peer, hub, options.signal)
    const refusalOf = (found: FoundRepo, path: string): TensorSwapError => this.#refusalOf(found, path)
    this.#cache = cache
    this.#refs = new HubRefs(hub)
    this.#context = {
      ...options,
      peer,
      hub,
      finder,
      usesSymlinks,
      arrivals: new Map(),
      clearings: new Map(),
      refusalOf,
    }
  }

  find(repo: string, revision: string): Promise<FoundRepo> {
    return this.#context.finder.find(repo, revision)
  }

  refs(repo: string): Promise<RepoRefs | undefined> {
    const { isTeamOnly } = this.#context.peer.catalog.pins.meaningOf(repo, 'main')
    return isTeamOnly ? Promise.resolve(undefined) : this.#refs.of(repo)
  }

  /** The team's entries that offer the file. */
  holdersOf({ entries }: FoundRepo, path: string): FoundRepo['entries'] {
    return entries.filter((entry) => offers(entry, path))
  }

  /** Throws if the file can come from neither the team nor the Hub. */
  checkSource(found: FoundRepo, path: string): void {
    if (found.whyNoHub !== undefined && this.holdersOf(found, path).length === 0) throw this.#refusalOf(found, path)
  }

  /** It writes nothing until a file is opened. In the user's cache, its folder is the one that the client uses. */
  create({ repo, askedAs, commit }: FoundRepo): Pull {
    const cache = this.#cache
    return this.restore({ repo, askedAs: cache === undefined ? repo : askedAs, commit, cache, names: [], files: [] })
  }

  restore(record: PullRecord): Pull {
    return new Pull(this.#context, record)
  }

  #refusalOf({ repo, commit, whyNoHub }: FoundRepo, path: string): TensorSwapError {
    if (whyNoHub === 'gated') return this.#context.hub.gated(repo)
    const advice = `run: tensorswap add hf://${repo}@${commit} --include '${path}', or start the daemon with --hub-pull`
    const problem = `no member that can be asked holds ${path} of ${repo}`
    return new NotServed('left-out', whyNoHub === 'off' ? `${problem}; ${advice}` : problem)
  }
}
