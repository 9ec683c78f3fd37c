import { onTestFinished } from 'vitest'
import { Daemon } from '../../dist/daemon/daemon.js'
import { NAME } from '../origin/stand-in.js'
import { startLocalPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

/** A daemon in this process. `add` takes the stand-in's repo, unless it is given another order. */
export async function startMember(options, folder = scratch()) {
  const peer = await startLocalPeer(options, { isDaemon: true })
  const daemon = new Daemon(peer, folder, () => {})
  onTestFinished(() => daemon.stop())
  await daemon.restore()
  const add = (more) => daemon.add(more?.kind ? more : { kind: 'hub', name: NAME, ...more }, false, () => {})
  return { peer, daemon, folder, add, stop: () => daemon.stop().then(() => peer.stop()) }
}
