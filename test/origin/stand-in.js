import { once } from 'node:events'
import { createServer } from 'node:http'
import { join } from 'node:path'
import { onTestFinished, vi } from 'vitest'
import { scratch } from '../support/scratch.js'
import { REPO, startStandInHub } from '../support/stand-in-hub.js'

export { REPO }
export const NAME = `hf://${REPO}`

export async function serve(handle) {
  const server = createServer(handle).listen(0, '127.0.0.1')
  await once(server, 'listening')
  onTestFinished(() => void server.close().closeAllConnections())
  return `http://127.0.0.1:${server.address().port}`
}

/** A hub that lasts for one test. Unless `options` say otherwise, it serves every file itself, with no redirect. */
export async function startHub(files, intercept = () => {}, options = {}) {
  const hub = await startStandInHub(files, { redirects: false, intercept, ...options })
  onTestFinished(hub.close)
  return hub
}

/** A proxy that the tests are run behind could not reach a stand-in. */
const NO_PROXIES = Object.fromEntries(
  ['http_proxy', 'https_proxy', 'all_proxy'].flatMap((name) => [[name], [name.toUpperCase()]]),
)

/** The variables of a user with an empty cache and no token. */
export function hubVariables(endpoint, more = {}) {
  const HF_HOME = scratch()
  const unset = {
    ...(endpoint?.includes('//127.0.0.1') && NO_PROXIES),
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
