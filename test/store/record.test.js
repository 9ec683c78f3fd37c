import { expect, it } from 'vitest'
import { parseRecord } from '../../dist/store/record.js'

it('refuses a record that is too deep to be written out again', () => {
  const text = `{"format":1,"state":${'['.repeat(20_000)}${']'.repeat(20_000)}}`
  expect(() => parseRecord(text, 'journal.json')).toThrow('journal.json is damaged: it is nested too deeply')
})
