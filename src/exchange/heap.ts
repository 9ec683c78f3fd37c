/** A binary heap whose items can be removed from the middle. An item's key must not change while it is inside. */
export class Heap<Item> {
  readonly #items: Item[] = []
  readonly #positions = new Map<Item, number>()
  readonly #compare: (a: Item, b: Item) => number

  constructor(compare: (a: Item, b: Item) => number) {
    this.#compare = compare
  }

  get first(): Item | undefined {
    return this.#items[0]
  }

  get size(): number {
    return this.#items.length
  }

  add(item: Item): void {
    if (!this.#positions.has(item)) this.#settle(item, this.#items.push(item) - 1)
  }

  /** Returns whether the item was inside. */
  delete(item: Item): boolean {
    const position = this.#positions.get(item)
    if (position === undefined) return false
    this.#positions.delete(item)
    const last = this.#items.pop() as Item
    if (last !== item) this.#settle(last, position)
    return true
  }

  #settle(item: Item, start: number): void {
    const items = this.#items
    let at = start
    const move = (from: number): void => {
      items[at] = items[from]
      this.#positions.set(items[at], at)
      at = from
    }
    while (at > 0 && this.#compare(item, items[(at - 1) >> 1]) < 0) move((at - 1) >> 1)
    for (let child = 2 * at + 1; child < items.length; child = 2 * at + 1) {
      if (child + 1 < items.length && this.#compare(items[child + 1], items[child]) < 0) child++
      if (this.#compare(items[child], item) >= 0) break
      move(child)
    }
    items[at] = item
    this.#positions.set(item, at)
  }
}
