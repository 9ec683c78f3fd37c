export interface Shares {
  /** The most items of one owner. */
  each: number
  /** The most items in all. */
  all: number
}

/**
 * Limits how many items, such as connections, other peers can make this one hold. A new item is always added, and at a
 * limit the oldest item of the owner with the most is evicted. Refusing new items would let one peer lock out the rest.
 */
export class FairShare<Item> {
  readonly #shares: Shares
  readonly #evict: (item: Item, limit: keyof Shares) => void
  readonly #byOwner = new Map<string, Set<Item>>()
  #size = 0

  constructor(shares: Shares, evict: (item: Item, limit: keyof Shares) => void) {
    this.#shares = shares
    this.#evict = evict
  }

  itemsOf(owner: string): Item[] {
    return [...(this.#byOwner.get(owner) ?? [])]
  }

  /** An item that is here already becomes its owner's newest. */
  add(owner: string, item: Item): void {
    this.delete(owner, item)
    if ((this.#byOwner.get(owner)?.size ?? 0) >= this.#shares.each) this.#evictFrom(owner, 'each')
    else if (this.#size >= this.#shares.all) this.#evictFrom(this.#fullest(), 'all')
    this.#byOwner.set(owner, (this.#byOwner.get(owner) ?? new Set<Item>()).add(item))
    this.#size++
  }

  delete(owner: string, item: Item): void {
    const items = this.#byOwner.get(owner)
    if (items?.delete(item)) this.#size--
    if (items?.size === 0) this.#byOwner.delete(owner)
  }

  #fullest(): string {
    let [fullest, most] = ['', 0]
    for (const [owner, { size }] of this.#byOwner) if (size > most) [fullest, most] = [owner, size]
    return fullest
  }

  #evictFrom(owner: string, limit: keyof Shares): void {
    const [oldest] = this.#byOwner.get(owner) as Set<Item>
    this.delete(owner, oldest)
    this.#evict(oldest, limit)
  }
}
