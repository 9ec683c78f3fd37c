import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Model, Progress } from '../model/api.js'
import { encodeTicket } from '../session/ticket.js'
import { readManifest } from '../store/fetched/folder-state.js'
import { type Channel, modelSecret, type VersionRecord } from './record.js'
import type { FetchedVersion, VersionFetchPeer } from './version-fetch.js'

/**
 * Checks a version that an earlier run left, and serves it, or returns why it cannot. It repairs nothing, since it is
 * another peer that wants the version, and a file that differs may be the user's edit.
 */
export async function serveKept(
  peer: VersionFetchPeer,
  channel: Channel,
  { number, root, metadata }: VersionRecord,
  path: string,
  given: AbortSignal,
): Promise<FetchedVersion | TensorSwapError> {
  const changed = new AbortController()
  const signal = AbortSignal.any([given, changed.signal])
  const damage = new TensorSwapError('DAMAGED', `${path} has changed since it was fetched`)
  // A save reports no progress until it has hashed what is there.
  const onProgress = ({ doneBytes, totalBytes }: Progress): void => {
    if (doneBytes < totalBytes) changed.abort(damage)
  }
  let model: Model | undefined
  try {
    const known = await readManifest(path, root.toString())
    if (known === undefined) return damage
    const ticket = encodeTicket({ root, secret: modelSecret(channel, root), peers: [] })
    model = await peer.openFiles(ticket, { signal }, known)
    const { bytes, wireBytes } = await model.save(path, { signal, onProgress })
    return { model, version: { version: number, root: root.toString(), metadata, path, bytes, wireBytes } }
  } catch (error) {
    await model?.close()
    throwIfAborted(given)
    return asTensorSwapError(error)
  }
}
