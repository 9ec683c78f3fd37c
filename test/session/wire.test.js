import { readFileSync } from 'node:fs'
import { expect, it } from 'vitest'
import { WIRE_FOLDERS } from '../support/messages.js'

/** Every field of a type whose name ends in `Message`. */
function kindsIn(folder) {
  const proto = readFileSync(new URL(`../../src/${folder}/wire.proto`, import.meta.url), 'utf8').replace(/\/\/.*/g, '')
  const fields = [...proto.matchAll(/message \w+Message \{([^}]*)\}/g)].flatMap(([, body]) => body.match(/\S[^;]*;/g))
  return fields.map((field) => {
    const [, label, type, name, number] = field.match(/^(?:(\w+) )?(\w+) (\w+) = (\d+);$/)
    return { folder, label, type, name, number }
  })
}

const kinds = WIRE_FOLDERS.flatMap(kindsIn)

it('gives each kind of message a number and a name that no other kind has', () => {
  expect(kinds.map(({ name }) => name)).toEqual(expect.arrayContaining(['hello', 'want', 'laneOffer', 'version']))
  for (const kind of kinds) {
    // Two families of one folder may both list the very same kind.
    for (const other of kinds.filter(({ name, number }) => name === kind.name || number === kind.number))
      expect(other).toEqual(kind)
  }
})

it('marks each kind optional, since any other field would seem to be set in every message', () => {
  expect(kinds.filter(({ label }) => label !== 'optional')).toEqual([])
})
