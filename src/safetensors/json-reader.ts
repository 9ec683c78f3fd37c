import { grouped } from '../errors.js'

/** The reference reader's limit, which also keeps `skip` off the end of the stack. */
const MAX_DEPTH = 127

const QUOTE = 0x22
const BACKSLASH = 0x5c
const ZERO = 0x30
const NINE = 0x39
const SCALAR = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y
const LONE_SURROGATE = /\p{Surrogate}/u

/**
 * Reads JSON a value at a time, and throws `SyntaxError` at anything else than what was asked for. `JSON.parse` would
 * hide what a header must be refused for: it drops repeated keys, reads `1.0` as 1 and rounds large integers.
 */
export class JsonReader {
  readonly #text: string
  #at = 0
  #depth = 0

  constructor(text: string) {
    this.#text = text
  }

  /** Calls `member` with each key; it must read or skip the value. */
  object(member: (key: string) => void): void {
    for (let key = this.firstKey(); key !== undefined; key = this.nextKey()) member(key)
  }

  /** Enters an object. Read or skip each key's value before `nextKey`. Both give undefined once the object has ended. */
  firstKey(): string | undefined {
    return this.#open('{', '}', 'an object') ? this.#key() : undefined
  }

  nextKey(): string | undefined {
    return this.#more('}') ? this.#key() : undefined
  }

  /** Whether the next value is of this kind. */
  isAt(kind: 'object' | 'string'): boolean {
    return this.#peek() === (kind === 'object' ? '{' : '"')
  }

  string(): string {
    if (this.#peek() !== '"') throw this.#unexpected('a string')
    const text = this.#text
    const start = this.#at
    let escaped = false
    let at = start + 1
    for (let code = text.charCodeAt(at); code !== QUOTE; code = text.charCodeAt(++at)) {
      if (code === BACKSLASH) {
        escaped = true
        at++
      } else if (!(code >= 0x20)) {
        this.#at = at
        throw this.#unexpected('the rest of a string')
      }
    }
    const value = escaped ? this.#unescape(text.slice(start, at + 1)) : text.slice(start + 1, at)
    this.#at = at + 1
    return value
  }

  /** A list of integers from 0 to 2^53 - 1, written as plain digits. */
  counts(): number[] {
    const counts: number[] = []
    if (!this.#open('[', ']', 'a list')) return counts
    do counts.push(this.#count())
    while (this.#more(']'))
    // A grown array keeps room for 17 elements, and a model may have half a million shapes.
    return counts.slice()
  }

  /** Reads the next value if it is `null`. */
  takeNull(): boolean {
    if (this.#peek() !== 'n' || !this.#text.startsWith('null', this.#at)) return false
    this.#at += 4
    return true
  }

  skip(): void {
    const first = this.#peek()
    if (first === '{') this.object(() => this.skip())
    else if (first === '"') this.string()
    else if (first === '[') {
      if (!this.#open('[', ']', 'a list')) return
      do this.skip()
      while (this.#more(']'))
    } else {
      const scalar = this.#scalar()
      if (scalar === undefined) throw this.#unexpected('a value')
      this.#at += scalar.length
    }
  }

  end(): void {
    if (this.#peek() !== '') throw this.#unexpected('nothing but spaces')
  }

  #key(): string {
    const key = this.string()
    if (!this.#take(':')) throw this.#unexpected("':'")
    return key
  }

  #count(): number {
    this.#peek()
    const text = this.#text
    const start = this.#at
    let at = start
    let value = 0
    for (let code = text.charCodeAt(at); code >= ZERO && code <= NINE; code = text.charCodeAt(++at)) {
      value = value * 10 + (code - ZERO)
    }
    const next = text.charAt(at)
    const padded = at > start + 1 && text.charCodeAt(start) === ZERO
    if (at === start || padded || next === '.' || next === 'e' || next === 'E' || value > Number.MAX_SAFE_INTEGER) {
      throw this.#unexpected('an integer from 0 to 2^53 - 1')
    }
    this.#at = at
    return value
  }

  #unescape(literal: string): string {
    let value: string
    try {
      value = JSON.parse(literal)
    } catch (cause) {
      throw new SyntaxError(`the string at character ${grouped(this.#at)} has an invalid escape`, { cause })
    }
    if (LONE_SURROGATE.test(value)) {
      throw new SyntaxError(`the string at character ${grouped(this.#at)} has half of a surrogate pair`)
    }
    return value
  }

  #scalar(): string | undefined {
    SCALAR.lastIndex = this.#at
    return SCALAR.exec(this.#text)?.[0]
  }

  /** Enters an object or a list, and tells whether it has a first item. */
  #open(opener: string, closer: string, expected: string): boolean {
    if (!this.#take(opener)) throw this.#unexpected(expected)
    if (this.#depth === MAX_DEPTH) throw new SyntaxError(`values are nested more than ${MAX_DEPTH} deep`)
    if (this.#take(closer)) return false
    this.#depth++
    return true
  }

  #more(closer: string): boolean {
    if (this.#take(',')) return true
    if (!this.#take(closer)) throw this.#unexpected(`',' or '${closer}'`)
    this.#depth--
    return false
  }

  #take(character: string): boolean {
    if (this.#peek() !== character) return false
    this.#at++
    return true
  }

  /** The next character that is not white space, or '' at the end. */
  #peek(): string {
    for (; ; this.#at++) {
      const character = this.#text.charAt(this.#at)
      if (character !== ' ' && character !== '\n' && character !== '\r' && character !== '\t') return character
    }
  }

  #unexpected(expected: string): SyntaxError {
    const ahead = this.#text.slice(this.#at, this.#at + 24)
    let found = ahead === '' ? 'the end' : JSON.stringify(ahead)
    if (ahead.startsWith('\ufeff')) found = 'a byte-order mark'
    if (ahead.startsWith('\0')) found = 'a NUL byte'
    return new SyntaxError(`expected ${expected} at character ${grouped(this.#at)}, found ${found}`)
  }
}

/** `JSON.parse` reads any depth, but writing the value out again would overflow the stack. */
export function isShallow(value: unknown, depth = 0): boolean {
  if (typeof value !== 'object' || value === null) return true
  return depth < MAX_DEPTH && Object.values(value).every((inner) => isShallow(inner, depth + 1))
}
