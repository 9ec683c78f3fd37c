// A target is a function of an empty folder, which gives:
//   seeds   valid inputs
//   mutate  from mutate.js
//   read    parses an input and asserts what must hold of the result; false is a refusal
//   codes   those of the errors that are refusals too
// and may give `cost`, by which a count of runs is divided, `memory`, to measure that another way, and `close`.
//
// Every file in targets/ is loaded, and each of its exports that maps names to functions is a table of targets.
import assert from 'node:assert/strict'
import { readdirSync } from 'node:fs'

const FOLDER = new URL('targets/', import.meta.url)

const isTable = (value) =>
  value?.constructor === Object && Object.values(value).every((target) => typeof target === 'function')

export const TARGETS = {}
for (const file of readdirSync(FOLDER).sort()) {
  const tables = Object.values(await import(new URL(file, FOLDER).href)).filter(isTable)
  for (const [name, target] of tables.flatMap(Object.entries)) {
    assert(!(name in TARGETS), `${file} has a second target named ${name}`)
    TARGETS[name] = target
  }
}
