import { expect, it } from 'vitest'
import { program } from '../../dist/cli/program.js'
import { ERROR_CODES, isBadInput, TensorSwapError } from '../../dist/errors.js'
import * as names from '../../dist/host/names.js'
import { declarationsOf } from './declarations.js'
import { expectReport, foundIn, textOf } from './guard.js'

const { exports, bin, engines } = JSON.parse(textOf('package.json'))

it('exports what the API report says, with no type of another package', () => {
  const lines = Object.entries(exports).flatMap(([entry, file]) => [
    `\n// tensorswap${entry.slice(1)}`,
    ...declarationsOf(file.replace(/\.js$/, '.d.ts')),
  ])
  expect(lines.filter((line) => /import(\(| .* from )['"](?!node:)/.test(line))).toEqual([])
  expectReport('library', [`// node ${engines.node}; commands: ${Object.keys(bin)}`, ...lines])
})

function linesOf(command) {
  const usage = command.registeredArguments.map((each) => (each.required ? `<${each.name()}>` : `[${each.name()}]`))
  const optionLine = ({ flags, mandatory, argChoices, defaultValue, parseArg, description }) => {
    const fallback = defaultValue ?? /\(default: ([^)]*)\)/.exec(description)?.[1]
    const notes = [mandatory && 'required', parseArg?.name === 'repeated' && 'repeats', argChoices?.join('|')]
    return `  ${[flags, ...notes, fallback && `default: ${fallback}`].filter(Boolean).join('; ')}`
  }
  return [[command.name(), ...usage].join(' '), ...command.options.map(optionLine).sort()]
}

it('has the commands, variables, error codes and ports that the report says', async () => {
  const root = await program({})
  const settings = foundIn('src/cli', '.ts', /\b(?:setting|list|isOn)\(\s*'([a-z-]+)'/g)
  const variables = new Set([
    ...settings.map((flag) => `TENSORSWAP_${flag.toUpperCase().replaceAll('-', '_')}`),
    ...foundIn('src', '.ts', /\benv\.([A-Z_]+)/g),
    ...foundIn('python/src', '.py', /environ\.get\("([A-Z_]+)"/g),
  ])
  const errors = ERROR_CODES.toSorted().map((code) => new TensorSwapError(code, ''))
  expectReport('command-line', [
    ...[root, ...root.commands.toSorted((a, b) => a.name().localeCompare(b.name()))].flatMap(linesOf),
    '\n# Environment',
    ...[...variables].sort(),
    '\n# Error codes',
    ...errors.map((error) => `${error.code}: exit ${isBadInput(error) ? 2 : 1}${error.retryable ? ', retryable' : ''}`),
    '\n# Protocols, ports and features',
    ...Object.values(names).map(String).sort(),
  ])
})
