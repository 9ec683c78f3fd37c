import { execFileSync, spawnSync } from 'node:child_process'
import { symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it } from 'vitest'
import { markdownOf } from '../../scripts/api-reference/markdown.js'
import { GIVEN, PAGES } from '../../scripts/api-reference/pages.js'
import { folderOf } from '../support/folders.js'
import { textOf } from './page.js'

const ROOT = join(import.meta.dirname, '../..')

const pages = PAGES.map((page) => ({ ...page, modules: page.read() }))
const [library, python] = pages

/** Every function, type and method of a page. */
const entriesOf = ({ modules }) =>
  modules.flatMap(({ items }) => items.flatMap((item) => [item, ...(item.calls ?? [])]))
const examplesOf = (page) => entriesOf(page).filter(({ example }) => example)
const namesOf = (entries) => entries.map(({ name }) => name)

describe.each(pages)('$path', (page) => {
  it('is what the doc comments give today', () => {
    expect(textOf(page.path), 'the page is stale; run `npm run docs`').toBe(markdownOf(page))
  })

  it('describes every name and field', () => {
    const fields = entriesOf(page).flatMap(({ name, fields = [] }) =>
      fields.map((field) => ({ ...field, name: `${name}.${field.name}` })),
    )
    expect(namesOf([...entriesOf(page), ...fields].filter(({ text }) => !text))).toEqual([])
  })

  it('has an example for every call, which makes that call', () => {
    const calls = entriesOf(page).filter(({ signature }) => signature)
    const lacksExample = ({ name, example }) => !example?.includes(/(\w+)\W*$/.exec(name)[1])
    expect(namesOf(calls.filter(lacksExample))).toEqual([])
  })
})

it("has examples of the library that compile in a user's strict project", () => {
  const compilerOptions = { strict: true, exactOptionalPropertyTypes: true, module: 'nodenext', types: ['node'] }
  const project = folderOf({
    'package.json': JSON.stringify({ type: 'module' }),
    'tsconfig.json': JSON.stringify({ compilerOptions: { ...compilerOptions, noEmit: true, skipLibCheck: true } }),
    'given.ts': GIVEN,
    'node_modules/.keep': '',
    ...Object.fromEntries(examplesOf(library).map(({ name, example }) => [`${name}.ts`, example])),
  })
  symlinkSync(ROOT, join(project, 'node_modules/tensorswap'))
  symlinkSync(join(ROOT, 'node_modules/@types'), join(project, 'node_modules/@types'))
  const { stdout, status } = spawnSync(join(ROOT, 'node_modules/.bin/tsc'), { cwd: project, encoding: 'utf8' })
  expect({ stdout, status }).toEqual({ stdout: '', status: 0 })
})

it('has examples of the Python package that parse', () => {
  const parse = 'import ast, json, sys\nfor each in json.load(sys.stdin): ast.parse(each["example"], each["name"])'
  execFileSync('python3', ['-c', parse], { input: JSON.stringify(examplesOf(python)) })
})

it('lists every Python function and method that the compatibility report has', () => {
  const reported = [...textOf('test/compat/reports/python.txt').matchAll(/^tensorswap\.torch\.([\w.]*\b[a-z]\w*)\(/gm)]
  expect(reported.length).toBeGreaterThan(10)
  expect(namesOf(entriesOf(python))).toEqual(expect.arrayContaining(reported.map(([, name]) => name)))
})
