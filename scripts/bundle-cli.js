// Bundles the command line into dist/command. Node takes longer to find and load libp2p's thousand small modules
// than to fetch a small model. The library is left as it is, and uses the installed packages.
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { build } from 'esbuild'

const outdir = 'dist/command'
rmSync(outdir, { recursive: true, force: true })
const { metafile } = await build({
  entryPoints: ['dist/cli/main.js'],
  outdir,
  bundle: true,
  splitting: true,
  format: 'esm',
  platform: 'node',
  metafile: true,
  banner: {
    js: "import { createRequire as requireFrom } from 'node:module'; const require = requireFrom(import.meta.url);",
  },
})

const packages = new Set(
  Object.keys(metafile.inputs).map((path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0]),
)
const notices = [...packages]
  .filter(Boolean)
  .sort()
  .map((dir) => {
    const { name, version, license } = JSON.parse(readFileSync(join(dir, 'package.json'), 'utf8'))
    const texts = readdirSync(dir).filter((file) => /^(licen[cs]e|notice)/i.test(file))
    return [`${name} ${version} (${license})`, ...texts.map((file) => readFileSync(join(dir, file), 'utf8'))].join(
      '\n\n',
    )
  })
writeFileSync(join(outdir, 'THIRD-PARTY.txt'), notices.join(`\n${'-'.repeat(80)}\n`))
