// Checks what Biome cannot: the direction of imports, import cycles, what front ends import, the size of folders, and
// exports that nothing uses. CONTRIBUTING.md has the map of the folders. The check reads text, which is enough once
// Biome has formatted it. Usage: node scripts/check-source.js [repository]
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { join, posix } from 'node:path'

/** Everything directly in src/. Each imports only from those before it. */
const LAYERS = [
  ...['printable.ts', 'errors.ts', 'limit-log.ts', 'arguments.ts', 'promise-shim.ts', 'slices.ts', 'kernels'],
  ...['safetensors', 'einsum', 'dag', 'gradient', 'codec', 'exchange', 'collective'],
  ...['store', 'lane', 'worker', 'host', 'session', 'swarm', 'model'],
  ...['bitswap', 'team', 'origin', 'channel', 'group', 'peer'],
  ...['index.ts', 'bridge', 'daemon', 'mirror', 'cli'],
]
/** The layers before this one do no I/O and read no clock. */
const FIRST_WITH_IO = 'store'
const PURE_PACKAGES =
  /^(node:(buffer|crypto|path|zlib)|multiformats|@multiformats\/murmur3|apache-arrow|@exodus\/bytes|uint8-varint|lru-cache)(\/|$)/
const IO_GLOBALS =
  /(?<![\w.#])(set(?:Timeout|Interval|Immediate)|Date|performance|process|console|fetch|globalThis)(?=\(|\.\w)/g
const EXCEPTIONS = {
  // It spaces out warnings in time.
  'src/limit-log.ts': ['performance'],
  // It decides when a long computation pauses. The layers without I/O only yield to it.
  'src/slices.ts': ['node:timers/promises', 'performance', 'setImmediate'],
  // These two load code.
  'src/kernels/addon.ts': ['node:fs', 'node:module', 'node:url', 'process'],
  'src/gradient/arrow-metadata.ts': ['node:module'],
  // These two work on the caller's streams, and time out.
  'src/gradient/session.ts': ['node:stream'],
  'src/gradient/stream.ts': ['node:stream', 'setTimeout'],
}
/** All that a front end may import from the layers between `store` and itself. */
const OPEN_TO_FRONT_ENDS = /^src\/(index\.ts|peer\/backend\/.*|store\/(home\/|machine\/)?[^/]+)$/
const FIRST_FRONT_END = 'bridge'
const MAX_FILES_SIDE_BY_SIDE = 25
const USERS = ['src', 'test', 'bench', 'examples', 'scripts']

const root = process.argv[2] ?? join(import.meta.dirname, '..')

function read(folder) {
  const names = existsSync(join(root, folder)) ? readdirSync(join(root, folder), { recursive: true }) : []
  const paths = names.filter((name) => /\.[cm]?[jt]s$/.test(name)).map((name) => `${folder}/${name}`)
  const withoutComments = (text) => text.replace(/^\s*(\/\*[\s\S]*?\*\/|\/\/.*)/gm, '')
  return paths.map((path) => [path, withoutComments(readFileSync(join(root, path), 'utf8'))])
}

const texts = new Map(USERS.flatMap(read))
const sources = [...texts.keys()].filter((path) => path.startsWith('src/'))
const rankOf = (path) => LAYERS.indexOf(path.split('/')[1])
const isFrontEnd = (path) => rankOf(path) >= LAYERS.indexOf(FIRST_FRONT_END)
const isBehindBackend = (path) =>
  rankOf(path) >= LAYERS.indexOf(FIRST_WITH_IO) && !isFrontEnd(path) && !OPEN_TO_FRONT_ENDS.test(path)

/** Each is a file, a package, or undefined if its name is computed. Imports of types count too. */
function importsOf(path) {
  const text = texts.get(path)
  const resolved = (name) => (name?.[0] === '.' ? posix.join(posix.dirname(path), name).replace(/\.js$/, '.ts') : name)
  const stated = [...text.matchAll(/^(?:import|export)(?: type)? (?:[\w\s{},*$]+ from )?'(.+?)'/gm)]
  const called = [...text.matchAll(/\bimport\(\s*(?:'(.+?)')?/g)]
  return [...stated, ...called].map(([, name]) => resolved(name))
}

function* layerProblems(path) {
  if (rankOf(path) < 0) return yield 'is in no layer; give it a place in LAYERS and in CONTRIBUTING.md'
  const targets = importsOf(path)
  if (targets.includes(undefined)) yield 'imports a computed name, which cannot be checked'
  const named = targets.filter((target) => target !== undefined)
  for (const target of named.filter((target) => target.endsWith('.ts'))) {
    if (!target.startsWith('src/')) yield `imports ${target}, which is outside src/`
    else if (rankOf(target) > rankOf(path)) yield `imports ${target}, which is in a later layer`
    else if (isFrontEnd(path) && isBehindBackend(target)) yield `imports ${target}; a front end uses src/peer/backend/`
  }
  if (rankOf(path) >= LAYERS.indexOf(FIRST_WITH_IO)) return
  const packages = named.filter((target) => !target.endsWith('.ts') && !PURE_PACKAGES.test(target))
  for (const name of new Set([...packages, ...(texts.get(path).match(IO_GLOBALS) ?? [])]))
    if (!EXCEPTIONS[path]?.includes(name)) yield `uses ${name}, in a layer that does no I/O`
}

function cycles() {
  const [found, done] = [[], new Set()]
  const visit = (path, trail) => {
    if (trail.includes(path)) found.push(`${[...trail.slice(trail.indexOf(path)), path].join(' -> ')} is a cycle`)
    else if (!done.has(path) && texts.has(path)) {
      for (const target of importsOf(path)) visit(target, [...trail, path])
      done.add(path)
    }
  }
  for (const path of sources) visit(path, [])
  return found
}

function crowdedFolders() {
  const folders = sources.filter((path) => !path.endsWith('/wire.ts')).map(posix.dirname)
  const isCrowded = (folder) => folders.filter((other) => other === folder).length > MAX_FILES_SIDE_BY_SIDE
  const crowded = [...new Set(folders)].filter(isCrowded)
  return crowded.map((folder) => `${folder} has over ${MAX_FILES_SIDE_BY_SIDE} files side by side; split it by job`)
}

/** By name alone. A type may be exported only to be part of a signature, so its own file counts as a user of it. */
function unusedExports() {
  const words = [...texts].map(([path, text]) => [path, new Set(text.match(/\w+/g))])
  const isPublic = (path) => /\/(api|index|wire)\.ts$/.test(path)
  return sources.flatMap((path) => {
    const text = texts.get(path)
    const exported = [...text.matchAll(/^export (?:async )?(function\*?|class|const|let|interface|type) (\w+)/gm)]
    const isUsed = ([, kind, name]) =>
      words.some(([other, names]) => other !== path && names.has(name)) ||
      (/interface|type/.test(kind) && text.match(new RegExp(`\\b${name}\\b`, 'g')).length > 1)
    const unused = isPublic(path) ? [] : exported.filter((match) => !isUsed(match))
    return unused.map(([, , name]) => `${path} exports ${name}, which no other file uses`)
  })
}

const problems = [
  ...sources.flatMap((path) => [...layerProblems(path)].map((problem) => `${path} ${problem}`)),
  ...cycles(),
  ...crowdedFolders(),
  ...unusedExports(),
]
for (const problem of problems) console.error(problem)
process.exitCode = problems.length > 0 ? 1 : 0
