// The variables of huggingface_hub, read as it reads them.
import { existsSync, readFileSync } from 'node:fs'
import { readFile } from 'node:fs/promises'
import { userInfo } from 'node:os'
import { join, resolve } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { decodeText } from '../../safetensors/decode-text.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { userHome } from '../../store/home/home.js'
import { cleanValue } from '../../store/saved-text.js'
import { Network } from '../network/network.js'

const PASSWD = '/etc/passwd'

export interface HubEnvironment {
  /** The Hub's URL, with no slash at its end. */
  endpoint: string
  cache: string
  isOffline: boolean
  /** Whether a snapshot links to blobs. Otherwise it holds the files themselves. */
  usesSymlinks: boolean
  network: Network
  token(): Promise<string | undefined>
}

/** Node can look up only its own user, so other users' homes are read from /etc/passwd. */
function homeOf(user: string): string {
  if (user === '') return userHome('HF_HOME')
  const accounts = existsSync(PASSWD) ? readFileSync(PASSWD, 'utf8').split('\n') : []
  const home = accounts.find((line) => line.startsWith(`${user}:`))?.split(':')[5]
  if (home !== undefined) return home
  if (user === userInfo().username) return userInfo().homedir
  throw new TensorSwapError(
    'BAD_ARGUMENT',
    `cannot find ~${user}; write the whole path in the HF_ variable that has it`,
  )
}

/** As in Python, `~` and `$NAME` are expanded, and a variable that is not set stays as it is written. */
function expanded(text: string, env: Record<string, string | undefined>): string {
  const withVariables = text.replace(/\$(?:(\w+)|\{([^}]*)\})/g, (written, bare, braced) =>
    Object.hasOwn(env, bare ?? braced) ? (env[bare ?? braced] ?? written) : written,
  )
  return resolve(withVariables.replace(/^~([^/]*)/, (_, user) => homeOf(user)))
}

function isOn(text: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(text ?? '')
}

export function hubEnvironment(variables = process.env): HubEnvironment {
  const env = Object.fromEntries(Object.entries(variables).map(([name, value = '']) => [name, cleanValue(value)]))
  const pathOf = (text: string): string => expanded(text, variables)
  const home = pathOf(env.HF_HOME || join(env.XDG_CACHE_HOME || '~/.cache', 'huggingface'))
  const endpoint = (env.HF_ENDPOINT || 'https://huggingface.co').replace(/\/+$/, '')
  if (!/^https?:\/\/[^@/]+(\/|$)/.test(endpoint) || !URL.canParse(endpoint))
    throw new TensorSwapError('BAD_ARGUMENT', 'HF_ENDPOINT must be an http:// or https:// address, with no password')
  const token = async (): Promise<string | undefined> => {
    if (isOn(env.HF_HUB_DISABLE_IMPLICIT_TOKEN)) return undefined
    const path = pathOf(env.HF_TOKEN_PATH || join(home, 'token'))
    const given = env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN
    const saved = given ? undefined : await onDisk(`read ${path}`, () => ifPresent(readFile(path)))
    const text = saved === undefined ? given : cleanValue(decodeText(saved))
    // The token is checked here, because an HTTP client's error for a bad header may quote it.
    if (!text || /^[!-~]+$/.test(text)) return text || undefined
    throw new TensorSwapError('BAD_ARGUMENT', `${given ? 'HF_TOKEN' : path} holds characters that no token has`)
  }
  const cache = pathOf(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(home, 'hub'))
  const isOffline = isOn(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE)
  const usesSymlinks = !isOn(env.HF_HUB_DISABLE_SYMLINKS)
  return { endpoint, cache, token, isOffline, usesSymlinks, network: new Network(variables) }
}
