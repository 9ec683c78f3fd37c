// What `peers` shows.
import { multiaddr } from '@multiformats/multiaddr'
import { nameOf } from '../host/address.js'
import type { LocalPeer } from '../peer/peer.js'
import { parseTicket } from '../session/ticket.js'
import { measureCapabilities } from '../store/machine/capabilities.js'
import type { Job } from './job.js'
import type { Cluster, Member } from './messages.js'

/** The daemon itself comes first. Its free disk is that of `folder`. */
export async function membersOf(peer: LocalPeer, folder: string, loadBytesPerSecond: number): Promise<Member[]> {
  const { id, addrs, settings } = peer
  const self: Member = {
    id,
    self: true,
    address: addrs.length === 0 ? '' : nameOf(multiaddr(addrs[0])),
    state: 'healthy',
    errorRate: 0,
    sessions: peer.stats().sessions,
    zone: settings.place.zone,
    egressCost: settings.place.egressCostPerGb,
    capabilities: await measureCapabilities(folder),
    loadBytesPerSecond,
  }
  return [self, ...peer.knownPeers().map((each) => ({ ...each, self: false }))]
}

/** `text` is a ticket or a root. Its manifest is fetched unless one of the jobs has it. */
export async function sizeUp(peer: LocalPeer, all: Job[], text: string): Promise<Cluster['model']> {
  const root = parseTicket(text).root.toString()
  const jobs = all.filter(({ record }) => record.root === root)
  for (const job of jobs) {
    const bytes = await job.modelBytes()
    if (bytes === undefined) continue
    return { root, bytes, isHeld: jobs.some(({ status }) => status.state === 'held' && status.totalBytes === bytes) }
  }
  const model = await peer.openFiles(text)
  const bytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
  await model.close()
  return { root, bytes, isHeld: false }
}
