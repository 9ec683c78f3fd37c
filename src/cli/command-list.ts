// The commands, in the order of the help. To add one, write `commands/<name>.ts` and give it an entry here.
import type { Command } from 'commander'
import type { Run } from './output.js'

/** A command's file gives the command its arguments, its options and its action. */
interface CommandFile {
  define(command: Command, run: Run): void
}

/** The synopsis and the summary are for `tensorswap --help`, which loads no command. One with no summary is hidden. */
type CommandEntry = [synopsis: string, load: () => Promise<CommandFile>, summary?: string]

// biome-ignore format: a table
export const COMMANDS: CommandEntry[] = [
  ['demo [path]', () => import('./commands/demo.js'), 'share and fetch a model between two local processes'],
  ['share [options] <path>', () => import('./commands/share.js'), 'print a ticket for a folder or a file, and serve it until interrupted'],
  ['get [options] <model>', () => import('./commands/get.js'), "put a model's files in a folder; run again, it resumes, repairs or upgrades"],
  ['ls [options] <model>', () => import('./commands/ls.js'), "print a model's root, and its files or tensors"],
  ['verify [options] <dir>', () => import('./commands/verify.js'), 'check a fetched folder offline, and name each damaged file and tensor'],
  ['doctor [options] [model]', () => import('./commands/doctor.js'), 'say what is in use and, for a model, what stands in the way'],
  ['daemon [options]', () => import('./commands/daemon.js'), 'run a long-lived peer that holds models'],
  ['add [options] <model>', () => import('./commands/add.js'), 'have the daemon share a path or fetch a model, and print a ticket'],
  ['rm [options] <root>', () => import('./commands/rm.js'), 'have the daemon stop serving a model, and free what lives under the home'],
  ['pin [options] <name> <commit>', () => import('./commands/pin.js'), 'have a Hub branch mean one commit for the whole team'],
  ['unpin [options] <name>', () => import('./commands/unpin.js'), 'have a pinned branch follow the Hub again'],
  ['status [options]', () => import('./commands/status.js'), "print the daemon's models and transfers"],
  ['peers [options]', () => import('./commands/peers.js'), "print the health and capabilities of the daemon's peers"],
  ['publish [options] <name> <path>', () => import('./commands/publish.js'), "have the daemon make a path a channel's next version, and print the channel's ticket"],
  ['follow [options] <ticket>', () => import('./commands/follow.js'), "keep the link <dir>/current at a channel's newest whole version"],
  ['group [options]', () => import('./commands/group.js'), 'make a training group, print its ticket, and coordinate it unless etcd does'],
  ['keygen [options]', () => import('./commands/keygen.js'), 'write a random key for --secret-file or --key-file'],
  ['bridge [options] <fd>', () => import('./commands/bridge.js')],
]
