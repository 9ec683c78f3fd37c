import type { CID } from 'multiformats/cid'
import { cidOf } from '../dag/address.js'
import { ManifestCollector } from '../dag/collect.js'
import type { Manifest } from '../dag/manifest.js'
import { binaryText } from './message.js'

/**
 * A manifest that is fetched an entry at a time, by CID: the nodes as they are linked, and then the headers' leaves.
 */
export class ManifestFetch {
  readonly #collector: ManifestCollector
  readonly #want: (cid: string) => void
  #awaited = 1

  /** The caller wants the root. */
  constructor(root: CID, want: (cid: string) => void) {
    this.#collector = new ManifestCollector(root)
    this.#want = want
  }

  /**
   * Takes the answer to one want, and returns the manifest after the last. Throws if the tree is not one that we read.
   */
  take(bytes: Uint8Array): Manifest | undefined {
    let wanted = this.#collector.add(bytes)
    if (--this.#awaited + wanted.length === 0) wanted = this.#collector.missingLeaves()
    this.#awaited += wanted.length
    for (const address of wanted) this.#want(binaryText(cidOf(address).bytes))
    return this.#awaited === 0 ? this.#collector.finish() : undefined
  }
}
