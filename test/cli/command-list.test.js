import { Help } from 'commander'
import { expect, it } from 'vitest'
import { program } from '../../dist/cli/program.js'

it('gives each command the synopsis that its own arguments and options make', async () => {
  const root = await program({})
  for (const command of root.commands)
    expect(root.createHelp().subcommandTerm(command)).toBe(new Help().subcommandTerm(command))
})

it('loads only the commands that are named, and prints the same help without the others', async () => {
  const [some, all] = [await program({}, ['--json', 'status']), await program({})]
  expect(some.commands.filter(({ options }) => options.length > 0).map((command) => command.name())).toEqual(['status'])
  expect(some.helpInformation()).toBe(all.helpInformation())
})
