// A made-up certificate authority, and an HTTP proxy that reaches only loopback.
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { mkdirSync, readFileSync } from 'node:fs'
import { createServer, request as httpRequest } from 'node:http'
import { createServer as createTlsServer } from 'node:https'
import { connect } from 'node:net'
import { join } from 'node:path'
import { onTestFinished } from 'vitest'
import { scratch } from './scratch.js'

/** `file` and `folder` hold the authority, as OpenSSL wants each. `tls` is a server's key and certificate for `names`. */
export function makeAuthority(names = 'IP:127.0.0.1') {
  const cwd = scratch()
  const openssl = (line) => execFileSync('openssl', line.split(' '), { cwd, stdio: 'pipe' })
  const make = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
  mkdirSync(join(cwd, 'trusted'))
  openssl(`${make} -subj /CN=${cwd.slice(-6)} -keyout ca.key -out trusted/ca.pem -addext keyUsage=keyCertSign`)
  const extensions = `-addext subjectAltName=${names} -addext basicConstraints=CA:FALSE`
  openssl(`${make} -subj /CN=server -keyout key -out cert -CA trusted/ca.pem -CAkey ca.key ${extensions}`)
  openssl('rehash trusted')
  const [key, cert] = ['key', 'cert'].map((name) => readFileSync(join(cwd, name)))
  return { file: join(cwd, 'trusted/ca.pem'), folder: join(cwd, 'trusted'), tls: { key, cert } }
}

/**
 * `requests` has those that it was sent, and `tunnelled` the bytes that clients sent through tunnels. It answers 407
 * without `login`, if that is given, and `status` to everything while that is set. While `isSilent`, it answers nothing.
 */
export async function startProxy({ login, tls } = {}) {
  const proxy = { requests: [], tunnelled: [], status: undefined, isSilent: false }
  const refusalOf = (request) => {
    proxy.requests.push(request)
    const isKnown = !login || request.headers['proxy-authorization'] === `Basic ${btoa(login)}`
    return proxy.status ?? (isKnown ? undefined : 407)
  }
  const server = (tls ? createTlsServer(tls) : createServer()).listen(0, '127.0.0.1')
  server.on('request', (request, response) => {
    const status = refusalOf(request)
    if (status) return response.writeHead(status).end()
    const { port, pathname, search } = new URL(request.url)
    const { method, headers } = request
    const onward = httpRequest({ host: '127.0.0.1', port, path: pathname + search, method, headers }, (answer) =>
      answer.pipe(response.writeHead(answer.statusCode, answer.headers)),
    )
    onward.on('error', () => response.destroy()).end()
  })
  server.on('connect', (request, client) => {
    const status = refusalOf(request)
    client.on('error', () => {})
    if (proxy.isSilent) return client.resume().on('end', () => client.destroy())
    if (status) return client.end(`HTTP/1.1 ${status} No\r\ncontent-length: 0\r\n\r\n`)
    const onward = connect(request.url.split(':').at(-1), '127.0.0.1', () => {
      client.write('HTTP/1.1 200 OK\r\n\r\n')
      client.on('data', (bytes) => proxy.tunnelled.push(bytes))
      client.pipe(onward).pipe(client)
    })
    onward.on('error', () => client.destroy())
    client.on('close', () => onward.destroy())
  })
  await once(server, 'listening')
  onTestFinished(() => {
    server.close().closeAllConnections()
    for (const { socket } of proxy.requests) socket.destroy()
  })
  proxy.host = `127.0.0.1:${server.address().port}`
  proxy.url = `${tls ? 'https' : 'http'}://${proxy.host}`
  return proxy
}
