// Compiles the command's bundle for this version of Node. Under any other the command starts about 0.15 s later.
import { existsSync, mkdirSync, readdirSync, renameSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setFlagsFromString } from 'node:v8'
import { BUNDLE, BYTECODE, compile } from '../bin/bundle.js'

// In a clone, the install comes before the first build.
if (existsSync(BUNDLE) && !existsSync(BYTECODE)) {
  const names = readdirSync(BUNDLE).filter((name) => name.endsWith('.cjs'))
  // V8 would otherwise leave each function to its first call. The stored code records the flags, so they are put back.
  setFlagsFromString('--no-lazy')
  const scripts = names.map((name) => compile(name))
  setFlagsFromString('--lazy')
  // V8 trusts what it is given, so the folder takes its name only when whole.
  const unfinished = `${BYTECODE}.part`
  mkdirSync(unfinished, { recursive: true })
  for (const [index, name] of names.entries()) {
    writeFileSync(join(unfinished, name), scripts[index].createCachedData(), { flush: true })
  }
  renameSync(unfinished, BYTECODE)
}
