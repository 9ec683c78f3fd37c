import { FairShare } from '../lane/fair-share.js'
import type { LimitLog } from '../limit-log.js'

const MAX_RECORDS_PER_PEER = 4096
const MAX_RECORDS = 65_536
/** The library's name for a provider record: what is provided, as one multihash, and by whom. */
const PROVIDER = /^(\/dht\/provider\/\w{1,128})\/(\w{1,128})$/

interface Pair {
  key: { toString(): string }
  value: Uint8Array
}

/** The part of a datastore that the DHT uses. It holds only provider records, and limits how many other peers add. */
export class DhtRecords {
  readonly #ownId: string
  readonly #byContent = new Map<string, Map<string, Pair>>()
  readonly #share: FairShare<string>

  constructor(ownId: string, tell: LimitLog) {
    this.#ownId = ownId
    const shares = { each: MAX_RECORDS_PER_PEER, all: MAX_RECORDS }
    this.#share = new FairShare(shares, (key, limit) => {
      this.delete(key)
      tell(shares[limit], `DHT records${limit === 'each' ? ' from one peer' : ''}`, 'the oldest is dropped')
    })
  }

  put(key: Pair['key'], value: Uint8Array): void {
    const [name, content, id] = PROVIDER.exec(key.toString()) ?? []
    if (name === undefined) throw new Error('only provider records are stored')
    if (id !== this.#ownId) this.#share.add(id, name)
    // The library's key and value are views, each of which would keep 8 KiB of Node's buffer pool.
    const pair = { key: name, value: new Uint8Array(value) }
    this.#byContent.set(content, (this.#byContent.get(content) ?? new Map()).set(id, pair))
  }

  get(): never {
    throw Object.assign(new Error('no value is stored'), { name: 'NotFoundError' })
  }

  delete(key: Pair['key']): void {
    const [name = '', content, id] = PROVIDER.exec(key.toString()) ?? []
    const providers = this.#byContent.get(content)
    this.#share.delete(id, name)
    if (providers?.delete(id) && providers.size === 0) this.#byContent.delete(content)
  }

  deleteAllOf(id: string): void {
    for (const key of this.#share.itemsOf(id)) this.delete(key)
  }

  /** The library asks either for one content's records, or for all of them when it looks for expired ones. */
  *query({ prefix }: { prefix: string }): Generator<Pair> {
    if (prefix === '/dht/provider') for (const providers of this.#byContent.values()) yield* providers.values()
    else yield* this.#byContent.get(prefix)?.values() ?? []
  }
}
