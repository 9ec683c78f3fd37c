// Builds the addon at install time. A failure is not fatal: every kernel has a portable twin.
import { spawnSync } from 'node:child_process'
import { existsSync } from 'node:fs'
import { dirname, join } from 'node:path'

const prefix = dirname(dirname(process.execPath))
// node-gyp downloads headers unless it is pointed at some.
const headers = existsSync(join(prefix, 'include/node/node_api.h')) ? [`--nodedir=${prefix}`] : []
const gyp = process.env.npm_config_node_gyp
const [program, ...first] = gyp ? [process.execPath, gyp] : ['node-gyp']
const result = spawnSync(program, [...first, 'rebuild', '--jobs=max', '--loglevel=error', ...headers], {
  stdio: 'inherit',
})
if (result.status !== 0) {
  console.warn('tensorswap: the addon did not build (it needs a C++17 compiler, make and python3); using portable code')
}
