import { readdirSync, readFileSync, readlinkSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { BlankFiles, MIN_SPARE_BYTES } from '../../dist/store/blank-files.js'
import { scratch } from '../support/scratch.js'

/** The sizes of this process's open files in a folder. */
function openIn(dir) {
  return readdirSync('/proc/self/fd').flatMap((fd) => {
    const link = `/proc/self/fd/${fd}`
    const size = statSync(link, { throwIfNoEntry: false })?.size
    return size !== undefined && readlinkSync(link).startsWith(dir) ? [size] : []
  })
}

test.runIf(addon?.nameDescriptor)(
  'a blank file has no name and no space until it is taken, and replaces nothing',
  async () => {
    const [dir, blanks, size] = [scratch(), new BlankFiles(), MIN_SPARE_BYTES]
    blanks.prepare(dir, [{ name: 'small', size: size - 1 }, ...['a', 'b', 'unused'].map((name) => ({ name, size }))])
    await vi.waitFor(() => expect(openIn(dir)).toEqual([size, size, size]), { timeout: 30_000 })
    expect(readdirSync(dir)).toEqual([])

    expect(await blanks.take({ name: 'small', size }, join(dir, 'small'))).toBe(false)
    expect(await blanks.take({ name: 'a', size: 1000 }, join(dir, 'a'))).toBe(true)
    expect([readFileSync(join(dir, 'a')), statSync(join(dir, 'a')).blocks]).toEqual([Buffer.alloc(1000), 0])
    writeFileSync(join(dir, 'b'), 'mine')
    expect(await blanks.take({ name: 'b', size }, join(dir, 'b'))).toBe(false)
    expect(readFileSync(join(dir, 'b'), 'utf8')).toBe('mine')

    await blanks.clear()
    expect([openIn(dir), readdirSync(dir)]).toEqual([[], ['a', 'b']])
  },
)

test('a folder that cannot have blank files costs nothing but the head start', async () => {
  const [dir, blanks, file] = [scratch(), new BlankFiles(), { name: 'a', size: MIN_SPARE_BYTES }]
  blanks.prepare(join(dir, 'absent'), [file])
  await new Promise(setImmediate)
  expect(await blanks.take(file, join(dir, 'a'))).toBe(false)
})
