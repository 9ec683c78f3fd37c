import { addressOf, DAG_PB, EMPTY_BLOCK } from './address.js'
import { type Child, encodeFile } from './encode-node.js'

export const LINKS_PER_NODE = 1024

/** Called for each node that is made, children before their parents. */
export type NodeSink = (node: Child, bytes: Uint8Array) => void

/** Names an encoded node and hands it to `sink`. */
export function seal(bytes: Uint8Array, children: Child[], size: number, sink?: NodeSink): Child {
  const tsize = children.reduce((sum, child) => sum + child.tsize, bytes.length)
  const node = { address: addressOf(DAG_PB, bytes), size, tsize }
  sink?.(node, bytes)
  return node
}

export function fileNode(children: Child[], sink?: NodeSink): Child {
  const size = children.reduce((sum, child) => sum + child.size, 0)
  return seal(encodeFile(children, size), children, size, sink)
}

/** The balanced file over `count` children, which are asked for in order: all at one depth, nodes filled from the left. */
export function balance(count: number, childAt: (index: number) => Child, sink?: NodeSink): Child {
  if (count === 0) return { address: EMPTY_BLOCK, size: 0, tsize: 0 }
  if (count === 1) return childAt(0)
  const level: Child[] = []
  for (let first = 0; first < count; first += LINKS_PER_NODE) {
    const children: Child[] = []
    for (let i = first; i < Math.min(count, first + LINKS_PER_NODE); i++) children.push(childAt(i))
    level.push(fileNode(children, sink))
  }
  return balance(level.length, (index) => level[index], sink)
}
