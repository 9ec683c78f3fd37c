import { type Command, Option } from 'commander'
import { STRATEGIES } from '../daemon/placement.js'
import { MODEL, withFilter, withPick, withShareFlags } from './model-flags.js'
import type { Run } from './output.js'
import { withPeerFlags } from './peer-flags.js'
import { badUsage } from './units.js'

export function addDaemonCommands(root: Command, run: Run): void {
  const withSocket = (command: Command): Command =>
    command.option('--socket <path>', "the daemon's control socket (default: one for each home)")
  const client = (name: string, description: string): Command =>
    withSocket(root.command(name).description(description).option('--home <dir>', "the daemon's home"))

  const daemon = root
    .command('daemon')
    .description('run a long-lived peer that holds models')
    .option('--http <host:port>', 'serve /metrics, /healthz and /readyz here (also TENSORSWAP_HTTP)')
    .option('--hub <host:port>', "serve the team's models here, for HF_ENDPOINT to point at (also TENSORSWAP_HUB)")
    .option('--hub-open', 'let --hub, which has no login, bind beyond loopback (also TENSORSWAP_HUB_OPEN)')
    .option('--relay', "relay for the team's peers that name this daemon with --via (also TENSORSWAP_RELAY)")
    .option('--relay-open', 'relay for anyone, and not only for the team (also TENSORSWAP_RELAY_OPEN)')
    .action(async (flags) => (await import('./daemon.js')).daemon(flags, run))
  withSocket(withPeerFlags(daemon))

  const add = client('add', 'have the daemon share a path or fetch a model, and print a ticket')
    .argument('<model>', `a path, or ${MODEL}`)
    .option('-o, --output <dir>', 'the folder to fetch into (default: under the home)')
    .action(async (model, flags) => (await import('./control.js')).add(model, flags, run))
  withFilter(withPick(withShareFlags(add)))
  for (const flag of ['--peer', '--via', '--secret-file']) {
    const refuse = (): never => {
      throw badUsage(`add has no peer of its own; give ${flag} to tensorswap daemon, which does the fetching`)
    }
    add.addOption(new Option(`${flag} <value>`).hideHelp().argParser(refuse))
  }

  client('rm', 'have the daemon stop serving a model, and free what lives under the home')
    .argument('<root>', "the model's root, path or hf:// name, or the path of a copy that status lists")
    .option('--channel', "take the argument as a channel's name, and stop publishing that")
    .option('--force', 'also delete what you have added to or edited in a copy under the home')
    .action(async (model, flags) => (await import('./control.js')).remove(model, flags, run))

  client('status', "print the daemon's models and transfers")
    .option('--watch', 'print again every second')
    .action(async (flags) => (await import('./control.js')).status(flags, run))

  client('peers', "print the health and capabilities of the daemon's peers")
    .option('--fits <root>', `list only the healthy peers that could hold this model: ${MODEL}`)
    .addOption(new Option('--strategy <name>', 'how to rank them (default: best-fit)').choices(STRATEGIES))
    .action(async (flags) => (await import('./peers.js')).peers(flags, run))
}
