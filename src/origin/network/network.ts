// The connections to an origin: kept alive, through the user's proxy, and checked against the user's certificates.
import type { Agent } from 'node:http'
import type { SecureContext } from 'node:tls'
import { errnoOf } from '../../errors.js'
import { httpFor } from '../../worker/address-space.js'
import { authoritiesOf } from './certificates.js'
import { ProxyError, type ProxySetting, proxyFor, type Variables } from './proxy.js'

/** Servers and NATs forget a connection that has been idle for about a minute. */
const IDLE_MS = 15_000
const UNKNOWN_AUTHORITY = /SELF_SIGNED|^UNABLE_TO_(GET_ISSUER|VERIFY_LEAF)|^CERT_(UNTRUSTED|SIGNATURE_FAILURE)$/
const BAD_CERTIFICATE = /^(CERT_|ERR_TLS_CERT_|INVALID_(CA|PURPOSE)$|HOSTNAME_MISMATCH$|PATH_LENGTH_EXCEEDED$)/

/** Nothing is read or loaded until a request needs it. An idle connection does not keep the process alive. */
export class Network {
  readonly #variables: Variables
  readonly #bundleVariable: string | undefined
  readonly #agents = new Map<string, Agent>()
  #trust: { context: SecureContext; variable: string | undefined } | undefined

  /** `bundleVariable` is the origin's own name for SSL_CERT_FILE, if it has one. */
  constructor(variables: Variables = process.env, bundleVariable?: string) {
    this.#variables = { ...variables }
    this.#bundleVariable = bundleVariable
  }

  /** The agent for an http or https URL. It throws `BAD_ARGUMENT` if a variable that applies has a bad value. */
  async agentFor(url: URL): Promise<Agent> {
    const proxy = this.proxyFor(url)
    const proxyAgent = proxy && (await import('./proxy-agents.js')).proxyAgent
    const key = `${url.protocol}${proxy?.variable ?? ''}`
    let agent = this.#agents.get(key)
    if (agent === undefined) {
      const isSecure = url.protocol === 'https:'
      const usesTls = isSecure || proxy?.url.protocol === 'https:'
      const options = { keepAlive: true, timeout: IDLE_MS, ...(usesTls && { secureContext: this.#secureContext() }) }
      agent = proxy && proxyAgent ? proxyAgent(proxy, isSecure, options) : new (httpFor(url).Agent)(options)
      this.#agents.set(key, agent)
    }
    return agent
  }

  proxyFor(url: URL): ProxySetting | undefined {
    return proxyFor(url, this.#variables)
  }

  /** A request that starts right after this gets a new connection. */
  closeIdle(): void {
    for (const agent of this.#agents.values())
      for (const socket of Object.values(agent.freeSockets).flat()) socket?.destroy()
  }

  /** If another try would fail as this one did, says what the cause is and what to do. Otherwise it returns undefined. */
  lastingFailure(error: unknown): string | undefined {
    const ofProxy = error instanceof ProxyError ? error : undefined
    if (ofProxy?.status === 407) return `${ofProxy.message}; check the user name and password in its address`
    if (ofProxy?.status !== undefined && ofProxy.status < 500 && ![408, 429].includes(ofProxy.status))
      return `${ofProxy.message}; have it allow this host, or add the host to NO_PROXY`
    const code = errnoOf(ofProxy?.cause ?? error) ?? ''
    const certificate = ofProxy === undefined ? 'its certificate' : "the proxy's certificate"
    if (UNKNOWN_AUTHORITY.test(code)) {
      const variable = this.#trust?.variable
      const advice = variable
        ? `add the authority that signed it to ${variable}`
        : `set ${this.#bundleVariable ?? 'SSL_CERT_FILE'} to a file with the authority that signed it`
      return `${certificate} is not trusted (${code}); ${advice}`
    }
    if (!BAD_CERTIFICATE.test(code)) return undefined
    return `${certificate} is not valid (${code}); check the host's name and this machine's clock`
  }

  /** One context serves every connection, since parsing a system's authorities takes tens of milliseconds. */
  #secureContext(): SecureContext {
    if (this.#trust === undefined) {
      const { pems, variable } = authoritiesOf(this.#variables, this.#bundleVariable)
      this.#trust = { context: process.getBuiltinModule('node:tls').createSecureContext({ ca: pems }), variable }
    }
    return this.#trust.context
  }
}
