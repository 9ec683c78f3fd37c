import { onTestFinished } from 'vitest'
import { hubEnvironment } from '../../dist/origin/hub/environment.js'
import { HubReader } from '../../dist/origin/hub/reader.js'
import { askRevision, filesAt } from '../../dist/origin/hub/repo.js'
import { scratch } from '../support/scratch.js'
import { REPO } from './stand-in.js'

/** Lists a repo and makes its reader. It sees `variables` alone, and none of this process's. */
export async function startReader(variables, options = {}) {
  const warnings = []
  const access = {
    repo: REPO,
    revision: 'main',
    environment: hubEnvironment({ HF_HOME: scratch(), ...variables }),
    signal: new AbortController().signal,
    timeoutMs: 30_000,
    onWarning: (message) => warnings.push(message),
    ...options,
  }
  const { commit } = await askRevision(access)
  const files = Object.fromEntries((await filesAt(access, commit)).map((file) => [file.path, file]))
  const reader = new HubReader(access, commit)
  onTestFinished(() => reader.close())
  const read = async (path, start = 0, end = files[path].size, signal = new AbortController().signal) => {
    const chunks = []
    for await (const chunk of reader.read(files[path], start, end, signal)) chunks.push(Buffer.from(chunk))
    return Buffer.concat(chunks)
  }
  return { access, reader, files, read, warnings }
}
