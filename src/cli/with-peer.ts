import type { PeerOptions } from '../peer/api.js'
import { LocalPeer } from '../peer/peer.js'
import type { Run } from './output.js'

/** Gives `use` a peer that has not been started, and stops it whatever happens. */
export async function withPeer<Result>(
  options: PeerOptions,
  { output }: Run,
  use: (peer: LocalPeer) => Promise<Result>,
): Promise<Result> {
  const peer = new LocalPeer({ ...options, onWarning: (message) => output.warn(message) })
  try {
    return await use(peer)
  } finally {
    await peer.stop()
  }
}
