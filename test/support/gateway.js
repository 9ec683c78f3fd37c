// An HTTP proxy that goes in front of the stand-in Hub or of SeaweedFS, so that both can be given the same faults.
import { EventEmitter, once } from 'node:events'
import { createServer, request as forward } from 'node:http'
import { setTimeout as sleep } from 'node:timers/promises'

/** A cut answer brings this much first, so that a client that resumes makes progress. */
const CUT_AFTER_BYTES = 300_000
/** A lie flips one bit at each multiple of this offset, which spoils every large block and no header. */
const LIE_EVERY_BYTES = 100_000

const asksForFile = ({ method, url }) => method === 'GET' && !/^\/api\/|[?&]list-type=/.test(url)

function falsified(chunk, offset) {
  const copy = Buffer.from(chunk)
  const first = Math.max(1, Math.ceil(offset / LIE_EVERY_BYTES)) * LIE_EVERY_BYTES
  for (let at = first - offset; at < copy.length; at += LIE_EVERY_BYTES) copy[at] ^= 1
  return copy
}

/**
 * It has a port for each of the origin's, and changes redirects to match. While they are in `faults`, these spoil the
 * requests for files:
 *
 * - `cut`: each answer is cut short.
 * - `stall`: an answer falls silent, and never goes on.
 * - `whole`: `Range` is ignored. S3's signature covers that header, so the bucket must be public.
 * - `busy`: the answer is the Hub's 429 or S3's `SlowDown`.
 * - `lie`: the weights are wrong, though their headers are right.
 *
 * It emits `fault` with the name each time that one has an effect, and `sent` after each piece of a file.
 */
export class Gateway extends EventEmitter {
  faults = new Set()
  /** The bytes of files that it has passed on. */
  sentBytes = 0
  bytesPerSecond = Number.POSITIVE_INFINITY
  /** May be set to change the text of a listing, or to add to the headers of an answer. */
  editListing
  headersFor
  #upstreams
  #servers = []
  #sending = new Set()
  #holdsAtBytes = Number.POSITIVE_INFINITY
  #freeAt = 0

  static async start(upstreams, host = '127.0.0.1') {
    const gateway = new Gateway().setMaxListeners(0)
    gateway.#upstreams = upstreams
    gateway.#servers = upstreams.map((upstream) =>
      createServer((request, response) => {
        gateway.#answer(upstream, request, response).catch(() => response.destroy())
      }).listen(0, host),
    )
    await Promise.all(gateway.#servers.map((server) => once(server, 'listening')))
    gateway.urls = gateway.#servers.map((server) => `http://${host}:${server.address().port}`)
    return gateway
  }

  async hasSent(bytes) {
    while (this.sentBytes < bytes) await once(this, 'sent')
  }

  /** Makes every answer wait once so many bytes have been sent, and resolves then. */
  holdAt(bytes) {
    this.#holdsAtBytes = bytes
    return this.hasSent(bytes)
  }

  release() {
    this.#holdsAtBytes = Number.POSITIVE_INFINITY
    this.emit('released')
  }

  /** Cuts the answers that are under way, so that their clients must ask again. */
  cutAll() {
    for (const response of this.#sending) response.destroy()
  }

  close() {
    for (const server of this.#servers) server.close().closeAllConnections()
  }

  #strikes(fault) {
    if (this.faults.has(fault)) this.emit('fault', fault)
    return this.faults.has(fault)
  }

  async #answer(upstream, request, response) {
    const { method, url } = request
    const { range, authorization, ...unsigned } = request.headers
    const isFile = asksForFile(request)
    if (isFile && this.#strikes('busy')) {
      if (!/^AWS/.test(authorization)) return response.writeHead(429, { 'retry-after': 1 }).end()
      return response.writeHead(503).end('<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>')
    }
    const headers = isFile && range && this.#strikes('whole') ? unsigned : request.headers
    const { hostname, port } = new URL(upstream)
    const asked = forward({ hostname, port, path: url, method, headers }).end()
    response.once('close', () => asked.on('error', () => {}).destroy())
    const [answer] = await once(asked, 'response')
    const answerHeaders = { ...answer.headers, ...this.headersFor?.(request) }
    for (const name of ['location', 'link'].filter((each) => each in answerHeaders))
      for (const [index, behind] of this.#upstreams.entries())
        answerHeaders[name] = answerHeaders[name].replace(behind, this.urls[index])
    if (isFile && answer.statusCode < 300)
      return this.#sendFile(request, answer, response.writeHead(answer.statusCode, answerHeaders))
    const text = Buffer.concat(await answer.toArray()).toString()
    if (method !== 'HEAD') delete answerHeaders['content-length']
    response.writeHead(answer.statusCode, answerHeaders).end(this.editListing?.(text) ?? text)
  }

  async #sendFile(request, answer, response) {
    this.#sending.add(response)
    const closed = once(response, 'close').finally(() => this.#sending.delete(response))
    const start = Number(/\d+/.exec(answer.headers['content-range'] ?? '0'))
    let offset = start
    for await (const chunk of answer) {
      await this.#turnOf(chunk.length)
      if (response.destroyed || this.#strikes('stall')) return closed
      if (offset - start >= CUT_AFTER_BYTES && this.#strikes('cut')) return response.destroy()
      const isLie = /\.safetensors(\?|$)/.test(request.url) && this.#strikes('lie')
      const written = new Promise((resolve) => response.write(isLie ? falsified(chunk, offset) : chunk, resolve))
      offset += chunk.length
      this.sentBytes += chunk.length
      this.emit('sent')
      await Promise.race([written, closed])
    }
    response.end()
  }

  async #turnOf(bytes) {
    const now = performance.now()
    this.#freeAt = Math.max(this.#freeAt, now) + (1000 * bytes) / this.bytesPerSecond
    if (this.#freeAt > now) await sleep(this.#freeAt - now)
    while (this.sentBytes >= this.#holdsAtBytes) await once(this, 'released')
  }
}
