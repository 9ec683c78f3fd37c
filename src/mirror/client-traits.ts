// How clients differ in what they can be sent. Each rule comes from running the client that it names.
import type { IncomingMessage } from 'node:http'

/**
 * The interim response that the client passes over while it waits for the real one. Python's http.client and llama.cpp
 * pass over only a 100, and Node's fetch, which is known by `Sec-Fetch-Mode`, fails on that one alone. A proxy may take
 * either for the final answer, and HTTP/1.0 has none.
 */
export function interimStatusFor({ httpVersion, headers }: IncomingMessage): 100 | 102 | undefined {
  const isProxied = ['via', 'forwarded', 'x-forwarded-for'].some((name) => name in headers)
  if (httpVersion !== '1.1' || isProxied) return undefined
  return 'sec-fetch-mode' in headers ? 102 : 100
}

/**
 * Whether the client can be made to drop what it has of a file. wget answers a 200 to its Range by skipping as many
 * bytes as it has, and aria2 goes on in bounded ranges, which cannot be told from those of any other reader.
 */
export function canStartAgain({ headers }: IncomingMessage): boolean {
  return !/^(wget|aria2)/i.test(headers['user-agent'] ?? '')
}
