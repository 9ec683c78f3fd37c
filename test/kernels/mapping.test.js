import { closeSync, mkdtempSync, openSync, readFileSync, rmSync, writeFileSync, writeSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { afterEach, beforeEach, describe, expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'

describe.runIf(addon)('a mapping', () => {
  let folder, path, fd
  beforeEach(() => {
    folder = mkdtempSync(join(tmpdir(), 'tensorswap-mapping-'))
    path = join(folder, 'shared')
    writeFileSync(path, Uint8Array.of(1, 2, 3, 4))
    fd = openSync(path, 'r+')
  })
  afterEach(() => {
    closeSync(fd)
    rmSync(folder, { recursive: true })
  })

  it('is the very memory of the file', () => {
    const view = addon.mapDescriptor(fd, 3)
    view[0] = 9
    writeSync(fd, Uint8Array.of(8), 0, 1, 2)
    expect([...view]).toEqual([9, 2, 8])
    addon.unmap(view)
    expect([...readFileSync(path)]).toEqual([9, 2, 8, 4])
  })

  it('goes whole by any of its views, which are then empty, and may be unmapped twice', () => {
    const view = addon.mapDescriptor(fd, 4)
    const part = view.subarray(1, 3)
    const isMapped = () => readFileSync('/proc/self/maps', 'utf8').includes(path)
    expect(isMapped()).toBe(true)
    addon.unmap(part)
    expect([view.length, part.length, isMapped()]).toEqual([0, 0, false])
    addon.unmap(view)
  })

  it('refuses a length past the end, a file that it cannot write, and memory that is not its own', () => {
    expect(() => addon.mapDescriptor(fd, 5)).toThrow("from 1 to the file's 4 bytes, not 5")
    expect(() => addon.mapDescriptor(fd, 0)).toThrow('not 0')
    const readOnly = openSync(path, 'r')
    expect(() => addon.mapDescriptor(readOnly, 4)).toThrow('cannot map a descriptor: Permission denied')
    closeSync(readOnly)
    expect(() => addon.unmap(new Uint8Array(4096))).toThrow('must come from mapDescriptor')
  })
})
