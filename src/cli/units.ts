import parseDuration from 'parse-duration'
import { checkFolder } from '../arguments.js'
import { TensorSwapError } from '../errors.js'

export { spelledSize } from '../errors.js'

const QUANTITY = /^(\d+(?:\.\d*)?|\.\d+)\s*([a-z/]*)$/i
/** parse-duration skips what it does not understand, so a time must have this form first. Only its end may lack a unit. */
const TIME = /^(?:(?:\d+(?:\.\d*)?|\.\d+)\s*(?:(?:ms|s|sec|m|min|h|d)(?:\s*(?=\d)|$)|$))+$/i

export function badUsage(message: string): TensorSwapError {
  return new TensorSwapError('BAD_ARGUMENT', message)
}

function countable(amount: number, text: string, option: string): number {
  if (amount > Number.MAX_SAFE_INTEGER) throw badUsage(`${option} '${text}' is too large`)
  return Math.round(amount)
}

/** `M` and `MiB` are powers of 1,024, as rsync and Docker read them. `MB` is a power of 1,000. */
export function parseSize(text: string, option: string): number {
  const [, amount, unit] = QUANTITY.exec(text.trim()) ?? []
  const [, prefix, suffix] = /^([kmgt]?)(ib|i|b|)$/.exec(unit?.toLowerCase() ?? '?') ?? []
  if (prefix === undefined) throw badUsage(`${option} '${text}' is not a size; write it like 512M, 512MiB or 1.5g`)
  const power = prefix === '' ? 0 : 'kmgt'.indexOf(prefix) + 1
  return countable(Number(amount) * (suffix === 'b' ? 1000 : 1024) ** power, text, option)
}

/** In bytes a second. It is a size, unless it says `bit`, as in `200Mbit`; bits count in powers of 1,000. */
export function parseRate(text: string, option: string): number {
  const [, amount, unit] = QUANTITY.exec(text.trim()) ?? []
  const [, prefix, binary, noun] = /^([kmgt]?)(i?)(bits?|b|)(?:\/s|ps)?$/i.exec(unit ?? '?') ?? []
  if (prefix === undefined) throw badUsage(`${option} '${text}' is not a rate; write it like 25M, 25MB/s or 200Mbit`)
  // Most people mean bits by this, and some tools bytes.
  if (/^[kmgt]?bps$/i.test(unit) && !unit.includes('B'))
    throw badUsage(`${option} '${text}' could be bits or bytes; write ${amount}${prefix}bit or ${amount}${prefix}B`)
  const power = prefix === '' ? 0 : 'kmgt'.indexOf(prefix.toLowerCase()) + 1
  const bytes = (Number(amount) * (binary || !noun ? 1024 : 1000) ** power) / (/^bit/i.test(noun) ? 8 : 1)
  if (bytes < 1000) throw badUsage(`${option} '${text}' is under 1kB a second; leave it out for no limit`)
  return countable(bytes, text, option)
}

/** In milliseconds. A bare number is seconds, and parts add up, as in `1m30s`. */
export function parseTime(text: string, option: string): number {
  if (!TIME.test(text.trim())) throw badUsage(`${option} '${text}' is not a time; write it like 90s, 500ms or 2m`)
  const ms = parseDuration(text.trim().replace(/[\d.]$/, '$&s')) ?? 0
  if (ms < 1 || ms >= 2 ** 31) throw badUsage(`${option} '${text}' must be from 1ms to 24d`)
  return ms
}

/** Makes the parser of a flag that takes a whole number of at least 1. */
export function parseCount(flag: string): (text: string) => number {
  return (text) => {
    if (/^[1-9]\d{0,14}$/.test(text)) return Number(text)
    throw badUsage(`${flag} '${text}' is not a whole number of at least 1`)
  }
}

export function checkOutput(dir: string): void {
  if (dir === '') throw badUsage('-o needs a folder, and got an empty word')
  checkFolder('-o', dir)
}

export function parseLayers(text: string): { first: number; last: number } {
  const [, first, last = first] = /^(\d+)(?:\s*[-–]\s*(\d+))?$/.exec(text.trim()) ?? []
  if (first === undefined || Number(last) < Number(first)) {
    throw badUsage(`--layers '${text}' is not a range; write it like 16-31, or 7 for one layer`)
  }
  return { first: Number(first), last: countable(Number(last), text, '--layers') }
}

export function spelledTime(seconds: number): string {
  const whole = Math.round(seconds)
  if (whole < 60) return `${seconds < 10 ? seconds.toFixed(1) : whole} s`
  return whole < 3600
    ? `${Math.floor(whole / 60)} min ${whole % 60} s`
    : `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`
}

export function spelledCost(cost: number): string {
  return cost > 0 && cost < 0.0001 ? 'under 0.0001' : cost < 1 ? String(Number(cost.toPrecision(2))) : cost.toFixed(2)
}

export function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`
}
