// Proxies and certificates, with huggingface_hub's behaviour as the expected value, and ranges of a real repo.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it } from 'vitest'
import { proxyFor } from '../../dist/origin/network/proxy.js'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { startReader } from '../origin/start-reader.js'
import { Child } from '../support/child.js'
import { digestsOf, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { snapshot } from '../support/hub.js'
import { cliGet } from '../support/peers.js'
import { makeAuthority, startProxy } from '../support/proxy.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

const FILES = { 'config.json': '{}', 'model.safetensors': tensorFile({ a: MIB }) }

async function inPython(request) {
  const script = fileURLToPath(new URL('./hub-network.py', import.meta.url))
  const input = JSON.stringify({ urls: [], routes: [], cases: [], ...request })
  const env = { ...hubVariables(request.endpoint), HF_HUB_DISABLE_TELEMETRY: '1' }
  return (await new Child([PYTHON, script], { input, env }).succeeded()).events[0]
}

it('sends the same addresses through a proxy as huggingface_hub', async () => {
  const hosts = 'hub.test cdn.hub.test myhub.test hub.test:8443 localhost a.localhost 10.1.2.3 10.1.2.3:8443 [fd00::1]'
  const urls = hosts.split(' ').flatMap((host) => [`https://${host}/a`, `http://${host}/a`])
  const exempt = [
    ...['*', 'other,*', 'hub.test', '.hub.test', '*.hub.test', 'HUB.test', 'a.test, hub.test ,', 'test', 'localhost'],
    ...['hub.test:8443', 'hub.test:443', 'https://hub.test', 'http://hub.test/', 'all://*.hub.test', 'hub.test/8'],
    ...['10.1.2.3', '10.1.2.3:8443', '10.0.0.0/8', '10.2.0.0/16', '10.0.0.0/40', 'fd00::1', '[fd00::1]', 'fd00::/8'],
    ...['a.test hub.test', ''],
  ]
  const [proxy, { file: SSL_CERT_FILE }] = ['http://127.0.0.1:1', makeAuthority()]
  const routes = [
    ...exempt.map((NO_PROXY) => ({ ALL_PROXY: proxy, NO_PROXY })),
    ...['http_proxy', 'HTTP_PROXY', 'https_proxy', 'HTTPS_PROXY', 'all_proxy'].map((name) => ({ [name]: proxy })),
    { HTTPS_PROXY: proxy, https_proxy: '' },
    { HTTPS_PROXY: '', ALL_PROXY: proxy },
    { ALL_PROXY: proxy, NO_PROXY: '*', no_proxy: 'hub.test' },
  ]
  const { proxied } = await inPython({ urls, routes: routes.map((route) => ({ ...route, SSL_CERT_FILE })) })
  for (const [index, route] of routes.entries())
    expect(
      urls.filter((url) => proxyFor(new URL(url), route)),
      JSON.stringify(route),
    ).toEqual(urls.filter((_, n) => proxied[index][n]))
})

it('reaches a Hub under the same proxies and certificates as huggingface_hub', async () => {
  const [authority, other] = [makeAuthority(), makeAuthority()]
  const hub = await startHub(FILES, undefined, { tls: authority.tls })
  const [open, withLogin] = [await startProxy(), await startProxy({ login: 'me:p@ss' })]
  const closed = Object.assign(await startProxy(), { status: 403 })
  const trusting = [
    { HTTPS_PROXY: closed.url },
    { HTTPS_PROXY: open.host },
    { HTTP_PROXY: closed.url },
    { HTTPS_PROXY: closed.url, https_proxy: open.url },
    { HTTPS_PROXY: open.url, ALL_PROXY: closed.url },
    { ALL_PROXY: closed.url, NO_PROXY: 'localhost' },
    { ALL_PROXY: closed.url, NO_PROXY: '127.0.0.0/8' },
    { HTTPS_PROXY: withLogin.url },
    { HTTPS_PROXY: `http://me:p%40ss@${withLogin.host}` },
    { HTTPS_PROXY: `http://me:p@ss@${withLogin.host}` },
    { HTTPS_PROXY: (await startProxy(authority)).url },
  ]
  const cases = [
    {},
    { SSL_CERT_FILE: authority.file },
    { SSL_CERT_FILE: join(scratch(), 'none') },
    { SSL_CERT_FILE: '', SSL_CERT_DIR: authority.folder },
    { SSL_CERT_FILE: other.file, SSL_CERT_DIR: authority.folder },
    { SSL_CERT_DIR: [other.folder, join(scratch(), 'none'), authority.folder].join(':') },
    { SSL_CERT_DIR: folderOf({ 'ca.pem': readFileSync(authority.file) }) },
    { REQUESTS_CA_BUNDLE: authority.file, CURL_CA_BUNDLE: authority.file },
    ...trusting.map((variables) => ({ ...variables, SSL_CERT_FILE: authority.file })),
  ]
  const { reached } = await inPython({ endpoint: hub.url, cases })
  expect(new Set(reached)).toEqual(new Set([true, false]))
  for (const [index, variables] of cases.entries()) {
    const started = await startReader({ HF_ENDPOINT: hub.url, ...variables }, { tries: 1 }).catch(() => undefined)
    expect(started !== undefined, JSON.stringify(variables)).toBe(reached[index])
  }
})

it('gets a model through a proxy from the command line', async () => {
  const [authority, proxy, out] = [makeAuthority(), await startProxy(), scratch()]
  const hub = await startHub(FILES, undefined, { redirects: true, tls: authority.tls })
  const variables = { https_proxy: proxy.url, no_proxy: '', SSL_CERT_FILE: authority.file }
  await cliGet(NAME, out, [], { env: hubVariables(hub.url, variables) })
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
  expect(proxy.requests).toHaveLength(hub.counts.connections)
})

it('reads the same ranges from a real repo as its files have', async () => {
  const repo = 'sentence-transformers/all-MiniLM-L6-v2'
  const paths = ['model.safetensors', 'tokenizer.json']
  const dir = snapshot(repo, paths)
  const { reader, read } = await startReader(process.env, { repo })
  for (const path of paths) {
    const bytes = readFileSync(join(dir, path))
    const starts = [0, 1, bytes.length >> 1, bytes.length - 100_000]
    const parts = await Promise.all(starts.map((start) => read(path, start, start + 100_000)))
    expect(parts.map(sha256)).toEqual(starts.map((start) => sha256(bytes.subarray(start, start + 100_000))))
  }
  expect(reader.ignoresRanges).toBe(false)
})
