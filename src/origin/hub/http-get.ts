// A GET over node:http. Node's `fetch` parses HTTP in WebAssembly, for which V8 reserves up to 10 GiB of address space,
// so it cannot run under `ulimit -v`. Merely naming `Response` or `Headers` loads it.
import type { IncomingMessage } from 'node:http'
import { pipeline, type Readable } from 'node:stream'
import { createBrotliDecompress, createUnzip } from 'node:zlib'
import { httpFor } from '../../worker/address-space.js'

export interface HttpHeaders {
  /** `name` is in lower case. */
  get(name: string): string | null
}

export interface HttpAnswer {
  status: number
  headers: HttpHeaders
  /** Read it to its end, or destroy it. */
  body: Readable
}

/** A proxy in front of the Hub may compress what it was asked not to. */
function decoded(response: IncomingMessage): Readable {
  const encoding = response.headers['content-encoding']?.toLowerCase() ?? ''
  if (!/^(br|gzip|deflate)$/.test(encoding)) return response
  // The pipeline passes an error on to the stream that it returns.
  return pipeline(response, encoding === 'br' ? createBrotliDecompress() : createUnzip(), () => {})
}

/** Follows no redirect. The signal also ends a body that is being read. */
export function httpGet(url: URL, headers: Record<string, string>, signal: AbortSignal): Promise<HttpAnswer> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted()
    if (!/^https?:$/.test(url.protocol)) throw new Error('the address is not http or https')
    if (url.username !== '' || url.password !== '') throw new Error('the address has a login in it')
    const request = httpFor(url).request(url, { headers }, (response) => {
      const get = (name: string): string | null => response.headersDistinct[name]?.join(', ') ?? null
      resolve({ status: response.statusCode ?? 0, headers: { get }, body: decoded(response) })
    })
    // Node's own `signal` option throws an uncaught error if it aborts just as the answer ends.
    const abort = () => request.destroy()
    signal.addEventListener('abort', abort)
    request.on('error', reject).on('close', () => {
      signal.removeEventListener('abort', abort)
      // A request that is answered with a change of protocol closes with neither a response nor an error.
      reject(new Error('no answer'))
    })
    request.end()
  })
}
