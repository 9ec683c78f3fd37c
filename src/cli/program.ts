import { readFileSync } from 'node:fs'
import { Command } from 'commander'
import { hasTicketOrKey } from '../printable.js'
import { addChannelCommands } from './channel-commands.js'
import { addDaemonCommands } from './daemon-commands.js'
import { MODEL, withFilter, withPick, withShareFlags } from './model-flags.js'
import type { Run } from './output.js'
import { repeated, withPeerFlags } from './peer-flags.js'
import { badUsage } from './units.js'

const MAY_HOLD_TICKET = ['--root', '--fits', '--metadata']

/** A ticket or a key in a path's place would become the name of a file, and be printed as one. */
function refuseMisplacedSecrets(command: Command): void {
  for (const option of command.options) {
    const flag = option.long ?? ''
    if (!MAY_HOLD_TICKET.includes(flag) && hasTicketOrKey(String(command.getOptionValue(option.attributeName()))))
      throw badUsage(`${flag} has been given a ticket or a key, and takes neither; see tensorswap --help`)
  }
}

/** Commander misses a required option before it minds an unknown one, which is often meant for it. */
function nameUnknownOption(command: Command): void {
  command.exitOverride((error) => {
    const unknown = command.args.find((word) => /^--?[a-z]/i.test(word))
    if (error.code === 'commander.missingMandatoryOptionValue' && unknown !== undefined)
      error.message = error.message.replace('required', () => `unknown option '${unknown.split('=')[0]}', and required`)
    throw error
  })
}

/** The command line. Each command's code loads only when it runs, so that `--help` is quick. */
export function program(run: Run): Command {
  const { version, description } = JSON.parse(readFileSync(new URL('../../package.json', import.meta.url), 'utf8'))
  const root = new Command('tensorswap')
    .description(description)
    .version(version)
    .option('--json', 'print one JSON object a line')
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: () => {} })
    .exitOverride()
    .hook('preAction', (_, command) => refuseMisplacedSecrets(command))

  root
    .command('demo')
    .description('share and fetch a model between two local processes')
    .argument('[path]', 'a folder or a file (default: a small model made for the purpose)')
    .action(async (path) => (await import('./demo.js')).demo(path, run))

  const share = root
    .command('share')
    .description('print a ticket for a folder or a file, and serve it until interrupted')
    .argument('<path>', 'a folder, a file or hf://org/name')
    .action(async (path, flags) => (await import('./share.js')).share(path, flags, run))
  withPeerFlags(withFilter(withShareFlags(share)))

  const get = root
    .command('get')
    .description("put a model's files in a folder; run again, it resumes, repairs or upgrades")
    .argument('<model>', MODEL)
    .requiredOption('-o, --output <dir>', 'the folder')
    .option('--seed-for <time>', 'go on serving the model for this long afterwards')
    .action(async (model, flags) => (await import('./get.js')).get(model, flags, run))
  withPeerFlags(withFilter(withPick(get)))

  const ls = root
    .command('ls')
    .description("print a model's root, and its files or tensors")
    .argument('<model>', `${MODEL}, or a path`)
    .option('--tensors', 'list the tensors, in computation order')
    .option('--follow-links', 'for a path: as for share')
    .action(async (model, flags) => (await import('./ls.js')).ls(model, flags, run))
  withPeerFlags(ls)

  root
    .command('verify')
    .description('check a fetched folder offline, and name each damaged file and tensor')
    .argument('<dir>', 'a folder that get has filled')
    .option('--root <cid>', 'the root that it should hold')
    .action(async (dir, flags) => (await import('./verify.js')).verify(dir, flags, run))

  const doctor = root
    .command('doctor')
    .description('say what is in use and, for a model, what stands in the way')
    .argument('[model]', MODEL)
    .action(async (model, flags) => (await import('./doctor.js')).doctor(model, flags, run))
  withPeerFlags(doctor)

  addDaemonCommands(root, run)
  addChannelCommands(root, run)

  const group = root
    .command('group')
    .description('make a training group, print its ticket, and coordinate it unless etcd does')
    .option('--min-workers <n>', 'no round runs with fewer (default: 2)')
    .option('--on-failure <continue|throw>', 'whether survivors redo a round that loses a worker (default: continue)')
    .option('--etcd <url>', 'let this etcd coordinate, and exit; repeatable', repeated)
    .option('--key-file <path>', 'a key from keygen, which gives the same group from any machine')
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .action(async (flags) => (await import('./group.js')).group(flags, run))
  withPeerFlags(group)

  root
    .command('keygen')
    .description('write a random key for --secret-file or --key-file')
    .requiredOption('-o, --output <file>', 'the file, which must not exist')
    .action(async (flags) => (await import('./keygen.js')).keygen(flags, run))

  root
    .command('bridge', { hidden: true })
    .argument('<fd>')
    .action(async (fd) => (await import('./bridge.js')).bridge(fd, run))

  root.commands.forEach(nameUnknownOption)
  return root
}
