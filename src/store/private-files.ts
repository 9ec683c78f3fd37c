// How to tell a file that gives access to something from a file of a model, by its name or by what it holds.
import { open } from 'node:fs/promises'
import { TensorSwapError } from '../errors.js'
import { keyIn, MAX_KEY_FILE_BYTES } from './key-file.js'
import { decodeText } from './saved-text.js'

/** Secrets are kept in small files, or in scripts and logs. A larger file is not read, as that would slow every share. */
const MAX_SEARCHED_BYTES = 256 * 1024

/** Where well-known programs keep their credentials, as files or as folders. */
const CREDENTIAL_STORES = new Set(
  `.aws .azure .boto .config .docker .git-credentials .gnupg .huggingface .kaggle .kube .netrc _netrc .npmrc .oci
  .pgpass .pypirc .s3cfg .secrets .ssh .vault-token`.split(/\s+/),
)
const ENV_FILE = /^\.env(?:$|[.-](?!(?:example|sample|template|dist)$))/
const SHELL_HISTORY = /^\.\w+_history$/
/** These are names of other things too, so such a file is private only if it sets a variable. */
const MAYBE_ENV_FILE = /(?:\.env|(?:^|\/)\.envrc)$/
const ASSIGNMENT = /^[ \t]*(?:export[ \t]+)?\w+=\S/m

export const OWN_KEY = 'a TensorSwap key'

/** Each needs a secret's full length, so that a page which only describes one is not taken for it. */
const SECRETS: [RegExp, string][] = [
  // The secret of a public model's ticket is all zeros, which base32 spells as a run of `a`.
  [/\btswap1(?![a-z2-7]{0,200}a{48})[a-z2-7]{40}/i, 'a ticket'],
  [/tskey1[0-9a-f]{64}|^\{"format":\d+,"key":"[0-9a-f]{64}"/i, OWN_KEY],
  [/-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/=]{32}|[\w-]+: )/, 'a private key'],
  [/\bhf_(?=\w{0,33}[a-z])(?=\w{0,33}[A-Z])[A-Za-z0-9]{34}|\bhf_oauth_[\w.-]{34}/, 'a Hugging Face token'],
  [/\bgh[pousr]_[A-Za-z0-9]{36}|\bgithub_pat_\w{60}/, 'a GitHub token'],
  [/secret_?access_?key["']?\s{0,8}[=:]\s{0,8}["']?[A-Za-z0-9/+]{40}/i, 'an AWS key'],
]

/** What a file or a folder of this name is, if it is private. */
export function privateKindOf(name: string): string | undefined {
  if (ENV_FILE.test(name)) return 'environment settings'
  if (SHELL_HISTORY.test(name)) return "a shell's history"
  return CREDENTIAL_STORES.has(name) ? 'where credentials are kept' : undefined
}

/** The kind of secret that a file holds, if any. A team's key file is an error: nothing may ever share that. */
export async function secretIn(name: string, path: string): Promise<string | undefined> {
  const handle = await open(path, 'r')
  try {
    const { size } = await handle.stat()
    if (size > MAX_SEARCHED_BYTES) return undefined
    const { buffer, bytesRead } = await handle.read(Buffer.allocUnsafe(size), 0, size, 0)
    const bytes = buffer.subarray(0, bytesRead)
    if (size <= MAX_KEY_FILE_BYTES && keyIn(bytes) !== undefined)
      throw new TensorSwapError('BAD_PATH', `${name} is a team's key, which is never shared; move it or exclude it`)
    const text = decodeText(bytes)
    if (MAYBE_ENV_FILE.test(name) && ASSIGNMENT.test(text)) return 'environment settings'
    return SECRETS.find(([pattern]) => pattern.test(text))?.[1]
  } finally {
    await handle.close()
  }
}
