import { createReadStream, existsSync } from 'node:fs'
import { addAbortSignal } from 'node:stream'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { parseModel } from '../peer/backend/inputs.js'
import { decodeText } from '../safetensors/decode-text.js'
import { diskError, onDisk } from '../store/disk-error.js'
import { writeAtomically } from '../store/durable.js'
import { cleanWord } from '../store/saved-text.js'

const MAX_TICKET_FILE_BYTES = 64 * 1024

function adviceOn(argument: string): string {
  if (/^s3[an]:|^https?:\/\/[^/]*\bs3\b/i.test(argument)) return '; write a model in S3 as s3://bucket/prefix'
  return /^\w[\w.-]*\/[\w.-]+$|^(https?:\/\/)?(huggingface|hf)\.co\//i.test(argument)
    ? '; write a Hub repo as hf://org/name'
    : ''
}

/** For an argument that may be a path or a model. Call it where no such path exists, to say so if it is no model either. */
export function checkIsModel(argument: string): void {
  if (/^(@|-$|tswap|Qm|baf|\/ipfs\/|ipfs:|hf:|s3:)/i.test(cleanWord(argument))) return
  // A long word may be a mangled ticket, which is a secret.
  const named = /\w{40}/.test(argument) ? 'that' : `'${argument}'`
  const advice = adviceOn(argument)
  throw new TensorSwapError('NOT_FOUND', `${named} is no file or folder here, and neither a ticket nor a root${advice}`)
}

export async function writeTicketFile(path: string | undefined, ticket: string): Promise<void> {
  if (path !== undefined) await onDisk(`write ${path}`, () => writeAtomically(path, `${ticket}\n`, { mode: 0o600 }))
}

/** A model argument is the ticket or root itself, or `@file` or `-` to read it from. `@file@7` adds the number. */
export async function modelText(argument: string, signal: AbortSignal): Promise<string> {
  if (argument !== '-' && !argument.startsWith('@')) {
    if (isModel(argument) || !existsSync(argument)) return argument
    throw new TensorSwapError('BAD_TICKET', `${argument} is a path; to read a ticket from a file, write @${argument}`)
  }
  const numbered = existsSync(argument.slice(1)) ? null : /^@(.+)(@\d+)$/.exec(argument)
  const name = argument === '-' ? 'standard input' : (numbered?.[1] ?? argument.slice(1))
  let bytes = Buffer.alloc(0)
  try {
    for await (const chunk of addAbortSignal(signal, argument === '-' ? process.stdin : createReadStream(name))) {
      bytes = Buffer.concat([bytes, chunk])
      if (bytes.length > MAX_TICKET_FILE_BYTES)
        throw new TensorSwapError('BAD_TICKET', `${name} is too long to be a ticket`)
      // `share` prints one line and then keeps its end of a pipe open.
      if (argument === '-' && bytes.at(-1) === 0x0a && isModel(bytes.toString())) break
    }
  } catch (error) {
    throwIfAborted(signal)
    throw diskError(error, `read ${name}`)
  }
  return decodeText(bytes) + (numbered?.[2] ?? '')
}

function isModel(text: string): boolean {
  try {
    return parseModel(text) !== undefined
  } catch {
    return false
  }
}
