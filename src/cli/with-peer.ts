import type { PeerOptions } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import type { Run } from './output.js'

/** Gives `use` a peer that has not been started, and stops it whatever happens. */
export async function withPeer<Result>(
  options: PeerOptions,
  { output }: Run,
  use: (peer: Backend) => Promise<Result>,
): Promise<Result> {
  // A command's help and its bad input should not wait for the peer's code to load.
  const { createBackend } = await import('../peer/backend/create.js')
  const peer = createBackend({ ...options, onWarning: (message) => output.warn(message) })
  try {
    return await use(peer)
  } finally {
    await peer.stop()
  }
}
