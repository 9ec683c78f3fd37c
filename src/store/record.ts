import { readFile } from 'node:fs/promises'
import { isWrongContent, TensorSwapError } from '../errors.js'
import { decodeText } from '../safetensors/decode-text.js'
import { isShallow } from '../safetensors/json-reader.js'
import { ifPresent } from './disk-error.js'

/** The version of everything that is stored. */
export const FORMAT = 1

/** Undefined if there is no such file. An editor may have saved it with a byte-order mark. */
export async function readRecordText(path: string): Promise<string | undefined> {
  const bytes = await ifPresent(readFile(path))
  return bytes && decodeText(bytes)
}

/** Parses a stored JSON object, and refuses one from a later release. */
export function parseRecord(text: string, path: string): Record<string, unknown> {
  let record: Record<string, unknown> | null
  try {
    record = JSON.parse(text)
  } catch {
    // The parser's error quotes the text, which may hold a key or a ticket.
    throw new TensorSwapError('DAMAGED', `${path} is damaged: it is not JSON`)
  }
  if (typeof record?.format !== 'number') throw new TensorSwapError('DAMAGED', `${path} is damaged: it has no format`)
  if (record.format !== FORMAT) {
    const message = `${path} is in format ${record.format}, and this release reads ${FORMAT}; upgrade tensorswap`
    throw new TensorSwapError('UNSUPPORTED_FORMAT', message)
  }
  if (!isShallow(record)) throw new TensorSwapError('DAMAGED', `${path} is damaged: it is nested too deeply`)
  return record
}

/** Gives undefined in place of a stored thing that is damaged. A failure to read it, which may pass, is still thrown. */
export function unlessWrong<Stored>(reading: Promise<Stored>): Promise<Stored | undefined> {
  return reading.catch((error) => {
    if (isWrongContent(error)) return undefined
    throw error
  })
}
