// What the guards share. docs/contributing/releasing.md says how they are updated.
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { expect } from 'vitest'

const IS_UPDATING = process.env.UPDATE_COMPAT === '1'
const UPDATE = 'run `npm run compat:update`'

export const hex = (bytes) => Buffer.from(bytes).toString('hex')
export const unhex = (text) => new Uint8Array(Buffer.from(text, 'hex'))
export const textOf = (path) => readFileSync(new URL(`../../${path}`, import.meta.url), 'utf8')

/** What the pattern's group matches anywhere in a folder's files, once each. */
export function foundIn(folder, suffix, pattern) {
  const paths = readdirSync(new URL(`../../${folder}`, import.meta.url), { recursive: true })
  const texts = paths.filter((path) => path.endsWith(suffix)).map((path) => textOf(`${folder}/${path}`))
  return [...new Set(texts.flatMap((text) => [...text.matchAll(pattern)].map(([, found]) => found)))].sort()
}

/** A report describes today's release, so an update replaces it, and the diff shows what users will meet. */
export function expectReport(name, lines) {
  const [path, text] = [new URL(`reports/${name}.txt`, import.meta.url), `${lines.join('\n')}\n`]
  if (IS_UPDATING) writeFileSync(path, text)
  expect(text, `reports/${name}.txt differs; if that breaks no user, ${UPDATE}`).toBe(readFileSync(path, 'utf8'))
}

/** Samples stand for earlier releases, so an update only ever adds to them. */
export class Samples {
  #path
  #stored
  #read = new Set()

  constructor(family) {
    this.#path = new URL(`samples/${family}.json`, import.meta.url)
    this.#stored = existsSync(this.#path) ? JSON.parse(readFileSync(this.#path, 'utf8')) : {}
  }

  /** The sample of this name. `today` becomes it, if there is none and this is an update. */
  get(name, today) {
    if (!Object.hasOwn(this.#stored, name)) {
      if (!IS_UPDATING) throw new Error(`there is no sample of ${name}; ${UPDATE}`)
      this.#stored[name] = JSON.parse(JSON.stringify(today))
      writeFileSync(this.#path, `${JSON.stringify(this.#stored, null, 2)}\n`)
    }
    this.#read.add(name)
    return this.#stored[name]
  }

  /** For what must be written the same for ever, since older releases read it. */
  same(name, today) {
    const sample = this.get(name, today)
    expect(today, name).toEqual(sample)
    return sample
  }

  entries() {
    return Object.entries(this.#stored)
  }

  /** Samples that no test has asked for: today's code has lost what they stand for. */
  unread() {
    return Object.keys(this.#stored).filter((name) => !this.#read.has(name))
  }
}

/** Each leaf of a JSON value, as in `models[].root: string`. */
export function fieldsOf(value, path = '') {
  if (value === null || typeof value !== 'object') return [`${path}: ${value === null ? 'null' : typeof value}`]
  const step = (key) => (Array.isArray(value) ? `${path}[]` : path ? `${path}.${key}` : key)
  return [...new Set(Object.entries(value).flatMap(([key, item]) => fieldsOf(item, step(key))))].sort()
}

/** Puts `<name>` in place of each value, so that a sample holds nothing of the machine that made it. */
export function masked(text, values) {
  return Object.entries(values).reduce((result, [name, value]) => result.replaceAll(value, `<${name}>`), text)
}

export function unmasked(text, values) {
  return text.replace(/<([\w-]+)>/g, (mark, name) => values[name] ?? mark)
}
