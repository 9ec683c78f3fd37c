// A stand-in for SGLang's route that reloads the weights from a folder.
import { once } from 'node:events'
import { existsSync } from 'node:fs'
import { createServer } from 'node:http'
import { isAbsolute, join } from 'node:path'
import { json } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'

function problemOf({ method, url, headers }, body) {
  if (method !== 'POST' || url !== '/update_weights_from_disk') return 'no such route'
  if (headers['content-type'] !== 'application/json') return 'not JSON'
  if (typeof body.weight_version !== 'string') return 'weight_version is not a string'
  return isAbsolute(body.model_path) && existsSync(join(body.model_path, 'config.json')) ? undefined : 'no config'
}

/** `loaded` is the body of the last request that succeeded. */
export async function startSglang() {
  const sglang = { address: '', loaded: undefined }
  const server = createServer(async (request, response) => {
    const body = await json(request)
    const problem = problemOf(request, body)
    if (problem === undefined) sglang.loaded = body
    response.writeHead(problem === undefined ? 200 : 400, { 'content-type': 'application/json' })
    response.end(JSON.stringify({ success: problem === undefined, message: problem ?? 'loaded' }))
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => server.close())
  sglang.address = `127.0.0.1:${server.address().port}`
  return sglang
}
