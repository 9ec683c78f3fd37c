import { existsSync, readdirSync } from 'node:fs'
import { posix } from 'node:path'
import { expect, it } from 'vitest'
import { textOf, withoutCode } from './page.js'

const ROOT = new URL('../../', import.meta.url)
const DOCS = readdirSync(new URL('docs', ROOT), { recursive: true })
  .filter((name) => name.endsWith('.md'))
  .map((name) => `docs/${name}`)
const PAGES = ['README.md', 'CONTRIBUTING.md', 'CHANGELOG.md', ...DOCS]

/** A path from the repository's root, in prose or in a command. One with a wildcard is checked up to its last folder. */
const REPOSITORY_PATH =
  /(?<![\w./~$>-])(?:\.ci|bench|bin|deploy|docs|examples|native|python|scripts|src|test)\/[\w./*{<-]*/g

const exists = (path) => existsSync(new URL(path, ROOT))
const proseOf = (page) => withoutCode(textOf(page))

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(page) {
  const anchors = new Set()
  for (const [, heading] of proseOf(page).matchAll(/^#+ (.+)$/gm)) {
    const anchor = heading
      .toLowerCase()
      .replace(/\]\(.*?\)|[^\p{L}\p{N}_ -]/gu, '')
      .replaceAll(' ', '-')
    let numbered = anchor
    for (let repeat = 1; anchors.has(numbered); repeat++) numbered = `${anchor}-${repeat}`
    anchors.add(numbered)
  }
  return anchors
}

/** A page's links within the repository. */
function linksOf(page) {
  const targets = [
    ...proseOf(page)
      .replace(/`[^`\n]*`/g, 'code')
      .matchAll(/\]\(([^)\s]+)\)/g),
  ].map(([, each]) => each)
  return targets
    .filter((target) => !/^[a-z]+:/.test(target))
    .map((target) => {
      const [file, anchor] = target.split('#')
      return { target, anchor, path: file ? posix.join(page, '..', file) : page }
    })
}

it.each(PAGES)('%s links only to files and headings that exist', (page) => {
  const isBroken = ({ path, anchor }) => !exists(path) || (anchor !== undefined && !anchorsOf(path).has(anchor))
  expect(
    linksOf(page)
      .filter(isBroken)
      .map(({ target }) => target),
  ).toEqual([])
})

// The changelog may name what an earlier release had.
it.each(PAGES.filter((page) => page !== 'CHANGELOG.md'))('%s names only paths and npm scripts that exist', (page) => {
  const text = textOf(page).replace(/\]\([^)]*\)/g, ']')
  const paths = (text.match(REPOSITORY_PATH) ?? []).map((path) => path.replace(/[^/]*[*{<].*|\.+$/, ''))
  expect(paths.filter((path) => !exists(path))).toEqual([])
  const { scripts } = JSON.parse(textOf('package.json'))
  const named = [...text.matchAll(/\bnpm run (?:-s )?([\w:-]*\w)/g)].map(([, name]) => name)
  expect(named.filter((name) => !(name in scripts))).toEqual([])
})

it('lists every page in the index', () => {
  const listed = ['docs/README.md', ...linksOf('docs/README.md').map(({ path }) => path)]
  expect(DOCS.filter((page) => !listed.includes(page))).toEqual([])
})
