// The variables of huggingface_hub, read as it reads them.
import { readFile } from 'node:fs/promises'
import { homedir } from 'node:os'
import { join, resolve } from 'node:path'
import { TensorSwapError } from '../errors.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { cleanValue, decodeText } from '../store/saved-text.js'

export interface HubEnvironment {
  /** With no slash at its end. */
  endpoint: string
  cache: string
  isOffline: boolean
  token(): Promise<string | undefined>
}

function pathOf(text: string): string {
  return resolve(text.replace(/^~(?=\/|$)/, homedir()))
}

function isOn(text: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(text ?? '')
}

export function hubEnvironment(variables = process.env): HubEnvironment {
  const env = Object.fromEntries(Object.entries(variables).map(([name, value = '']) => [name, cleanValue(value)]))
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
    // Left to fetch, a bad header is quoted in the error.
    if (!text || /^[!-~]+$/.test(text)) return text || undefined
    throw new TensorSwapError('BAD_ARGUMENT', `${given ? 'HF_TOKEN' : path} holds characters that no token has`)
  }
  const cache = pathOf(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(home, 'hub'))
  return { endpoint, cache, token, isOffline: isOn(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE) }
}
