import { once } from 'node:events'
import type { Server } from 'node:http'
import { type AddressInfo, isIPv6 } from 'node:net'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'
import { limitLog } from '../limit-log.js'
import type { ListenAddress } from '../peer/backend/inputs.js'

export const MAX_CONNECTIONS = 1024

export interface HttpServer {
  /** `host:port`, as it is bound. */
  address: string
  close(): void
}

/** `what` names the service in messages. */
export async function listen(
  server: Server,
  address: ListenAddress,
  what: string,
  onWarning: (message: string) => void,
): Promise<HttpServer> {
  const tell = limitLog(onWarning)
  server.maxConnections = MAX_CONNECTIONS
  server.on('drop', () => tell(MAX_CONNECTIONS, `connections for ${what}`, 'further ones are closed'))
  try {
    await once(server.listen(address.port, address.host), 'listening')
  } catch (error) {
    const why = errnoOf(error) === 'EADDRINUSE' ? 'the port is taken' : messageOf(error)
    throw new TensorSwapError('ADDRESS_UNAVAILABLE', `cannot serve ${what} at ${address.name}: ${why}`)
  }
  server.on('error', (error) => onWarning(`cannot serve ${what}: ${error.message}`))
  const { address: host, port } = server.address() as AddressInfo
  return {
    address: `${isIPv6(host) ? `[${host}]` : host}:${port}`,
    close: () => server.close().closeAllConnections(),
  }
}
