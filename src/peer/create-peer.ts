// Apart from LocalPeer, so that users' type checkers never load the internal types.
import type * as api from './api.js'
import { LocalPeer } from './peer.js'

/**
 * Starts a peer, which listens until `stop()`. Unlike the command, it reads no option from a `TENSORSWAP_*` variable.
 *
 * @example
 * ```ts
 * import { createPeer } from 'tensorswap'
 *
 * const peer = await createPeer({ listen: [] }) // opens no port, and only dials out
 * const model = await peer.open(ticket)
 * await model.save('/models/smollm2')
 * await peer.stop()
 * ```
 */
export async function createPeer(options: api.PeerOptions = {}): Promise<api.Peer> {
  const peer = new LocalPeer(options)
  try {
    await peer.start()
  } catch (error) {
    await peer.stop()
    throw error
  }
  return {
    id: peer.id,
    get addrs() {
      return peer.addrs
    },
    share: (path, shareOptions) => peer.share(path, shareOptions),
    open: (ticket, openOptions) => peer.open(ticket, openOptions),
    publish: (name, source, publishOptions) => peer.publish(name, source, publishOptions),
    follow: (ticket, followOptions) => peer.follow(ticket, followOptions),
    createGroup: (groupOptions) => peer.createGroup(groupOptions),
    joinGroup: (ticket, joinOptions) => peer.joinGroup(ticket, joinOptions),
    stats: () => peer.stats(),
    stop: () => peer.stop(),
    [Symbol.asyncDispose]: () => peer.stop(),
  }
}
