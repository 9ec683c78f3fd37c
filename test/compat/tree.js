// A folder as JSON: each file is `{ text }`, `{ base64 }` or `{ link }`.
import { isUtf8 } from 'node:buffer'
import { mkdirSync, readdirSync, readFileSync, readlinkSync, symlinkSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { scratch } from '../support/scratch.js'
import { fieldsOf, masked, unmasked } from './guard.js'

function entriesOf(dir, folder = '') {
  return readdirSync(join(dir, folder), { withFileTypes: true }).flatMap((entry) => {
    const path = join(folder, entry.name)
    if (entry.isDirectory()) return entriesOf(dir, path)
    if (entry.isSymbolicLink()) return [[path, { link: readlinkSync(join(dir, path)) }]]
    const bytes = readFileSync(join(dir, path))
    return [
      [path, isUtf8(bytes) && !bytes.includes(0) ? { text: String(bytes) } : { base64: bytes.toString('base64') }],
    ]
  })
}

export function treeOf(dir, values = {}) {
  return JSON.parse(masked(JSON.stringify(Object.fromEntries(entriesOf(dir))), values))
}

export function plant(tree, dir = scratch(), values = {}) {
  for (const [name, { text, base64, link }] of Object.entries(JSON.parse(unmasked(JSON.stringify(tree), values)))) {
    const path = join(dir, name)
    mkdirSync(dirname(path), { recursive: true })
    if (link === undefined) writeFileSync(path, text ?? Buffer.from(base64, 'base64'))
    else symlinkSync(link, path)
  }
  return dir
}

/** The kinds of file in a tree, and the fields of those that are records. */
export function layoutOf(tree) {
  const lines = Object.entries(tree).flatMap(([path, { text }]) => {
    const kind = path.replace(/baf\w{50,}|[0-9a-f]{16,}/g, '*')
    const record = /^\{"format":.*/.exec(text)?.[0]
    return [kind, ...(record ? fieldsOf(JSON.parse(record)).map((field) => `${kind} ${field}`) : [])]
  })
  return [...new Set(lines)].sort()
}
