// How to tell a file that gives access to something from a file of a model, by its name or by what it holds.

import { TensorSwapError } from '../../errors.js'
import { decodeText } from '../../safetensors/decode-text.js'
import { keyIn, MAX_KEY_FILE_BYTES } from '../home/key-file.js'

/** Where well-known programs keep their credentials, as files or as folders. */
const CREDENTIAL_STORES = new Set(
  `.aws .azure .boto .config .docker .git-credentials .gnupg .huggingface .kaggle .kube .netrc _netrc .npmrc .oci
  .pgpass .pypirc .s3cfg .secrets .ssh .vault-token`.split(/\s+/),
)
/** What editors and people add to the name of a copy. */
const COPY_MARKS = /^#|(?:[~#]|\.~\d+~| copy| \(\d+\)|[._-](?:bak|backup|old|orig|save|sw[op]|\d+))+$/gi
const ENV_FILE = /^\.env(?![a-z])/i
const ENV_EXAMPLE = /[._-](?:example|sample|template|dist)(?:\.env)?$/i
const SHELL_HISTORY = /^\.\w+_history$/
/** These are names of other things too, so such a file is private only if it sets a variable. */
const MAYBE_ENV_FILE = /\.env(?:rc|ironment)?(?:[._-](?!(?:py|[jt]s|md)$)\w+)?$|\.flaskenv$/i
const ASSIGNMENT = /^[ \t]*(?:export[ \t]+)?\w+=\S/m

export const OWN_KEY = 'a TensorSwap key'

/**
 * A short prefix counts only where it does not go on from a word, as in `rlhf_`. These end in a letter or a digit and
 * are no words: an escape in a string or a URL, and a terminal's colour code.
 */
const NOT_IN_WORD = String.raw`(?<=^|[^A-Za-z0-9]|\\(?:[a-z]|x\w\w|u\w{4}|\d{1,3})|%\w\w|\[[\d;?]{0,32}[A-Za-z]|\(B)`

/** The start is looked at only once the prefix is found, which keeps the search fast. */
function token(prefix: string, rest: string): RegExp {
  return new RegExp(`${prefix}(?<=${NOT_IN_WORD}${prefix})${rest}`)
}

/** Each pattern needs a secret's full length, so that a page which only describes one is not taken for it. */
const SECRETS: [RegExp, string][] = [
  // The secret of a public model's ticket is all zeros, which base32 spells as a run of `a`.
  [/tswap1(?![a-z2-7]{0,200}a{48})[a-z2-7]{40}/i, 'a ticket'],
  [/tskey1[0-9a-f]{64}|^\{"format":\d+,"key":"[0-9a-f]{64}"/i, OWN_KEY],
  // A notebook keeps each line as a string of its own.
  [
    /-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\{1,2}[rn](?:",\s{0,32}")?){1,64}(?:[\w+/=]{32}|[\w-]{1,32}: )/,
    'a private key',
  ],
  [
    token('hf_', String.raw`(?:(?=\w{0,33}[a-z])(?=\w{0,33}[A-Z])[A-Za-z0-9]{34}|oauth_[\w.-]{34})`),
    'a Hugging Face token',
  ],
  [token('gh[pousr]_', '[A-Za-z0-9]{36}'), 'a GitHub token'],
  [/github_pat_\w{60}/, 'a GitHub token'],
  [/secret_?access_?key\\?["']?\s{0,8}[=:]\s{0,8}\\?["']?[A-Za-z0-9/+]{40}/i, 'an AWS key'],
]

/** What a file or a folder of this name is, if it is private. */
export function privateKindOf(name: string): string | undefined {
  const original = name.replace(COPY_MARKS, '')
  if (ENV_FILE.test(original) && !ENV_EXAMPLE.test(original)) return 'environment settings'
  if (SHELL_HISTORY.test(original)) return "a shell's history"
  return CREDENTIAL_STORES.has(original) ? 'where credentials are kept' : undefined
}

/** The kind of secret that starts in the text before `end`, if any. */
export function secretInText(text: string, end = text.length): string | undefined {
  return SECRETS.find(([pattern]) => (pattern.exec(text)?.index ?? end) < end)?.[1]
}

/** The kind of secret that a whole file holds, if any. A team's key file is an error: nothing may ever share that. */
export function secretInFile(name: string, bytes: Uint8Array): string | undefined {
  if (bytes.length <= MAX_KEY_FILE_BYTES && keyIn(bytes) !== undefined)
    throw new TensorSwapError('BAD_PATH', `${name} is a team's key, which is never shared; move it or exclude it`)
  const [text, original] = [decodeText(bytes), name.replace(COPY_MARKS, '')]
  const isEnvFile = MAYBE_ENV_FILE.test(original) && !ENV_EXAMPLE.test(original) && ASSIGNMENT.test(text)
  return isEnvFile ? 'environment settings' : secretInText(text)
}
