import { access, constants } from 'node:fs/promises'
import { dirname, resolve } from 'node:path'
import type { Command } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import type { FileFilter } from '../../index.js'
import { onDisk } from '../../store/disk-error.js'
import { cleanValue } from '../../store/saved-text.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import { withFilter } from '../model-flags.js'
import type { Run } from '../output.js'
import { repeated } from '../peer-flags.js'
import { writeTicketFile } from '../tickets.js'
import { badUsage, parseCount } from '../units.js'

interface PublishFlags extends DaemonFlags, FileFilter {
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

async function publish(name: string, path: string, flags: PublishFlags, { output, signal }: Run): Promise<void> {
  if (path === '') throw badUsage('publish needs a path, and got an empty word')
  const { keep, number, include, exclude } = flags
  const metadata = Object.fromEntries(flags.metadata?.map(pairOf) ?? [])
  const keyFile = flags.keyFile && resolve(flags.keyFile)
  const request = {
    command: 'publish',
    name,
    path: resolve(path),
    keyFile,
    keep,
    number,
    metadata,
    include,
    exclude,
  } as const
  // Followers have the version once the daemon has answered, so a ticket file that cannot be written is found first.
  const { ticketFile } = flags
  if (ticketFile !== undefined) await onDisk(`write ${ticketFile}`, () => access(dirname(ticketFile), constants.W_OK))
  const { warnings, ...published } = await askDaemon(socketOf(flags), request, signal)
  for (const warning of warnings) output.warn(warning)
  await writeTicketFile(ticketFile, published.ticket)
  output.note(`published version ${published.version} of ${name}, as ${published.root}`)
  output.result({ event: 'version', ...published }, published.ticket)
}

export function define(command: Command, run: Run): void {
  command
    .argument('<name>', "the channel's name")
    .argument('<path>', 'a folder or a file, which may be overwritten once this returns')
    .option('--keep <n>', 'how many versions to go on serving (default: 2)', parseCount('--keep'))
    .option('--number <n>', "the version's number (default: the highest known, plus one)", parseCount('--number'))
    .option('--metadata <key=value>', 'signed with the version; repeatable', repeated)
    .option('--key-file <path>', 'a key from keygen, which gives the same channel from any machine')
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .action((name, path, flags) => publish(name, path, flags, run))
  withDaemonFlags(withFilter(command))
}
