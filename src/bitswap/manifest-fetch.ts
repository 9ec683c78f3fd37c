import type { CID } from 'multiformats/cid'
import { cidOf } from '../dag/address.js'
import { ManifestCollector } from '../dag/collect.js'
import type { Manifest } from '../dag/manifest.js'
import { inSlices } from '../slices.js'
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
   * Takes the answer to one want, and gives the manifest after the last. Rejects if the tree is not one that we read.
   */
  async take(bytes: Uint8Array): Promise<Manifest | undefined> {
    let wanted = this.#collector.add(bytes)
    // No want is outstanding during either pause, so no other answer comes meanwhile.
    if (--this.#awaited + wanted.length === 0) wanted = await inSlices(this.#collector.missingLeaves())
    this.#awaited += wanted.length
    for (const address of wanted) this.#want(binaryText(cidOf(address).bytes))
    return this.#awaited === 0 ? inSlices(this.#collector.finish()) : undefined
  }
}
