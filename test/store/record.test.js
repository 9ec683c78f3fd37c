import { join } from 'node:path'
import { expect, it } from 'vitest'
import { parseRecord } from '../../dist/store/record.js'
import { RecordFile } from '../../dist/store/record-file.js'
import { folderOf } from '../support/folders.js'

it('refuses a record that is too deep to be written out again', () => {
  const text = `{"format":1,"state":${'['.repeat(20_000)}${']'.repeat(20_000)}}`
  expect(() => parseRecord(text, 'journal.json')).toThrow('journal.json is damaged: it is nested too deeply')
})

it.each(['utf8', 'utf16le'])(
  'reads a record that an editor has saved as %s with a byte-order mark',
  async (encoding) => {
    const dir = folderOf({ 'list.json': Buffer.from('\ufeff{"format":1,"name":"é"}\r\n', encoding) })
    expect(await new RecordFile(join(dir, 'list.json')).read()).toEqual({ format: 1, name: 'é' })
  },
)
