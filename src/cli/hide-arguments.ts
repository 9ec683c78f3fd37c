import { readFileSync, writeFileSync } from 'node:fs'
import { withoutSecrets } from '../printable.js'

const NAME_FILE = '/proc/self/comm'

/** Every user of the machine can read a process's arguments, with `ps`. This takes tickets and passwords out of them. */
export function hideSecretArguments(): void {
  const words = [process.argv0, ...process.execArgv, ...process.argv.slice(1)]
  const shown = words.map(withoutSecrets)
  if (shown.every((word, index) => word === words[index])) return
  // On Linux a title also replaces the process's short name, by which scripts may look for it.
  const name = shortName()
  process.title = shown.join(' ')
  if (name !== undefined) restore(name)
}

/** Undefined off Linux, or with no /proc. */
function shortName(): string | undefined {
  try {
    return readFileSync(NAME_FILE, 'utf8').trimEnd()
  } catch {
    return undefined
  }
}

function restore(name: string): void {
  try {
    writeFileSync(NAME_FILE, name)
  } catch {
    // A sandbox may forbid it, and the name is then the start of the title.
  }
}
