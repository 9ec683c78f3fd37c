// Which proxy a request goes through. The variables are read as huggingface_hub reads them. proxy-from-env differs: to
// it, a name in NO_PROXY covers no subdomain, a network means nothing, and a proxy with no scheme may be https.
import { BlockList, isIP } from 'node:net'
import { errnoOf, messageOf, TensorSwapError } from '../../errors.js'
import { cleanValue } from '../../store/saved-text.js'

export type Variables = Record<string, string | undefined>

export interface ProxySetting {
  /** The variable that names the proxy. Messages show this and never the address, which may hold a password. */
  variable: string
  url: URL
}

/** The proxy could not be reached, or answered with `status` in the origin's place. */
export class ProxyError extends Error {
  readonly status: number | undefined

  constructor(variable: string, { status, cause }: { status?: number; cause?: unknown }) {
    const problem = status === undefined ? `fails with ${errnoOf(cause) ?? messageOf(cause)}` : `answers ${status}`
    super(`the proxy in ${variable} ${problem}`, { cause })
    this.status = status
  }
}

/** The lower-case variable wins, even if it is empty. */
function settingOf(variables: Variables, name: string): { variable: string; value: string } | undefined {
  const variable = variables[name] === undefined ? name.toUpperCase() : name
  const value = cleanValue(variables[variable] ?? '')
  return value === '' ? undefined : { variable, value }
}

const withoutBrackets = (host: string): string => host.replace(/^\[(.*)\]$/, '$1')

function isInNetwork(host: string, address: string, prefix: string | undefined): boolean {
  const [family, bits] = isIP(address) === 4 ? (['ipv4', 32] as const) : (['ipv6', 128] as const)
  if (isIP(host) !== isIP(address) || Number(prefix ?? bits) > bits) return false
  const network = new BlockList()
  network.addSubnet(address, Number(prefix ?? bits), family)
  return network.check(host, family)
}

/** Whether one entry of NO_PROXY covers a URL. An entry that cannot be read covers nothing. */
function covers(entry: string, url: URL): boolean {
  if (entry === '*') return true
  const [, scheme, rest = '', prefix] = /^(?:(\w+):\/\/)?([^/]*)(?:\/(\d+)?)?$/.exec(entry) ?? []
  const [, name = rest, port] = (isIP(rest) === 0 && /^(.*):(\d+)$/.exec(rest)) || []
  if (scheme !== undefined && scheme !== 'all' && `${scheme}:` !== url.protocol) return false
  if (port !== undefined && port !== url.port) return false
  const [host, pattern] = [withoutBrackets(url.hostname), withoutBrackets(name)]
  if (isIP(pattern) !== 0) return isInNetwork(host, pattern, prefix)
  if (pattern === '' || prefix !== undefined) return false
  if (/^\*?\./.test(pattern)) return host.endsWith(pattern.replace('*', ''))
  const coversSubdomains = scheme === undefined && entry !== 'localhost'
  return host === pattern || (coversSubdomains && host.endsWith(`.${pattern}`))
}

function isDecodable(text: string): boolean {
  try {
    decodeURIComponent(text)
    return true
  } catch {
    return false
  }
}

/** Returns undefined for a direct connection. A proxy that applies and cannot be used is an error. */
export function proxyFor(url: URL, variables: Variables): ProxySetting | undefined {
  const setting = settingOf(variables, `${url.protocol.slice(0, -1)}_proxy`) ?? settingOf(variables, 'all_proxy')
  if (setting === undefined) return undefined
  const exempt = settingOf(variables, 'no_proxy')?.value.toLowerCase().split(',') ?? []
  if (exempt.some((entry) => covers(entry.trim(), url))) return undefined

  const { variable, value } = setting
  const bad = (problem: string) => new TensorSwapError('BAD_ARGUMENT', `${variable} ${problem}`)
  if (/^socks\w*:\/\//i.test(value))
    throw bad(`names a SOCKS proxy, which is not supported; name an HTTP proxy, or add ${url.hostname} to NO_PROXY`)
  const address = value.includes('://') ? value : `http://${value}`
  const proxy = URL.canParse(address) ? new URL(address) : undefined
  // A bare `/`, `?` or `#` in a password ends the host early, and the user's name would be taken for the proxy's.
  const isLoginCut = proxy !== undefined && `${proxy.pathname}${proxy.search}${proxy.hash}`.includes('@')
  if (!proxy || !/^https?:$/.test(proxy.protocol) || isLoginCut || !isDecodable(`${proxy.username}:${proxy.password}`))
    throw bad('must be an http:// or https:// address, with any special character of its login percent-encoded')
  return { variable, url: proxy }
}
