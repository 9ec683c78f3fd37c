import { fileURLToPath } from 'node:url'
import { onTestFinished } from 'vitest'
import { HTTP, startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, REPO } from '../origin/stand-in.js'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

/** `scripts/install-hub-clients.sh` installs these for the long tests. */
const installed = (path) => fileURLToPath(new URL(`../../.tools/${path}`, import.meta.url))
const LLAMA = installed('llama/bin/llama-completion')
export const CLIENTS_PYTHON = installed('hub-clients/bin/python')
export const OLD_HUB_PYTHON = installed('hub-0/bin/python')

const DOWNLOAD = 'import sys, huggingface_hub; print(huggingface_hub.hf_hub_download(*sys.argv[1:]))'

/** A daemon whose mirror pulls from `hub`. Given an `earlier` one that has ended, it takes over its home and port. */
export async function startPullThrough(hub, { flags = [], earlier } = {}) {
  const all = [...HTTP, '--hub', earlier?.hub ?? '127.0.0.1:0', '--hub-pull', ...flags]
  const daemon = await startDaemon(earlier?.home ?? scratch(), all, { env: hubVariables(hub.url) })
  const url = `http://${daemon.hub}`
  return { ...daemon, url, urlOf: (path, repo = REPO) => `${url}/${repo}/resolve/main/${path}` }
}

/** The variables of a client with an empty cache and its own default timeouts. */
export function clientVariables(url, more) {
  return hubVariables(url, {
    HF_HUB_ETAG_TIMEOUT: undefined,
    HF_HUB_DOWNLOAD_TIMEOUT: undefined,
    HF_HUB_DISABLE_XET: undefined,
    HF_HUB_DISABLE_PROGRESS_BARS: '1',
    HF_HUB_DISABLE_TELEMETRY: '1',
    HF_HUB_DISABLE_UPDATE_CHECK: '1',
    LLAMA_CACHE: undefined,
    MODEL_ENDPOINT: undefined,
    ...more,
  })
}

export function startClient(command, env) {
  const child = new Child(command, { env })
  onTestFinished(() => child.kill())
  return child
}

/** It prints the file's path. */
export function pythonDownload(path, env, { python = PYTHON, repo = REPO } = {}) {
  return startClient([python, '-c', DOWNLOAD, repo, path], env)
}

/** It succeeds once it has loaded the repo's model and made a few tokens. */
export function llamaComplete(repo, env) {
  return startClient([LLAMA, '-hf', repo, ...'-p hello -n 8 --temp 0 -t 1 -no-cnv --no-warmup'.split(' ')], env)
}

/**
 * Makes the hub hold back a file's bytes from `stallAt` on, until the function that is returned has been called. With
 * `isSpoiled`, the first byte of each file is wrong until then too.
 */
export function stall(hub, stallAt, { isSpoiled = false } = {}) {
  const { promise, resolve } = Promise.withResolvers()
  hub.onChunk = (bytes, { offset }) => {
    if (isSpoiled && offset === 0) return Buffer.concat([Buffer.of(~bytes[0]), bytes.subarray(1)])
    return offset >= stallAt ? promise : undefined
  }
  return () => {
    hub.onChunk = undefined
    resolve()
  }
}
