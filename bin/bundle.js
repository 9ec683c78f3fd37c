// Loads the command's bundle, with V8's bytecode for it where that has been stored. Parsing would take longer than
// fetching a small model, and Node 20 can cache only scripts, so this folder and the bundle are CommonJS.
const {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  writeFileSync,
} = require('node:fs')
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

/** Compiles the bundle for this version of Node, unless that has been done. In a clone there may be no bundle yet. */
function storeBytecode() {
  if (existsSync(BYTECODE) || !existsSync(BUNDLE)) return
  // V8 trusts what it is given, so the folder takes its name only when whole.
  const unfinished = `${BYTECODE}.${require('node:crypto').randomUUID()}.part`
  mkdirSync(unfinished)
  try {
    const names = readdirSync(BUNDLE).filter((name) => name.endsWith('.cjs'))
    for (const [index, script] of compileWhole(names).entries())
      writeFileSync(join(unfinished, names[index]), script.createCachedData(), { flush: true })
    renameSync(unfinished, BYTECODE)
  } catch (error) {
    // Another process may have stored it first.
    if (!existsSync(BYTECODE)) throw error
  } finally {
    rmSync(unfinished, { recursive: true, force: true })
  }
}

/** V8 would otherwise leave each function to its first call. The stored code records the flags, so they are put back. */
function compileWhole(names) {
  const { setFlagsFromString } = require('node:v8')
  setFlagsFromString('--no-lazy')
  try {
    return names.map((name) => compile(name))
  } finally {
    setFlagsFromString('--lazy')
  }
}

/**
 * The install stores the bytecode for its own Node. The first run under another stores that one's, if the same user
 * runs it, and with no options for Node: bytecode that was made under those might be of no use to other runs.
 */
function storeMissingBytecode() {
  if (existsSync(BYTECODE) || process.execArgv.length > 0 || process.env.NODE_OPTIONS) return
  try {
    if (statSync(BUNDLE).uid === process.getuid()) storeBytecode()
  } catch {
    // The folder is read-only or full. The command works without the bytecode.
  }
}

module.exports = { load, storeBytecode, storeMissingBytecode }
