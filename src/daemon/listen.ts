import { once } from 'node:events'
import type { Server } from 'node:http'
import { type AddressInfo, isIPv6 } from 'node:net'
import type { Multiaddr } from '@multiformats/multiaddr'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'
import { hostOf, nameOf, portOf } from '../net/address.js'

export const MAX_CONNECTIONS = 256

export interface HttpServer {
  /** `host:port`, as it is bound. */
  address: string
  close(): void
}

/** `what` names the service in the error. */
export async function listen(
  server: Server,
  address: Multiaddr,
  what: string,
  onError: (error: Error) => void,
): Promise<HttpServer> {
  server.maxConnections = MAX_CONNECTIONS
  try {
    await once(server.listen(portOf(address), hostOf(address)), 'listening')
  } catch (error) {
    const why = errnoOf(error) === 'EADDRINUSE' ? 'the port is taken' : messageOf(error)
    throw new TensorSwapError('ADDRESS_UNAVAILABLE', `cannot serve ${what} at ${nameOf(address)}: ${why}`)
  }
  const { address: host, port } = server.on('error', onError).address() as AddressInfo
  return {
    address: `${isIPv6(host) ? `[${host}]` : host}:${port}`,
    close: () => server.close().closeAllConnections(),
  }
}
