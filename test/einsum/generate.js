import { seededBytes } from '../support/random.js'

/** Seeded choices for building expressions. */
export function dice(seed) {
  const bytes = seededBytes(1 << 22, seed)
  let used = 0
  const below = (limit) => bytes.readUInt8(used++) % limit
  const pick = (items) => items[below(items.length)]
  const list = (length, make) => Array.from({ length }, (_, i) => make(i))
  const insert = (text, part) => {
    const at = below(text.length + 1)
    return text.slice(0, at) + part + text.slice(at)
  }
  /** An explicit output for these inputs, arrow included, or nothing for an implicit one. */
  const output = (inputs) => {
    if (below(4) === 0) return ''
    const kept = [...new Set(inputs.join('').replaceAll('.', ''))].filter(() => below(3) > 0).reduce(insert, '')
    return `->${below(4) > 0 ? insert(kept, '...') : kept}`
  }
  return { below, pick, list, insert, output }
}
