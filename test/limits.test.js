import { readFileSync } from 'node:fs'
import { expect, it } from 'vitest'
import { MAX_BITSWAP_MESSAGE_BYTES } from '../dist/bitswap/message.js'
import { BLOCK_BYTES } from '../dist/dag/cut.js'
import * as dagLimits from '../dist/dag/limits.js'
import { MAX_MESSAGE_BYTES } from '../dist/session/message-stream.js'

const UNITS = { '': 1, bytes: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30 }
const IMPORTED = { BLOCK_BYTES, MAX_MESSAGE_BYTES, MAX_BITSWAP_MESSAGE_BYTES }
const read = (path) => readFileSync(new URL(`../${path}`, import.meta.url), 'utf8')

/** From the source, so that no constant is exported for this test alone. */
function constantIn(source, name) {
  const expression = new RegExp(`^(?:export )?const ${name} = (.+)$`, 'm').exec(source)?.[1]
  if (expression === undefined) return IMPORTED[name]
  return Function(`return ${expression.replace(/\b[A-Z][A-Z_]+\b/g, (other) => constantIn(source, other))}`)()
}

const rows = read('docs/reference/limits.md')
  .split('\n')
  .filter((line) => /^\| (?!Limit \|)/.test(line))
  .map((line) => {
    const [, , value, , , constant] = line.split('|').map((cell) => cell.trim())
    const [[count, unit = ''], [file, name]] = [value.split(' '), constant.replaceAll('`', '').split(' ')]
    return { file, name, value: Number(count.replaceAll(',', '')) * UNITS[unit] }
  })

it('docs/reference/limits.md gives the value of each constant that it names', () => {
  expect(rows.map((row) => ({ ...row, value: constantIn(read(`src/${row.file}`), row.name) }))).toEqual(rows)
})

it("docs/reference/limits.md has all of the DAG's limits", () => {
  const names = Object.keys(dagLimits).filter((name) => name.startsWith('MAX_'))
  expect(rows.map(({ name }) => name)).toEqual(expect.arrayContaining(names))
})
