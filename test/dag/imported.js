import { importer } from 'ipfs-unixfs-importer'
import { fixedSize } from 'ipfs-unixfs-importer/chunker'
import { cidOf } from '../../dist/dag/address.js'
import { ManifestCollector } from '../../dist/dag/collect.js'
import { atOnce } from '../../dist/slices.js'

export const hexOf = (cid) => Buffer.from(cid.multihash.digest).toString('hex')

/** What the JS importer makes of `{ path: bytes }`, by default with dag-pb leaves. `stored` is keyed by `hexOf`. */
export async function imported(contents, { chunkSize = 50, metadata, ...options } = {}) {
  const stored = new Map()
  const store = { put: (cid, bytes) => stored.set(hexOf(cid), bytes) }
  const source = Object.entries(contents).map(([path, bytes]) => ({ path, content: Buffer.from(bytes), ...metadata }))
  const defaults = { cidVersion: 0, rawLeaves: false, wrapWithDirectory: true, chunker: fixedSize({ chunkSize }) }
  let root
  for await (const { cid } of importer(source, store, { ...defaults, ...options })) root = cid
  return { root, stored }
}

/** Reads a manifest by asking for what the collector says it needs. */
export function pull({ root, stored }) {
  const collector = new ManifestCollector(root)
  const asked = [root]
  for (const cid of asked) asked.push(...collector.add(stored.get(hexOf(cid))).map(cidOf))
  for (let leaves = atOnce(collector.missingLeaves()); leaves.length > 0; leaves = atOnce(collector.missingLeaves())) {
    for (const cid of leaves.map(cidOf)) {
      asked.push(cid)
      collector.add(stored.get(hexOf(cid)))
    }
  }
  return { manifest: atOnce(collector.finish()), asked }
}
