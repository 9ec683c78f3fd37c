import type { Command } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import { parseBranch } from '../../daemon/names/branch-name.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import { reportSpread } from '../names-output.js'
import type { Run } from '../output.js'

async function unpin(name: string, flags: DaemonFlags, { output, signal }: Run): Promise<void> {
  parseBranch(name)
  const result = await askDaemon(socketOf(flags), { command: 'unpin', name }, signal)
  reportSpread(result, 'the change', output)
  const { warnings: _, ...unpinned } = result
  output.result({ event: 'unpinned', ...unpinned }, `${unpinned.name} is no longer pinned to ${unpinned.commit}`)
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .argument('<name>', 'hf://org/name[@branch]; the branch defaults to main')
    .action((name, flags) => unpin(name, flags, run))
}
