import { readFileSync } from 'node:fs'
import { Command } from 'commander'
import { hasTicketOrKey } from '../printable.js'
import { COMMANDS } from './command-list.js'
import type { Run } from './output.js'
import { PACKAGE_JSON } from './package-files.js'
import { badUsage } from './units.js'

const MAY_HOLD_TICKET = ['--hold', '--root', '--fits', '--metadata']

/** A ticket or a key in a path's place would become the name of a file, and be printed as one. */
function refuseMisplacedSecrets(command: Command): void {
  for (const option of command.options) {
    const flag = option.long ?? ''
    if (!MAY_HOLD_TICKET.includes(flag) && hasTicketOrKey(String(command.getOptionValue(option.attributeName()))))
      throw badUsage(`${flag} has been given a ticket or a key, and takes neither; see tensorswap --help`)
  }
}

/** Commander reports a missing option before an unknown one, which is often the missing one misspelt. This names both. */
function nameUnknownOption(command: Command): void {
  command.exitOverride((error) => {
    const unknown = command.args.find((word) => /^--?[a-z]/i.test(word))
    if (error.code === 'commander.missingMandatoryOptionValue' && unknown !== undefined)
      error.message = error.message.replace('required', () => `unknown option '${unknown.split('=')[0]}', and required`)
    throw error
  })
}

/** The command line. To keep a start quick, only the commands that `words` names are loaded. Without it, all are. */
export async function program(run: Run, words?: string[]): Promise<Command> {
  const { version, description } = JSON.parse(readFileSync(PACKAGE_JSON, 'utf8'))
  const synopses = new Map<Command, string>()
  const root = new Command('tensorswap')
    .description(description)
    .version(version)
    .option('--json', 'print one JSON object a line')
    .configureHelp({ showGlobalOptions: true, subcommandTerm: (command) => synopses.get(command) ?? 'help [command]' })
    .configureOutput({ outputError: () => {} })
    .exitOverride()
    .hook('preAction', (_, command) => refuseMisplacedSecrets(command))
  for (const [synopsis, load, summary = ''] of COMMANDS) {
    const [name] = synopsis.split(' ')
    const command = root.command(name, { hidden: summary === '' }).description(summary)
    synopses.set(command, synopsis)
    nameUnknownOption(command)
    if (words?.includes(name) ?? true) (await load()).define(command, run)
  }
  return root
}
