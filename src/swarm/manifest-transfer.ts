import type { CID } from 'multiformats/cid'
import { ManifestCollector } from '../dag/collect.js'
import type { Manifest } from '../dag/manifest.js'
import type { MessageStream } from '../session/message-stream.js'
import type { ManifestPart } from '../session/wire.js'

/** A part is sent once it has this much. With one entry more it stays far below the limit on a message. */
const PART_BYTES = 256 * 1024

export async function sendManifest(stream: MessageStream, manifest: Manifest): Promise<void> {
  let entries: ManifestPart['entries'] = []
  let bytes = 0
  for (const entry of manifest.entries()) {
    entries.push(entry.bytes as Uint8Array<ArrayBuffer>)
    bytes += entry.bytes.length
    if (bytes < PART_BYTES) continue
    stream.send({ manifestPart: { entries, last: false } })
    entries = []
    bytes = 0
    await stream.drained()
    if (!stream.isOpen) return
  }
  stream.send({ manifestPart: { entries, last: true } })
}

/** A manifest on its way from one peer. */
export class ManifestRequest {
  readonly stream: MessageStream
  readonly #collector: ManifestCollector
  #takenBytes = 0
  #seenBytes = 0
  #silentMs = 0

  constructor(stream: MessageStream, root: CID) {
    this.stream = stream
    this.#collector = new ManifestCollector(root)
    stream.send({ manifestRequest: true })
  }

  get receivedBytes(): number {
    return this.#takenBytes + this.stream.partialBytes
  }

  /** The manifest, after the last part. Throws on anything that the root does not vouch for. */
  take({ entries, last }: ManifestPart): Manifest | undefined {
    for (const entry of entries) {
      this.#collector.add(entry)
      this.#takenBytes += entry.length
    }
    return last ? this.#collector.finish() : undefined
  }

  /** Returns how long nothing more of it has come. */
  tick(elapsedMs: number): number {
    this.#silentMs = this.receivedBytes > this.#seenBytes ? 0 : this.#silentMs + elapsedMs
    this.#seenBytes = Math.max(this.#seenBytes, this.receivedBytes)
    return this.#silentMs
  }
}
