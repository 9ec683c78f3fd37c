// Proxies and certificates. test/interop/hub-network.test.js compares the choice of them with huggingface_hub's.
import { join } from 'node:path'
import { expect, it, vi } from 'vitest'
import { folderOf, sha256 } from '../support/folders.js'
import { makeAuthority, startProxy } from '../support/proxy.js'
import { seededBytes } from '../support/random.js'
import { startHub } from './stand-in.js'
import { startReader } from './start-reader.js'

const LFS = 'model.safetensors'
const FILES = { [LFS]: seededBytes(300_000, 'weights') }

async function secureHub(names) {
  const authority = makeAuthority(names)
  const hub = await startHub(FILES, undefined, { redirects: true, tls: authority.tls })
  return { authority, hub, env: { HF_ENDPOINT: hub.url, SSL_CERT_FILE: authority.file } }
}

const failureOf = (variables, options) => startReader(variables, options).catch((error) => error)

it.each(['http', 'https'])('keeps its tunnels through an %s proxy, which sees no token', async (scheme) => {
  const { authority, hub, env } = await secureHub()
  const proxy = await startProxy({ login: 'me:p@ss/', tls: scheme === 'https' && authority.tls })
  const HTTPS_PROXY = `${scheme}://me:p%40ss%2F@${proxy.host}`
  const { read } = await startReader({ ...env, HTTPS_PROXY, HF_TOKEN: 'hf_secret' })
  for (let round = 0; round < 3; round++) expect(sha256(await read(LFS))).toBe(sha256(FILES[LFS]))
  expect(proxy.requests.map(({ url }) => `https://${url}`)).toEqual([hub.url, hub.cdnUrl])
  expect(hub.counts.connections).toBe(2)
  expect(hub.requests[0].headers.authorization).toBe('Bearer hf_secret')
  expect(`${Buffer.concat(proxy.tunnelled)}${proxy.requests.map(({ rawHeaders }) => rawHeaders)}`).not.toContain('hf_')
  expect([...hub.requests, ...hub.cdnRequests].filter(({ headers }) => headers['proxy-authorization'])).toEqual([])
})

it('sends every request for an http endpoint through the proxy, and decides anew after a redirect', async () => {
  const [hub, proxy] = [await startHub(FILES, undefined, { redirects: true }), await startProxy({ login: 'a:b' })]
  const no_proxy = new URL(hub.cdnUrl).host
  const { read } = await startReader({ HF_ENDPOINT: hub.url, http_proxy: `a:b@${proxy.host}`, no_proxy })
  expect(sha256(await read(LFS))).toBe(sha256(FILES[LFS]))
  expect(proxy.requests.map(({ url }) => url)).toEqual(hub.requests.map(({ url }) => hub.url + url))
})

it.each([
  ['https', undefined, /the proxy in ALL_PROXY answers 407; check the user name and password/],
  ['http', undefined, /the proxy in ALL_PROXY answers 407; check the user name and password/],
  ['https', 403, /the proxy in ALL_PROXY answers 403; have it allow this host/],
])("asks once for %s, and does not take a proxy's refusal (%s) for the Hub's", async (scheme, status, message) => {
  const env = scheme === 'https' ? (await secureHub()).env : { HF_ENDPOINT: (await startHub(FILES)).url }
  const proxy = Object.assign(await startProxy({ login: 'me:right' }), { status })
  const error = await failureOf({ ...env, ALL_PROXY: `http://me:wrong@${proxy.host}` })
  expect(error).toMatchObject({ code: 'UNREACHABLE', retryable: false, message: expect.stringMatching(message) })
  expect([proxy.requests.length, error.message.includes('wrong')]).toEqual([1, false])
})

it('tries a failing proxy again, hangs up on a silent one, and never goes round it', async () => {
  const [{ hub, env }, proxy] = [await secureHub(), await startProxy()]
  proxy.status = 502
  expect((await failureOf({ ...env, HTTPS_PROXY: proxy.url }, { tries: 2 })).message).toMatch(/HTTPS_PROXY answers 502/)
  expect(proxy.requests).toHaveLength(2)
  proxy.isSilent = true
  const cancel = new AbortController()
  const failure = failureOf({ ...env, HTTPS_PROXY: proxy.url }, { signal: cancel.signal })
  await vi.waitUntil(() => proxy.requests.length === 3, { interval: 2, timeout: 30_000 })
  cancel.abort()
  expect((await failure).code).toBe('ABORTED')
  await vi.waitUntil(() => proxy.requests[2].socket.destroyed, { timeout: 10_000 })
  expect(hub.counts.connections).toBe(0)
})

it('names the variable that has a bad value, and connects to nothing', async () => {
  const { hub } = await secureHub()
  const dir = folderOf({ 'ca.pem': '-----BEGIN CERTIFICATE-----\nno\n-----END CERTIFICATE-----\n' })
  for (const [variable, value, problem] of [
    ['ALL_PROXY', 'socks5h://me:word@127.0.0.1:1', 'SOCKS proxy, which is not supported'],
    ['https_proxy', 'ftp://me:word@127.0.0.1:1', 'must be an http:// or https:// address'],
    ['HTTPS_PROXY', 'http://me:word@127.0.0.1:port', 'must be'],
    ['HTTPS_PROXY', 'http://me:word%@127.0.0.1:1', 'percent-encoded'],
    ['HTTPS_PROXY', 'http://127.0.0.1:1/word@127.0.0.1:1', 'percent-encoded'],
    ['SSL_CERT_FILE', join(dir, 'none'), 'ENOENT'],
    ['SSL_CERT_FILE', dir, 'EISDIR'],
    ['SSL_CERT_FILE', join(dir, 'ca.pem'), 'holds no certificate'],
    ['SSL_CERT_DIR', join(dir, 'none'), 'ENOENT'],
    ['SSL_CERT_DIR', dir, 'openssl rehash'],
  ]) {
    const { code, message } = await failureOf({ HF_ENDPOINT: hub.url, [variable]: value })
    expect([code, message], value).toEqual(['BAD_ARGUMENT', expect.stringMatching(`^${variable} .*${problem}`)])
    expect(message).not.toContain('word')
  }
  expect(hub.counts.connections).toBe(0)
})

it('tries a bad certificate once, and says what to set', async () => {
  const [{ hub, authority }, other, proxy] = [await secureHub(), await secureHub('DNS:other.test'), await startProxy()]
  for (const [variables, message] of [
    [{}, /its certificate is not trusted .*; set SSL_CERT_FILE to/],
    [{ HTTPS_PROXY: proxy.url }, /its certificate is not trusted/],
    [{ SSL_CERT_DIR: other.authority.folder }, /add the authority that signed it to SSL_CERT_DIR$/],
    [{ HTTPS_PROXY: (await startProxy(authority)).url }, /the proxy's certificate is not trusted/],
    [other.env, /its certificate is not valid \(ERR_TLS_CERT_ALTNAME_INVALID\)/],
    [{ ...other.env, HTTPS_PROXY: proxy.url }, /ERR_TLS_CERT_ALTNAME_INVALID/],
  ])
    expect((await failureOf({ HF_ENDPOINT: hub.url, ...variables })).message).toMatch(message)
  expect([hub, other.hub].map(({ counts }) => [counts.connections, counts.requests])).toEqual([
    [3, 0],
    [2, 0],
  ])
})

it("adds the authorities of NODE_EXTRA_CA_CERTS to the user's", async () => {
  const { authority, env } = await secureHub()
  const { read } = await startReader({
    ...env,
    SSL_CERT_FILE: makeAuthority().file,
    NODE_EXTRA_CA_CERTS: authority.file,
  })
  expect(await read(LFS, 0, 9)).toEqual(FILES[LFS].subarray(0, 9))
})
