// Reads the library's public names from the declarations in dist/, in the form that markdown.js describes.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { SyntaxKind } from 'typescript/ast'
import { API, SymbolFlags } from 'typescript/sync'

const ROOT = join(import.meta.dirname, '../..')
const CALLS = [SyntaxKind.MethodSignature, SyntaxKind.MethodDeclaration, SyntaxKind.Constructor]

/** A declaration's doc comment, as its prose and the code of its `@example`. */
function commentOf(node) {
  const text = (node.jsDoc?.at(-1).getText() ?? '').replace(/^\/\*\*|\*\/$/g, '').replace(/^ *\* ?/gm, '')
  const [prose, example] = text.split('@example\n')
  return { text: prose.trim(), example: example?.match(/^```ts\n([\s\S]*)\n```/)[1] }
}

/** A declaration's code on one line. Every option may be `undefined`, which the page says once. */
function codeOf(node, isOption = false) {
  const code = node
    .getText()
    .replace(/^export (declare )?|\bapi\.|;$/g, '')
    .replace(/;?\s*\n\s*\}/g, ' }')
    .replace(/\s*\n\s*/g, ' ')
    .replace(/(\?: [^;]*?) \| undefined/g, '$1')
  return isOption ? code.replace(/ \| undefined$/, '') : code
}

/** `await using` calls a member with a computed name, and nobody calls a private one. */
const isCalledByUsers = (member) => !/^(private |#|\[)/.test(member.getText())

function readType(checker, symbol, node) {
  const properties = checker.getPropertiesOfType(checker.getDeclaredTypeOfSymbol(symbol))
  // Options that come from a base interface are listed in place, but not what comes from `Error` or an iterator.
  const inherited = properties
    .map((property) => property.declarations[0].resolve())
    .filter((member) => member.parent !== node && member.getSourceFile().fileName.startsWith(`${ROOT}/dist/`))
  const members = [...node.members, ...inherited].filter(isCalledByUsers)
  const fieldOf = (member) => ({
    name: member.name.getText() + (member.postfixToken?.getText() ?? ''),
    type: member.type ? codeOf(member.type, member.postfixToken !== undefined) : codeOf(member.initializer),
    text: commentOf(member).text,
  })
  const callOf = (member) => ({
    name: member.name ? `${symbol.name}.${member.name.getText()}` : `new ${symbol.name}`,
    signature: codeOf(member),
    ...commentOf(member),
  })
  return {
    name: symbol.name,
    ...commentOf(node),
    typeParameters: node.typeParameters?.map(({ name }) => name.getText()),
    fields: members.filter(({ kind }) => !CALLS.includes(kind)).map(fieldOf),
    calls: members.filter(({ kind }) => CALLS.includes(kind)).map(callOf),
  }
}

function readExport(checker, symbol) {
  const { name } = symbol
  const node = symbol.declarations[0].resolve()
  if (node.members) return readType(checker, symbol, node)
  if (node.kind === SyntaxKind.FunctionDeclaration) return { name, signature: codeOf(node), ...commentOf(node) }
  // The keys of a private table mean nothing to a reader until they are spelled out.
  const keys = node.type.kind === SyntaxKind.TypeOperator && checker.getDeclaredTypeOfSymbol(symbol).getTypes()
  const definition = keys ? `type ${name} = ${keys.map(({ value }) => `'${value}'`).join(' | ')}` : codeOf(node)
  return { name, definition, ...commentOf(node) }
}

/** One module for each entry of `exports` in package.json. */
export function readLibrary() {
  const { name, exports } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'))
  const files = Object.values(exports).map((file) => join(ROOT, file.replace(/\.js$/, '.d.ts')))
  const compiler = new API({ cwd: ROOT })
  try {
    const program = compiler.createProgram(files, {})
    const { checker } = program.getProject()
    return Object.keys(exports).map((entry, index) => ({
      name: name + entry.slice(1),
      items: checker
        .getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(files[index])))
        .map((symbol) => (symbol.flags & SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol))
        .map((symbol) => readExport(checker, symbol)),
    }))
  } finally {
    compiler.close()
  }
}
