// Bundles the command line into dist/command. Node takes longer to find and load libp2p's thousand small modules
// than to fetch a small model. The library uses the installed packages, but for Noise and the text decoder, whose files
// say why. The threads are bundled for both, so the command needs no node_modules, and a wheel carries none.
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { basename, join } from 'node:path'
import { build } from 'esbuild'
import { awsAsModules } from './aws-as-modules.js'
import { chunkScript } from './chunk-script.js'
import { withoutWebAssembly } from './without-webassembly.js'

/**
 * `debug`, which the proxy libraries use, requires supports-color if it can. libp2p imports it too, so it would become
 * a shared chunk whose variables are set late, which chunk-script.js cannot copy. `debug` works without it.
 */
const plainDebug = {
  name: 'plain-debug',
  setup(bundler) {
    const namespace = 'absent'
    bundler.onResolve({ filter: /^supports-color$/ }, ({ kind, path }) =>
      kind === 'require-call' ? { path, namespace } : undefined,
    )
    bundler.onLoad({ filter: /./, namespace }, () => ({ contents: 'module.exports = undefined' }))
  },
}

const outdir = 'dist/command'
rmSync(outdir, { recursive: true, force: true })
const { metafile, outputFiles } = await build({
  entryPoints: ['dist/cli/main.js'],
  outdir,
  bundle: true,
  splitting: true,
  format: 'esm',
  platform: 'node',
  metafile: true,
  outExtension: { '.js': '.cjs' },
  write: false,
  plugins: [withoutWebAssembly, plainDebug, awsAsModules],
})
// esbuild splits only ES modules, so each piece is then turned into the script that bin/bundle.js loads.
const scripts = await Promise.all(outputFiles.map(({ text }) => chunkScript(text)))
// The folder appears whole, since a command that starts meanwhile stores bytecode for whatever is in it.
const unfinished = `${outdir}.part`
rmSync(unfinished, { recursive: true, force: true })
mkdirSync(unfinished)
for (const [index, { path }] of outputFiles.entries()) writeFileSync(join(unfinished, basename(path)), scripts[index])
renameSync(unfinished, outdir)

const threads = await build({
  entryPoints: ['dist/worker/thread.js', 'dist/group/thread.js'],
  outdir: 'dist',
  outExtension: { '.js': '.cjs' },
  metafile: true,
  plugins: [withoutWebAssembly],
  bundle: true,
  platform: 'node',
  define: { 'import.meta.url': 'bundleUrl' },
  banner: { js: "'use strict'; const bundleUrl = require('node:url').pathToFileURL(__filename).href;" },
})

const { dependencies } = JSON.parse(readFileSync('package.json', 'utf8'))
const BUNDLED = ['@chainsafe/libp2p-noise', '@exodus/bytes']
await build({
  entryPoints: ['dist/host/noise.js', 'dist/safetensors/decode-text.js'],
  outdir: 'dist',
  allowOverwrite: true,
  bundle: true,
  format: 'esm',
  platform: 'node',
  external: Object.keys(dependencies).filter((name) => !BUNDLED.includes(name)),
  plugins: [withoutWebAssembly],
})

// The addon is compiled from the headers of node-addon-api.
const inputs = [...Object.keys({ ...metafile.inputs, ...threads.metafile.inputs }), 'node_modules/node-addon-api']
const packages = new Set(inputs.map((path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0]))
const notices = [...packages]
  .filter(Boolean)
  .sort()
  .map((dir) => {
    const { name, version, license } = JSON.parse(readFileSync(join(dir, 'package.json'), 'utf8'))
    const files = readdirSync(dir).filter((file) => /^(licen[cs]e|notice)/i.test(file))
    const texts = files.map((file) => readFileSync(join(dir, file), 'utf8'))
    if (texts.length === 0) {
      if (!/^Apache-2\.0( OR |$)/.test(license)) throw new Error(`${dir} is bundled, and has no licence text`)
      texts.push('It has no licence file. It is used under the Apache License 2.0, whose text is in LICENSE.')
    }
    return [`${name} ${version} (${license})`, ...texts].join('\n\n')
  })
writeFileSync(join(outdir, 'THIRD-PARTY.txt'), notices.join(`\n${'-'.repeat(80)}\n`))

await import('./store-bytecode.js')
