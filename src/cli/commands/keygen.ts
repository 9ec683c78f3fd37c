import type { Command } from 'commander'
import { writeKeyFile } from '../../store/home/key-file.js'
import type { Run } from '../output.js'

async function keygen({ output: path }: { output: string }, { output }: Run): Promise<void> {
  await writeKeyFile(path)
  output.note(
    'copy it to each machine of the team, and name it with --secret-file; or give it to publish or group as --key-file',
  )
  output.result({ event: 'key', path }, path)
}

export function define(command: Command, run: Run): void {
  command.requiredOption('-o, --output <file>', 'the file, which must not exist').action((flags) => keygen(flags, run))
}
