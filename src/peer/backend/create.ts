import type { PeerOptions } from '../api.js'
import { LocalPeer } from '../peer.js'
import type { Backend } from './backend.js'

/** Checks the options, and makes a peer that has not been started. The caller must `stop` it in any case. */
export function createBackend(options: PeerOptions): Backend {
  return new LocalPeer(options)
}
