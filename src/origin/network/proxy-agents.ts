// Connections through a proxy. This file and its libraries load only when a proxy applies.
import type { Agent, AgentOptions, ClientRequest } from 'node:http'
import type { Socket } from 'node:net'
import type { SecureContext } from 'node:tls'
import { HttpProxyAgent } from 'http-proxy-agent'
import { HttpsProxyAgent } from 'https-proxy-agent'
import { ProxyError, type ProxySetting } from './proxy.js'

const CHECK_ABANDONED_MS = 100

type Options = AgentOptions & { secureContext?: SecureContext }
type Target = Parameters<HttpsProxyAgent<string>['connect']>[1]

/**
 * Makes one connection through the proxy, and blames the proxy if that fails. A request that has no socket yet emits
 * nothing when it is destroyed, so it is polled. Otherwise a silent proxy would keep the process alive.
 */
async function connected(
  agent: { connectOpts: object },
  { variable }: ProxySetting,
  request: ClientRequest,
  connect: () => Promise<Socket>,
): Promise<Socket> {
  const abandoned = new AbortController()
  const timer = setInterval(() => request.destroyed && abandoned.abort(), CHECK_ABANDONED_MS)
  // The libraries read these options before their first pause. How long to wait is for the request to decide.
  agent.connectOpts = { ...agent.connectOpts, signal: abandoned.signal, timeout: undefined }
  let status = 200
  request.once('proxyConnect', ({ statusCode = 200 }) => {
    status = statusCode
  })
  try {
    const socket = await connect()
    if (status === 200) return socket
    // The library would replay the proxy's refusal as if the origin had sent it.
    socket.destroy()
  } catch (error) {
    if (status === 200) throw new ProxyError(variable, { cause: error })
  } finally {
    clearInterval(timer)
  }
  throw new ProxyError(variable, { status })
}

/** An https request goes through a tunnel, so the proxy sees its host and nothing else. */
export function proxyAgent(proxy: ProxySetting, isSecure: boolean, options: Options): Agent {
  const Base = (isSecure ? HttpsProxyAgent : HttpProxyAgent) as typeof HttpsProxyAgent<string>
  class ThroughProxy extends Base {
    override connect(request: ClientRequest, target: Target): Promise<Socket> {
      // The library applies its own options only to the connection to the proxy.
      const trusting = { ...target, secureContext: options.secureContext }
      return connected(this, proxy, request, () => super.connect(request, trusting))
    }
  }
  return new ThroughProxy(proxy.url, options)
}
