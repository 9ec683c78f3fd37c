import { closeSync, ftruncateSync, mkdtempSync, openSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { describe, expect, it, onTestFinished } from 'vitest'
import { RESERVATION_WORDS } from '../../../dist/store/blocks/holding.js'
import { abandon, reserve, takeAwaited, takeFilled, Windows } from '../../../dist/store/blocks/window.js'

function setUp(isMappable, flags = 'r+') {
  const dir = mkdtempSync(join(tmpdir(), 'tensorswap-window-'))
  const path = join(dir, 'window')
  const made = openSync(path, 'w')
  ftruncateSync(made, 8)
  closeSync(made)
  const window = { id: 1, descriptor: openSync(path, flags), byteLength: 8, isMappable }
  const windows = new Windows()
  windows.add(window)
  onTestFinished(() => {
    windows.drop(window.id)
    closeSync(window.descriptor)
    rmSync(dir, { recursive: true })
  })
  return { window, windows, table: new Int32Array(RESERVATION_WORDS), contents: () => [...readFileSync(path)] }
}

/** Bytes that run `meanwhile` after a worker has claimed their block, as another thread could. */
function interrupted(bytes, meanwhile) {
  const subarray = bytes.subarray.bind(bytes)
  return Object.assign(bytes, {
    subarray(...range) {
      meanwhile()
      return subarray(...range)
    },
  })
}

const EMPTY = Array(8).fill(0)

describe.each([true, false])('a window with isMappable %s', (isMappable) => {
  it('takes a block once, and wraps it round the end', () => {
    const { window, windows, table, contents } = setUp(isMappable)
    const number = reserve(table, 0, window, 6)
    expect(reserve(table, 0, window, 0)).toBeUndefined()
    expect(takeFilled(table, 0, number)).toBe(false)
    windows.fill(table, 0, Uint8Array.of(1, 2, 3))
    windows.fill(table, 0, Uint8Array.of(9, 9, 9))
    expect(takeFilled(table, 0, number)).toBe(true)
    windows.fill(table, 0, Uint8Array.of(9, 9, 9))
    expect(contents()).toEqual([3, 0, 0, 0, 0, 0, 1, 2])
  })

  it('is not written once the main thread has taken the place or abandoned it', () => {
    const { window, windows, table, contents } = setUp(isMappable)
    expect(takeAwaited(table, 0, reserve(table, 0, window, 0))).toBe(true)
    windows.fill(table, 0, Uint8Array.of(1))
    reserve(table, 0, window, 0)
    abandon(table, 0)
    windows.fill(table, 0, Uint8Array.of(1))
    expect(contents()).toEqual(EMPTY)
  })

  it('gives nobody a place that is being copied to, and lets no late copy fill a newer reservation', () => {
    const { window, windows, table } = setUp(isMappable)
    const number = reserve(table, 0, window, 0)
    let [taken, newer] = []
    const meanwhile = () => {
      taken = [takeAwaited(table, 0, number), takeFilled(table, 0, number)]
      abandon(table, 0)
      newer = reserve(table, 0, window, 4)
    }
    windows.fill(table, 0, interrupted(Uint8Array.of(1), meanwhile))
    expect(taken).toEqual([false, false])
    expect([takeFilled(table, 0, newer), takeAwaited(table, 0, newer)]).toEqual([false, true])
  })

  it('leaves the block to the main thread if the write fails', () => {
    const { window, windows, table } = setUp(isMappable, 'r')
    const number = reserve(table, 0, window, 0)
    expect(windows.fill(table, 0, Uint8Array.of(1))).toBe(false)
    expect(takeAwaited(table, 0, number)).toBe(true)
  })
})
