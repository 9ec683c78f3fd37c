// A version's metadata. A record holds every value as text, and lists the keys whose text is a number.
import { badArgument } from '../arguments.js'
import { grouped, TensorSwapError } from '../errors.js'
import type { Version } from './api.js'

export const MAX_METADATA_BYTES = 64 * 1024
const NUMBER = /^(NaN|-?Infinity|-?\d+(\.\d+)?(e[+-]?\d+)?)$/

/** A number as Python has spelled it. JavaScript's own would lose the difference between 1.0 and 1. */
interface SpelledNumber {
  spelledNumber: string
}

export type GivenMetadata = Readonly<Record<string, string | number | SpelledNumber>>

export interface SpelledMetadata {
  texts: Record<string, string>
  numberKeys: string[]
}

function isNumberText(text: unknown): boolean {
  return typeof text === 'string' && NUMBER.test(text)
}

/** Digits alone stand for an exact integer, so a number that may have been rounded gets an exponent. */
function spelled(value: GivenMetadata[string]): string {
  if (typeof value === 'string') return value
  if (typeof value === 'object') return value.spelledNumber
  if (Object.is(value, -0)) return '-0.0'
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? value.toExponential() : String(value)
}

export function spellMetadata(metadata: GivenMetadata): SpelledMetadata {
  const entries = Object.entries(metadata)
  return {
    texts: Object.fromEntries(entries.map(([key, value]) => [key, spelled(value)])),
    numberKeys: entries.filter(([, value]) => typeof value !== 'string').map(([key]) => key),
  }
}

/** Throws if a text that is listed as a number is none. */
export function metadataOf({ texts, numberKeys }: SpelledMetadata): Version['metadata'] {
  const bad = numberKeys.find((key) => !isNumberText(texts[key]))
  if (bad !== undefined) throw badArgument(`metadata.${bad}`, 'a number', texts[bad])
  const numbers = numberKeys.map((key) => [key, Number(texts[key])])
  return { ...texts, ...Object.fromEntries(numbers) }
}

export function checkMetadata(metadata: unknown): GivenMetadata {
  const isPlain = typeof metadata === 'object' && metadata !== null && !(Symbol.iterator in metadata)
  if (!isPlain) throw badArgument('metadata', 'an object of strings and numbers', metadata)
  for (const [key, value] of Object.entries(metadata)) {
    if (typeof value !== 'string' && typeof value !== 'number' && !isNumberText(value?.spelledNumber))
      throw badArgument(`metadata.${key}`, 'a string or a number', value)
  }
  const copy: GivenMetadata = { ...metadata }
  if (Buffer.byteLength(JSON.stringify(spellMetadata(copy).texts)) <= MAX_METADATA_BYTES) return copy
  throw new TensorSwapError('TOO_LARGE', `metadata is over the limit of ${grouped(MAX_METADATA_BYTES)} bytes`)
}
