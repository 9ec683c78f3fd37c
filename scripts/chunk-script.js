// Turns a chunk of the command's bundle, which is an ES module, into the script that bin/bundle.js loads.
// Left to itself, esbuild would read each name of another chunk through two getters, at every use. V8 cannot inline
// those, and loops over a constant such as DIGEST_BYTES ran several times slower. So the names are copied once instead.
import { transform } from 'esbuild'

const CHUNK_IMPORT = /^import (?:\{([^}]*)\} from )?("\.\/[^"]+");$/gm
const EXPORT_LIST = /^export \{([^}]*)\};$/m
const AS_SCRIPT = {
  format: 'cjs',
  define: { 'import.meta.url': 'bundleUrl' },
  supported: { 'dynamic-import': false },
  legalComments: 'none',
  banner: "'use strict';",
}

/** Each item of `a, b as c` as a pair of names. */
function pairsIn(list) {
  return list.match(/[^\s,][^\n,]*/g)?.map((item) => [item.split(' ')[0], item.split(' ').at(-1)]) ?? []
}

/** A copy would miss a later assignment. esbuild finds those, once the variables are declared as constants. */
async function checkNeverAssigned(text, names) {
  // The variables of a module that is set up on first use are declared in one list.
  const oneEach = text.replace(
    /^var ([\w$]+(?:, [\w$]+)+);$/gm,
    (_, list) => `var ${list.replaceAll(', ', ';\nvar ')};`,
  )
  const asConstants = oneEach.replace(/^var ([\w$]+)( =|;)/gm, (line, name, rest) =>
    names.includes(name) ? `const ${name} =${rest === ';' ? ' 0;' : ''}` : line,
  )
  const { warnings } = await transform(asConstants, { logLimit: 0 })
  // A TypeScript enum or namespace is assigned once, as the chunk loads.
  const isEnum = ({ location }) => /^\}\)\(([\w$]+) \|\| \(\1 = \{\}\)\);$/.test(location.lineText)
  const assigned = warnings.filter((warning) => warning.id === 'assign-to-constant' && !isEnum(warning))
  if (assigned.length > 0)
    throw new Error(`a variable that chunks share is assigned: ${assigned.map(({ location }) => location.lineText)}`)
}

export async function chunkScript(text) {
  const exported = pairsIn(EXPORT_LIST.exec(text)?.[1] ?? '')
  await checkNeverAssigned(
    text,
    exported.map(([local]) => local),
  )
  const fields = exported.map(([local, name]) => `${name}: ${local}`)
  const copying = text
    .replace(
      CHUNK_IMPORT,
      (_, list = '', path) => `const { ${pairsIn(list).map((pair) => pair.join(': '))} } = require(${path});`,
    )
    .replace(EXPORT_LIST, () => `module.exports = { __esModule: true, ${fields} };`)
  const { code } = await transform(copying, AS_SCRIPT)
  // esbuild escapes all but regular expressions, and ASCII is read without decoding.
  return code.replace(/[\x80-\uffff]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)
}
