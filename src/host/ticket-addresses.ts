import type { AddressManager } from '@libp2p/interface-internal'
import type { Host } from './host.js'

/**
 * Wraps the components so that a service advertises the addresses that tickets carry, and not all that libp2p knows.
 */
export function withTicketAddresses<Needs>(components: Needs, host: Host): Needs {
  const addressManager: Pick<AddressManager, 'getAddresses'> = { getAddresses: () => host.addresses }
  return Object.create(components as object, { addressManager: { value: addressManager } })
}
