// Writes the API reference from the doc comments in dist/ and the docstrings in python/. Usage: npm run docs
import { writeFileSync } from 'node:fs'
import { markdownOf } from './markdown.js'
import { PAGES } from './pages.js'

for (const page of PAGES) {
  writeFileSync(new URL(`../../${page.path}`, import.meta.url), markdownOf({ ...page, modules: page.read() }))
}
