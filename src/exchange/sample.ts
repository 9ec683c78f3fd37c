/** Up to `count` of the items, picked and ordered at random. */
export function sample<Item>(items: Iterable<Item>, count: number, random = Math.random): Item[] {
  const all = [...items]
  for (let at = 0; at < Math.min(count, all.length); at++) {
    const other = at + Math.floor(random() * (all.length - at))
    ;[all[at], all[other]] = [all[other], all[at]]
  }
  return all.slice(0, count)
}
