import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { createServer } from 'node:http'
import { join } from 'node:path'
import { onTestFinished, vi } from 'vitest'
import { sha256 } from '../support/folders.js'
import { scratch } from '../support/scratch.js'

export const REPO = 'org/model'
export const NAME = `hf://${REPO}`
const PAGE = 3

const sha1 = (bytes) => createHash('sha1').update(bytes).digest('hex')
const gitOid = (bytes) => sha1(Buffer.concat([Buffer.from(`blob ${bytes.length}\0`), bytes]))

export async function serve(handle) {
  const server = createServer(handle).listen(0, '127.0.0.1')
  await once(server, 'listening')
  onTestFinished(() => void server.close().closeAllConnections())
  return `http://127.0.0.1:${server.address().port}`
}

function itemOf([path, contents]) {
  const bytes = Buffer.from(contents)
  const item = { type: 'file', path, size: bytes.length, oid: gitOid(bytes) }
  return /\.(safetensors|bin)$/.test(path)
    ? { ...item, oid: sha1(path), lfs: { oid: sha256(bytes), size: item.size } }
    : item
}

/** A Hub with one repo. `intercept(request, response)` may answer first, by returning something. */
export async function startHub(files, intercept = () => {}) {
  const hub = { files, intercept, commit: sha1('first'), requests: [] }
  hub.downloads = () => hub.requests.filter(({ url }) => url.includes('/resolve/'))
  hub.url = await serve((request, response) => {
    hub.requests.push(request)
    if (hub.intercept(request, response)) return
    const { pathname, searchParams } = new URL(request.url, hub.url)
    const [, repo, kind, revision, path] = /^(?:\/api\/models)?\/(.+?)\/(revision|tree|resolve)\/([^/]+)\/?(.*)/.exec(
      pathname,
    )
    const refuse = (status, code) => response.writeHead(status, { 'x-error-code': code }).end()
    if (repo !== REPO) return refuse(401, 'RepoNotFound')
    if (revision !== 'main' && revision !== hub.commit) return refuse(404, 'RevisionNotFound')
    if (kind === 'revision') return response.end(JSON.stringify({ id: REPO, sha: hub.commit }))
    if (kind === 'tree') {
      const [from, items] = [Number(searchParams.get('cursor')), Object.entries(hub.files).map(itemOf)]
      if (from + PAGE < items.length)
        response.setHeader('link', `<${hub.url}${pathname}?cursor=${from + PAGE}>; rel="next"`)
      return response.end(JSON.stringify(items.slice(from, from + PAGE)))
    }
    const from = Number(/\d+/.exec(request.headers.range ?? '0'))
    response.writeHead(from > 0 ? 206 : 200).end(Buffer.from(hub.files[decodeURIComponent(path)]).subarray(from))
  })
  return hub
}

/** The variables of a user with an empty cache and no token. */
export function hubVariables(endpoint, more = {}) {
  const HF_HOME = scratch()
  const unset = {
    HF_TOKEN: undefined,
    HF_TOKEN_PATH: undefined,
    HUGGING_FACE_HUB_TOKEN: undefined,
    HF_HUB_OFFLINE: undefined,
  }
  return { ...unset, HF_ENDPOINT: endpoint, HF_HOME, HF_HUB_CACHE: join(HF_HOME, 'hub'), ...more }
}

/** Makes this process a user of `hub` with an empty cache, and returns the repo's folder in that. */
export function useHub(hub, more) {
  const variables = hubVariables(hub.url, more)
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value)
  hub.requests.length = 0
  return join(variables.HF_HUB_CACHE, 'models--org--model')
}
