import { randomBytes } from 'node:crypto'
import { link, open } from 'node:fs/promises'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { decodeText } from '../../safetensors/decode-text.js'
import { onDisk } from '../disk-error.js'
import { writeAtomically } from '../durable.js'
import { cleanWord } from '../saved-text.js'

const PREFIX = 'tskey1'
const KEY_BYTES = 32
export const MAX_KEY_FILE_BYTES = 1024

export function keyIn(contents: Uint8Array): Uint8Array | undefined {
  const word = cleanWord(decodeText(contents)).toLowerCase()
  const hex = word.startsWith(PREFIX) ? word.slice(PREFIX.length) : ''
  return hex.length === 2 * KEY_BYTES && /^[0-9a-f]+$/.test(hex) ? Buffer.from(hex, 'hex') : undefined
}

/** Never replaces a file: a lost team secret cannot be made again. */
export function writeKeyFile(path: string): Promise<void> {
  const place = (temporary: string): Promise<void> =>
    link(temporary, path).catch((error) => {
      throw errnoOf(error) === 'EEXIST'
        ? new TensorSwapError('BAD_PATH', `${path} exists already, and is left as it is`)
        : error
    })
  const text = `${PREFIX}${randomBytes(KEY_BYTES).toString('hex')}\n`
  return onDisk(`write ${path}`, () => writeAtomically(path, text, { mode: 0o600, place }))
}

/** Accepts only what `writeKeyFile` writes. A password is refused, since a peer could test guesses against our proofs. */
export function readKeyFile(path: string): Promise<Uint8Array> {
  return onDisk(`read ${path}`, async () => {
    const file = await open(path, 'r')
    const { buffer, bytesRead } = await file.read(Buffer.alloc(MAX_KEY_FILE_BYTES)).finally(() => file.close())
    const key = keyIn(buffer.subarray(0, bytesRead))
    if (key !== undefined) return key
    const message = `${path} holds no whole key, and a typed password is refused; make one with tensorswap keygen -o <file>`
    throw new TensorSwapError('BAD_ARGUMENT', message)
  })
}
