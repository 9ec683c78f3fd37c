// A repo's branches and tags, as the Hub lists them. They are in no catalog entry, so they are known only while it is up.
import { LRUCache } from 'lru-cache'
import { isHex, repoKey } from '../../team/catalog-entry.js'
import { fieldsOf, getJson } from '../hub/repo.js'
import { briefly } from '../team-inquiry.js'
import type { HubAccess } from './hub-access.js'

const REMEMBERED = { max: 256, ttl: 60_000 }

export type RepoRefs = Record<'branches' | 'tags', { name: string; commit: string }[]>

function refsIn(list: unknown): RepoRefs['tags'] {
  return (Array.isArray(list) ? list : []).flatMap((item) => {
    const { name, targetCommit: commit } = fieldsOf(item)
    return typeof name === 'string' && isHex(commit, 40) ? [{ name, commit }] : []
  })
}

export class HubRefs {
  readonly #hub: HubAccess
  readonly #known = new LRUCache<string, Promise<RepoRefs | undefined>>(REMEMBERED)

  constructor(hub: HubAccess) {
    this.#hub = hub
  }

  /** Undefined if the Hub may not be asked or gives none. The caller then lists what the team knows. */
  of(repo: string): Promise<RepoRefs | undefined> {
    if (!this.#hub.mayPull) return Promise.resolve(undefined)
    const refs = this.#known.get(repoKey(repo)) ?? this.#ask(repo).catch(() => undefined)
    if (!this.#known.has(repoKey(repo))) this.#known.set(repoKey(repo), refs)
    return refs
  }

  async #ask(repo: string): Promise<RepoRefs> {
    const access = this.#hub.to(repo, 'main')
    const { endpoint, network } = access.environment
    const asking = getJson({ ...access, ...briefly(access.timeoutMs) }, `${endpoint}/api/models/${repo}/refs`)
    const { branches, tags } = fieldsOf((await asking.finally(() => network.closeIdle())).value)
    return { branches: refsIn(branches), tags: refsIn(tags) }
  }
}
