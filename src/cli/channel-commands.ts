import type { Command } from 'commander'
import type { Run } from './output.js'
import { repeated, withPeerFlags } from './peer-flags.js'
import { badUsage } from './units.js'

function count(flag: string): (text: string) => number {
  return (text) => {
    if (/^[1-9]\d{0,14}$/.test(text)) return Number(text)
    throw badUsage(`${flag} '${text}' is not a whole number of at least 1`)
  }
}

export function addChannelCommands(root: Command, run: Run): void {
  root
    .command('publish')
    .description("have the daemon make a path a channel's next version, and print the channel's ticket")
    .argument('<name>', "the channel's name")
    .argument('<path>', 'a folder or a file, which may be overwritten once this returns')
    .option('--keep <n>', 'how many versions to go on serving (default: 2)', count('--keep'))
    .option('--number <n>', "the version's number (default: the highest known, plus one)", count('--number'))
    .option('--metadata <key=value>', 'signed with the version; repeatable', repeated)
    .option('--key-file <path>', 'a key from keygen, which gives the same channel from any machine')
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .option('--home <dir>', "the daemon's home")
    .option('--socket <path>', "the daemon's control socket (default: one for each home)")
    .action(async (name, path, flags) => (await import('./publish.js')).publish(name, path, flags, run))

  const follow = root
    .command('follow')
    .description("keep the link <dir>/current at a channel's newest whole version")
    .argument('<ticket>', "the channel's ticket, or @file or - to read it from")
    .requiredOption('-o, --output <dir>', 'the folder')
    .option('--keep <n>', 'how many whole versions stay on disk (default: 2)', count('--keep'))
    .option('--overwrite', 'replace files that TensorSwap did not write, where current or a version belongs')
    .option('--once', 'end after one version')
    .option('--exec <program>', "run this after each switch, with the version's path and number")
    .action(async (ticket, flags) => (await import('./follow.js')).follow(ticket, flags, run))
  withPeerFlags(follow)
}
