import type { Command } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import { parseBranch } from '../../daemon/names/branch-name.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import { nameLine, reportSpread } from '../names-output.js'
import type { Run } from '../output.js'

async function pin(name: string, commit: string, flags: DaemonFlags, { output, signal }: Run): Promise<void> {
  parseBranch(name)
  const result = await askDaemon(socketOf(flags), { command: 'pin', name, commit }, signal)
  reportSpread(result, 'the pin', output)
  const { warnings: _, ...pinned } = result
  output.result({ event: 'pinned', ...pinned }, nameLine({ ...pinned, source: 'pin' }))
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .argument('<name>', 'hf://org/name[@branch]; the branch defaults to main')
    .argument('<commit>', 'the commit, or its first digits')
    .action((name, commit, flags) => pin(name, commit, flags, run))
}
