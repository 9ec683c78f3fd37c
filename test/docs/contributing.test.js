import { existsSync, readdirSync } from 'node:fs'
import { expect, it } from 'vitest'
import { textOf, withoutCode } from './page.js'

const SOURCE = new URL('../../src/', import.meta.url)
const page = withoutCode(textOf('CONTRIBUTING.md'))
const map = [...page.matchAll(/^\| `src\/([\w-]+)\/` \|.*\| `(.+)` \|$/gm)].map(([, folder, start]) => ({
  folder,
  start,
}))

it('maps every folder of the source, in the order that the lint enforces', () => {
  const [layers] = /const LAYERS = \[[\s\S]*?\n\]/.exec(textOf('scripts/check-source.js'))
  const folders = readdirSync(SOURCE).filter((name) => !name.endsWith('.ts'))
  const inOrder = folders.toSorted((a, b) => layers.indexOf(`'${a}'`) - layers.indexOf(`'${b}'`))
  expect(map.map(({ folder }) => folder)).toEqual(inOrder)
  expect(map.filter(({ folder, start }) => !existsSync(new URL(`${folder}/${start}`, SOURCE)))).toEqual([])
})

it('names, in each numbered step, only what the files of that step have', () => {
  const steps = page.match(/^\| \d+ \|.*|^\d+\. .*(\n {3}.*)*/gm)
  expect(steps.length).toBeGreaterThan(30)
  const missing = steps.flatMap((step) => {
    const files = step.match(/(?<=`)((python\/)?src|native)\/[^`]+\.(ts|py|cc)(?=`)/g) ?? []
    const words = new Set(files.flatMap((file) => textOf(file).match(/\w+/g)))
    const names = files.length > 0 ? (step.match(/(?<=`)\w[\w.]*(?=`)/g) ?? []) : []
    return names
      .filter((name) => !name.split('.').every((word) => words.has(word)))
      .map((name) => `${name} in ${files}`)
  })
  expect(missing).toEqual([])
})
