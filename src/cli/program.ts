import { readFileSync } from 'node:fs'
import { Command } from 'commander'
import type { Run } from './output.js'
import { repeated, withPeerFlags } from './peer-flags.js'

const MODEL = 'a ticket or a root, or @file or - to read one from'

function withFilter(command: Command): Command {
  return command
    .option('--include <glob>', 'take only the paths that match; repeatable', repeated)
    .option('--exclude <glob>', 'leave out the paths that match; repeatable', repeated)
}

function withShareFlags(command: Command): Command {
  return command
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .option('--new-secret', 'make earlier tickets for this source useless')
    .option('--follow-links', 'follow links that lead out of the source and its Hub cache')
}

function withPick(command: Command): Command {
  return command
    .option('--layers <range>', 'take only these numbered layers, such as 16-31')
    .option('--tensors <glob>', 'take only the tensors that match; repeatable', repeated)
}

function addDaemonCommands(root: Command, run: Run): void {
  const withSocket = (command: Command): Command =>
    command.option('--socket <path>', "the daemon's control socket (default: one for each home)")
  const client = (name: string, description: string): Command =>
    withSocket(root.command(name).description(description).option('--home <dir>', "the daemon's home"))

  const daemon = root
    .command('daemon')
    .description('run a long-lived peer that holds models')
    .action(async (flags) => (await import('./daemon.js')).daemon(flags, run))
  withSocket(withPeerFlags(daemon))

  const add = client('add', 'have the daemon share a path or fetch a model, and print a ticket')
    .argument('<model>', `a path, or ${MODEL}`)
    .option('-o, --output <dir>', 'the folder to fetch into (default: under the home)')
    .action(async (model, flags) => (await import('./control.js')).add(model, flags, run))
  withFilter(withPick(withShareFlags(add)))

  client('rm', 'have the daemon stop serving a model, and free what lives under the home')
    .argument('<root>', "the model's root")
    .action(async (model, flags) => (await import('./control.js')).remove(model, flags, run))

  client('status', "print the daemon's models and transfers")
    .option('--watch', 'print again every second')
    .action(async (flags) => (await import('./control.js')).status(flags, run))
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

  root
    .command('demo')
    .description('share and fetch a model between two local processes')
    .argument('[path]', 'a folder or a file (default: a small model made for the purpose)')
    .action(async (path) => (await import('./demo.js')).demo(path, run))

  const share = root
    .command('share')
    .description('print a ticket for a folder or a file, and serve it until interrupted')
    .argument('<path>', 'a folder or a file')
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

  root
    .command('keygen')
    .description('write a random key for --secret-file')
    .requiredOption('-o, --output <file>', 'the file, which must not exist')
    .action(async (flags) => (await import('./keygen.js')).keygen(flags, run))

  return root
}
