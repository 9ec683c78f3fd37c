import { readFileSync } from 'node:fs'
import { expect } from 'vitest'

const FENCED = /^ *(`{3,}|~{3,})(\w*).*\n([\s\S]*?)^ *\1 *$/gm

export const textOf = (path) => readFileSync(new URL(`../../${path}`, import.meta.url), 'utf8')

export const withoutCode = (markdown) => markdown.replace(FENCED, '')

/** The code blocks of a page, in order. A block for several machines counts as one for each `# On …` comment in it. */
export function blocksOf(markdown) {
  return [...markdown.matchAll(FENCED)].flatMap(([, , , code]) => code.split(/\n(?=# On )/))
}

/** Gives a test the code blocks of a page. It must take every one, in the page's order, so that none goes unchecked. */
export class Page {
  #path
  #blocks
  #replacements = new Map()

  constructor(path) {
    this.#path = path
    this.#blocks = blocksOf(textOf(path))
  }

  /** Later blocks get `actual` where the page has `written`, which is a name or a port that a test cannot use. */
  replace(written, actual) {
    this.#replacements.set(written, actual)
  }

  /** The next block, which must contain `excerpt`. */
  next(excerpt) {
    const block = this.#blocks.shift()
    expect(block ?? '', `the next code block of ${this.#path}`).toContain(excerpt)
    return [...this.#replacements].reduce((code, [written, actual]) => code.replaceAll(written, actual), block)
  }

  expectNoneLeft() {
    expect(this.#blocks, `code blocks of ${this.#path} that its test does not run`).toEqual([])
  }
}
