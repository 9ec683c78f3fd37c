import { access, constants } from 'node:fs/promises'
import { dirname, resolve } from 'node:path'
import { askDaemon } from '../daemon/control-socket.js'
import { onDisk } from '../store/disk-error.js'
import { cleanValue } from '../store/saved-text.js'
import { type ControlFlags, socketOf } from './control.js'
import type { Run } from './output.js'
import { writeTicketFile } from './tickets.js'
import { badUsage } from './units.js'

interface PublishFlags extends ControlFlags {
  keep?: number
  number?: number
  metadata?: string[]
  keyFile?: string
  ticketFile?: string
}

function pairOf(given: string): [string, string] {
  const text = cleanValue(given)
  const at = text.indexOf('=')
  if (at < 1) throw badUsage(`--metadata '${text}' is not like step=7`)
  return [text.slice(0, at).trim(), text.slice(at + 1).trim()]
}

export async function publish(name: string, path: string, flags: PublishFlags, { output, signal }: Run): Promise<void> {
  if (path === '') throw badUsage('publish needs a path, and got an empty word')
  const { keep, number } = flags
  const metadata = Object.fromEntries(flags.metadata?.map(pairOf) ?? [])
  const keyFile = flags.keyFile && resolve(flags.keyFile)
  const request = { command: 'publish', name, path: resolve(path), keyFile, keep, number, metadata } as const
  // Once the daemon has answered, followers have the version.
  const { ticketFile } = flags
  if (ticketFile !== undefined) await onDisk(`write ${ticketFile}`, () => access(dirname(ticketFile), constants.W_OK))
  const { warnings, ...published } = await askDaemon(socketOf(flags), request, signal)
  for (const warning of warnings) output.warn(warning)
  await writeTicketFile(ticketFile, published.ticket)
  output.note(`published version ${published.version} of ${name}, as ${published.root}`)
  output.result({ event: 'version', ...published }, published.ticket)
}
