// An S3 server on loopback that fails on cue, and answers as AWS does where SeaweedFS differs. It checks no signature.
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { createServer } from 'node:http'
import { createServer as createSecureServer } from 'node:https'
import { onTestFinished, vi } from 'vitest'
import { openS3 } from '../../dist/origin/s3/origin.js'
import { WITHOUT_AWS } from '../support/s3.js'

export const md5 = (bytes) => createHash('md5').update(bytes).digest('hex')

/** `{ A: 1 }` becomes `<A>1</A>`, and a list repeats its element. */
export function xml(fields) {
  const element = (name, value) => `<${name}>${typeof value === 'object' ? xml(value) : value}</${name}>`
  return Object.entries(fields)
    .flatMap(([name, values]) => [values ?? []].flat().map((value) => element(name, value)))
    .join('')
}

export function refuse(response, status, Code, headers = {}, fields = {}) {
  return response.writeHead(status, headers).end(xml({ Error: { Code, ...fields } }))
}

/** Answers as STS does, with keys that are named after the web identity's token. */
export function grantRole(response, token, lifeMs = 3_600_000) {
  const Expiration = new Date(Date.now() + lifeMs).toISOString()
  const Credentials = { AccessKeyId: token, SecretAccessKey: 'made-up', SessionToken: 'session', Expiration }
  return response.end(xml({ AssumeRoleWithWebIdentityResponse: { AssumeRoleWithWebIdentityResult: { Credentials } } }))
}

/** Sets variables until the test ends. */
export function setEnv(variables) {
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value)
  onTestFinished(() => vi.unstubAllEnvs())
}

export async function open(name, options = {}) {
  const lifetime = new AbortController()
  const origin = await openS3(name, { signal: lifetime.signal, timeoutMs: 20_000, onWarning() {}, ...options })
  onTestFinished(() => {
    lifetime.abort()
    origin.close()
  })
  return origin
}

export const list = async (name, isWanted = () => true) => (await open(name)).list(isWanted, { tries: 2 })

export async function readAll(origin, file, start = 0, end = file.size, signal = new AbortController().signal) {
  const chunks = []
  for await (const chunk of origin.read(file, start, end, signal)) chunks.push(Buffer.from(chunk))
  return Buffer.concat(chunks)
}

function answerListing({ objects, pageKeys }, { query }, response) {
  const keys = Object.keys(objects).filter((key) => key.startsWith(query.prefix))
  const from = Number(query['continuation-token'] ?? 0)
  const Contents = keys.slice(from, from + pageKeys).map((key) => {
    const { bytes, etag = md5(bytes), listed } = objects[key]
    return { Key: encodeURIComponent(key).replaceAll('%20', '+'), Size: bytes.length, ETag: `"${etag}"`, ...listed }
  })
  const IsTruncated = from + pageKeys < keys.length
  const NextContinuationToken = IsTruncated ? from + pageKeys : undefined
  response.end(
    xml({ ListBucketResult: { Name: 'b', EncodingType: 'url', IsTruncated, NextContinuationToken, Contents } }),
  )
}

function answerObject(object, { method, query, headers: asked }, response) {
  if (object === undefined) return refuse(response, 404, 'NoSuchKey')
  const { bytes, etag = md5(bytes), headers, parts } = object
  if ('attributes' in query) {
    if (parts === undefined) return refuse(response, 403, 'AccessDenied')
    const at = Number(asked['x-amz-part-number-marker'] ?? 0)
    const Part = parts.slice(at, at + 2).map((Size) => ({ Size }))
    const ObjectParts = { Part, IsTruncated: at + 2 < parts.length, NextPartNumberMarker: at + 2 }
    return response.end(xml({ GetObjectAttributesResponse: { ETag: etag, ObjectParts } }))
  }
  if ((asked['if-match'] ?? `"${etag}"`) !== `"${etag}"`) return refuse(response, 412, 'PreconditionFailed')
  const [first, last] = asked.range?.match(/\d+/g).map(Number) ?? [0, bytes.length - 1]
  const range = asked.range && { 'content-range': `bytes ${first}-${last}/${bytes.length}` }
  response.writeHead(range ? 206 : 200, { etag: `"${etag}"`, 'content-length': last + 1 - first, ...range, ...headers })
  response.end(method === 'HEAD' ? undefined : bytes.subarray(first, last + 1))
}

/**
 * Serves the bucket `b`, and points the AWS_* variables at it. An object is its bytes, or `{ bytes, etag, headers, listed,
 * parts }`. `intercept(request, response)` may change a request, or answer it and return something truthy.
 */
export async function startStandInS3(contents = {}, tls = undefined) {
  const entries = Object.entries(contents).map(([key, each]) => [key, each.bytes ? each : { bytes: Buffer.from(each) }])
  const s3 = {
    objects: Object.fromEntries(entries),
    requests: [],
    pageKeys: 1000,
    software: 'AmazonS3',
    intercept() {},
  }
  const serve = async (incoming, response) => {
    const url = new URL(incoming.url, 'http://any')
    const { method, headers, socket } = incoming
    const [, keyId, region] = /Credential=([^/]+)\/\d+\/([^/]+)/.exec(headers.authorization) ?? []
    const key = decodeURIComponent(url.pathname.slice('/b/'.length))
    const form = Object.fromEntries(new URLSearchParams(Buffer.concat(await incoming.toArray()).toString()))
    const query = Object.fromEntries(url.searchParams)
    const request = { method, url: incoming.url, headers, key, query, form, keyId, region, port: socket.remotePort }
    s3.requests.push(request)
    response.setHeader('server', s3.software)
    if (s3.intercept(request, response)) return
    if ('list-type' in query) answerListing(s3, request, response)
    else answerObject(s3.objects[key], request, response)
  }
  const server = (tls ? createSecureServer(tls, serve) : createServer(serve)).listen(0, '127.0.0.1')
  await once(server, 'listening')
  s3.stop = () => server.close().closeAllConnections()
  onTestFinished(s3.stop)
  s3.url = `${tls ? 'https' : 'http'}://127.0.0.1:${server.address().port}`
  const proxies = Object.keys(process.env).filter((name) => /_proxy$/i.test(name))
  s3.env = {
    ...WITHOUT_AWS,
    ...Object.fromEntries(proxies.map((name) => [name, undefined])),
    AWS_ACCESS_KEY_ID: 'made-up-key',
    AWS_SECRET_ACCESS_KEY: 'made-up-secret',
    AWS_ENDPOINT_URL: s3.url,
  }
  setEnv(s3.env)
  return s3
}
