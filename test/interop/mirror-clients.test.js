// Each client's result from the Hub itself is what it must get from a cold mirror, and again with the Hub down.
import { readdirSync } from 'node:fs'
import { join, relative } from 'node:path'
import { fileURLToPath } from 'node:url'
import { modelInfo, snapshotDownload } from '@huggingface/hub'
import { expect, it } from 'vitest'
import {
  CLIENTS_PYTHON,
  clientVariables,
  llamaComplete,
  startClient,
  startPullThrough,
} from '../mirror/pull-through.js'
import { startHub } from '../origin/stand-in.js'
import { digestsOf } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { scratch } from '../support/scratch.js'
import { filesIn } from '../support/stand-in-hub.js'

const CARDS = {
  classifier: { pipeline_tag: 'text-classification', library_name: 'transformers', tags: ['bert'] },
  embedder: { pipeline_tag: 'sentence-similarity', library_name: 'sentence-transformers' },
  painter: { library_name: 'diffusers' },
}

function python(script, args, env) {
  return startClient([CLIENTS_PYTHON, fileURLToPath(new URL(script, import.meta.url)), ...args], env).succeeded()
}

/** The files of each snapshot in a cache, and the names of their blobs. */
function cachedIn(cache) {
  return Object.entries(digestsOf(cache)).filter(([path]) => /^models--[^/]+\/(blobs|snapshots)\//.test(path))
}

async function useEveryClient(hubUrl) {
  const [env, llamaEnv, cacheDir] = [clientVariables(hubUrl), clientVariables(hubUrl), scratch()]
  const [libraries, snapshot, { task }] = await Promise.all([
    python('mirror-libraries.py', [], env),
    snapshotDownload({ repo: 'org/embedder', hubUrl, cacheDir }),
    modelInfo({ name: 'org/embedder', hubUrl }),
    llamaComplete('org/gguf:Q8_0', llamaEnv).succeeded(),
  ])
  return {
    ...libraries.events[0],
    javascript: [relative(cacheDir, snapshot), task],
    caches: [env.HF_HUB_CACHE, llamaEnv.HF_HUB_CACHE, cacheDir].map((cache) => Object.fromEntries(cachedIn(cache))),
  }
}

it.runIf(IS_LONG)('gives each client what the Hub gives it, when cold and with the Hub down', async () => {
  const models = scratch()
  await python('mirror-models.py', [models], { HF_HUB_OFFLINE: '1' })
  const repoOf = (name) => [`org/${name}`, { files: filesIn(join(models, name)), card: CARDS[name] }]
  const options = {
    others: Object.fromEntries(readdirSync(models).map(repoOf)),
    renamed: { classifier: 'org/classifier' },
  }
  const [direct, hub] = await Promise.all([startHub({}, undefined, options), startHub({}, undefined, options)])
  const mirror = await startPullThrough(hub)

  const [expected, cold] = await Promise.all([useEveryClient(direct.url), useEveryClient(mirror.url)])
  expect(expected).toMatchObject({
    pipeline: [{ label: expect.any(String) }],
  })
  expect(Object.keys(expected.caches[1]).join()).toContain('tiny-Q8_0.gguf')
  expect(cold).toEqual(expected)
  expect(hub.downloads().filter(({ url }) => /Q4_K_M|fp16/.test(url))).toEqual([])

  hub.close()
  await mirror.child.kill()
  expect(await useEveryClient((await startPullThrough(hub, { earlier: mirror })).url)).toEqual(expected)
})
