// Gives an install its addon: the prebuilt one if that loads here, else one compiled now. A failure is not fatal, since
// every kernel has a portable twin, except under --required, which `npm pack` passes.
import { spawnSync } from 'node:child_process'
import { copyFileSync, existsSync, mkdirSync, rmSync } from 'node:fs'
import { dirname, join, resolve } from 'node:path'

const BUILT = resolve('build/Release/tensorswap.node')
const PREBUILT = resolve(`prebuilds/${process.platform}-${process.arch}/tensorswap.node`)

/** In a process of its own, because a binary for another C library may crash rather than throw. */
function tryLoading(path) {
  return spawnSync(process.execPath, ['-e', 'require(process.argv[1])', path], { stdio: 'ignore' })
}

function compile() {
  const prefix = dirname(dirname(process.execPath))
  // node-gyp downloads headers unless it is pointed at some.
  const headers = existsSync(join(prefix, 'include/node/node_api.h')) ? [`--nodedir=${prefix}`] : []
  const gyp = process.env.npm_config_node_gyp
  const [program, ...first] = gyp ? [process.execPath, gyp] : ['node-gyp']
  const args = [...first, 'configure', 'build', '--jobs=max', '--loglevel=error', ...headers]
  // conda's Node shares libuv and OpenSSL with other packages, so their headers lie one folder up.
  const CXXFLAGS = `${process.env.CXXFLAGS ?? ''} -idirafter '${join(prefix, 'include')}'`
  const env = existsSync(join(prefix, 'include/node/uv.h')) ? process.env : { ...process.env, CXXFLAGS }
  // Standard output belongs to `npm pack`, which prints the tarball's name there.
  return spawnSync(program, args, { env, stdio: ['ignore', 2, 2] }).status === 0
}

// A checkout makes the prebuild. npm packs a git dependency without `prepack`, so it is done at every install.
const isCheckout = existsSync('src')
if (isCheckout) rmSync('prebuilds', { recursive: true, force: true })
else if (existsSync(PREBUILT)) {
  const { status, signal } = tryLoading(PREBUILT)
  if (status === 0) process.exit(0)
  // One that only throws stays, so that `doctor` can say why.
  if (signal !== null) rmSync(PREBUILT)
}

if (!compile()) {
  // What an earlier compile left no longer matches the source.
  rmSync(BUILT, { force: true })
  const problem = 'tensorswap: the addon did not build (it needs a C++17 compiler, make and python3)'
  const isRequired = process.argv.includes('--required')
  console.warn(isRequired ? problem : `${problem}; using portable code`)
  process.exitCode = isRequired ? 1 : 0
} else if (isCheckout) {
  mkdirSync(dirname(PREBUILT), { recursive: true })
  copyFileSync(BUILT, PREBUILT)
}
