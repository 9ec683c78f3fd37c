import { type MulticastDNSComponents, mdns } from '@libp2p/mdns'
import type { Contact } from './address.js'
import type { Host } from './host.js'
import { withTicketAddresses } from './ticket-addresses.js'

const SERVICE = '_tensorswap._udp.local'
const ASK_EVERY_MS = 5000

/** Tells the local network this peer's id and private addresses, and nothing of its models. */
export async function startMdns(host: Host, onFound: (contact: Required<Contact>) => void): Promise<void> {
  await host.extend('mdns', (parts: MulticastDNSComponents) => {
    const discovery = mdns({ serviceTag: SERVICE, interval: ASK_EVERY_MS })(withTicketAddresses(parts, host))
    discovery.addEventListener('peer', ({ detail }) =>
      onFound({ id: detail.id.toString(), addresses: detail.multiaddrs }),
    )
    return discovery
  })
}
