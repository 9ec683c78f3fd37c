// Checks of the arguments that users pass to the library.
import { TensorSwapError } from './errors.js'

export const MAX_INT32 = 2 ** 31 - 1

/** JSON has no form for a bigint, nor for what is circular or nested too deep. */
function shown(value: unknown): string {
  try {
    return typeof value === 'number' || value === undefined ? String(value) : JSON.stringify(value)
  } catch {
    return `a value of type ${typeof value}`
  }
}

export function badArgument(name: string, expected: string, got: unknown): TensorSwapError {
  return new TensorSwapError('BAD_ARGUMENT', `${name} must be ${expected}, not ${shown(got)}`)
}

export function checkInteger(name: string, value: unknown, least: number, most = Number.MAX_SAFE_INTEGER): number {
  if (Number.isInteger(value) && (value as number) >= least && (value as number) <= most) return value as number
  const range = most === Number.MAX_SAFE_INTEGER ? `of at least ${least}` : `from ${least} to ${most}`
  throw badArgument(name, `an integer ${range}`, value)
}

export function checkDuration(name: string, value: unknown, least: number): number {
  if (typeof value === 'number' && value >= least && value <= MAX_INT32) return value
  throw badArgument(name, `from ${least} to ${MAX_INT32} milliseconds`, value)
}

export function checkStrings(name: string, value: unknown): string[] {
  if (Array.isArray(value) && value.every((item) => typeof item === 'string')) return value
  throw badArgument(name, 'an array of strings', value)
}

/** An address such as `s3://bucket/key` is also a valid relative path, and saving to that would look like an upload. */
export function checkFolder(name: string, value: unknown): void {
  if (typeof value !== 'string' || value === '') throw badArgument(name, 'a path', value)
  const [scheme] = /^[a-z][a-z\d+.-]+:\/\//i.exec(value) ?? []
  if (scheme === undefined) return
  const problem = `${name} must be a path on this machine, not an address that starts with ${scheme}`
  throw new TensorSwapError('BAD_ARGUMENT', `${problem}; TensorSwap does not upload`)
}

export function checkFlag(name: string, value: unknown): void {
  if (value !== undefined && typeof value !== 'boolean') throw badArgument(name, 'true or false', value)
}

export function oneOf<Value extends string>(name: string, value: unknown, allowed: Value[]): Value {
  if (allowed.includes(value as Value)) return value as Value
  throw badArgument(name, `one of ${allowed.join(', ')}`, value)
}

/** A misspelt option would otherwise be a silent default. */
export function checkKeys(what: string, options: object, known: readonly string[]): void {
  if (typeof options !== 'object' || options === null) throw badArgument(`the options of ${what}`, 'an object', options)
  const unknown = Object.keys(options).find((key) => !known.includes(key))
  if (unknown === undefined) return
  throw new TensorSwapError('BAD_ARGUMENT', `${what} has no option '${unknown}'; it takes ${known.join(', ')}`)
}
