// Loads the command's bundle, with V8's bytecode for it where that has been stored. Parsing would take longer than
// fetching a small model, and Node 20 can cache only scripts, so this folder and the bundle are CommonJS.
const { existsSync, readFileSync } = require('node:fs')
const { join } = require('node:path')
const { pathToFileURL } = require('node:url')
const { Script } = require('node:vm')

const BUNDLE = join(__dirname, '../dist/command')
const BYTECODE = join(BUNDLE, `bytecode-${process.version}-${process.arch}`)
const modules = new Map()

/** V8 parses after all if it finds that the bytecode was made under other flags. */
function compile(name, cachedData) {
  const filename = join(BUNDLE, name)
  const source = readFileSync(filename, 'latin1')
  return new Script(`(function (module, require, bundleUrl) {${source}\n})`, { filename, cachedData })
}

function load(name) {
  if (!modules.has(name)) {
    const [module, stored] = [{ exports: {} }, join(BYTECODE, name)]
    modules.set(name, module)
    const script = compile(name, existsSync(stored) ? readFileSync(stored) : undefined)
    const requireFromBundle = (id) => (id.startsWith('./') ? load(id.slice(2)) : require(id))
    script.runInThisContext()(module, requireFromBundle, pathToFileURL(join(BUNDLE, name)).href)
  }
  return modules.get(name).exports
}

module.exports = { BUNDLE, BYTECODE, compile, load }
