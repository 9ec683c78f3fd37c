// Reads the declarations in dist, as tsc lays them out: each starts in the first column.
import { posix } from 'node:path'
import { textOf } from './guard.js'

const DECLARED = /^(export )?(?:declare )?(?:abstract )?(?:class|const|enum|function|interface|type) (\w+)/
const PASSED = /^(import|export) (?:type )?(\*|\{[^}]*\})(?: as \w+)?(?: from '([^']+)')?;/

/** `names` maps each name in a file to `{ file, name, text }`, or to `{ from, name }` if it is another file's. */
function parse(file) {
  const [names, exported] = [new Map(), new Set()]
  const text = textOf(file).replace(/^ *\/\*\*[\s\S]*?\*\/\n|^ *#private;\n/gm, '')
  for (const statement of text.trim().split(/\n(?=[a-z])/)) {
    const [, isExported, name] = DECLARED.exec(statement) ?? []
    const [, verb, list, source] = PASSED.exec(statement) ?? []
    if (name !== undefined) {
      const overloads = names.get(name)?.text.concat('\n') ?? ''
      names.set(name, { file, name, text: overloads + statement.replace(/^(export )?(declare )?/, '') })
      if (isExported) exported.add(name)
    } else if (source !== undefined) {
      const from = source.startsWith('.') ? posix.join(file, '..', source.replace(/\.js$/, '.d.ts')) : source
      const items = list === '*' ? [...parse(from).exported] : (list.match(/\w[\w ]*\w|\w/g) ?? [])
      for (const item of items) {
        const [theirs, ours = theirs] = item.replace(/^type /, '').split(' as ')
        names.set(ours, { from, name: theirs })
        if (verb === 'export') exported.add(ours)
      }
    } else if (!/^((export \{\}|import '.*');|\/\/\/ <reference lib=.*)$/.test(statement))
      throw new Error(`${file}: cannot read ${statement}`)
  }
  return { names, exported }
}

function resolve(file, name) {
  const found = parse(file).names.get(name)
  if (found?.from === undefined) return found
  if (found.from.endsWith('.d.ts')) return resolve(found.from, found.name)
  return { name, text: `import { ${found.name} } from '${found.from}'` }
}

/** A file's exports, then every declaration that they mention. Moving one between files changes nothing. */
export function declarationsOf(file) {
  const exported = [...parse(file).exported].sort().map((name) => resolve(file, name))
  const reached = new Map(exported.map((each) => [each.text, each]))
  for (const { file, text } of reached.values()) {
    const words = text.replace(/'[^']*'|"[^"]*"|\w+\??:/g, '').match(/\w+/g)
    for (const found of file === undefined ? [] : [...new Set(words)].map((word) => resolve(file, word)))
      if (found !== undefined) reached.set(found.text, found)
  }
  const unnamed = [...reached.keys()].slice(exported.length).sort()
  return [...exported.map(({ text }) => `export ${text}`), ...unnamed]
}
