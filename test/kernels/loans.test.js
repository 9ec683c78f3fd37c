import { once } from 'node:events'
import { join } from 'node:path'
import { Worker } from 'node:worker_threads'
import { describe, expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { Child } from '../support/child.js'
import { folderOf } from '../support/folders.js'

const DOUBLER = `
  const { workerData } = require('node:worker_threads')
  import(workerData.url).then(({ addon }) => {
    const view = addon.borrow(workerData.token)
    view.set(view.map((byte) => 2 * byte))
  })`

describe.runIf(addon)('a loan', () => {
  it('gives another thread the very memory, which outlives that thread', async () => {
    const bytes = Uint8Array.of(1, 2, 3, 4)
    const token = addon.lend(bytes.subarray(1, 3))
    const url = new URL('../../dist/kernels/addon.js', import.meta.url).href
    await once(new Worker(DOUBLER, { eval: true, workerData: { url, token } }), 'exit')
    addon.takeBack(token)
    expect([...bytes]).toEqual([1, 4, 6, 4])
  })

  it('that is never given back survives a collection, and the end of its thread', async () => {
    const script = `
      const { addon } = await import('${new URL('../../dist/kernels/addon.js', import.meta.url)}')
      const { Worker, workerData } = await import('node:worker_threads')
      globalThis.lent = new Uint8Array(workerData ? 0 : 2 ** 26)
      const token = workerData ?? addon.lend(lent)
      for (let count = 0; count < 3; count++) addon.borrow(token)
      globalThis.gc()
      if (!workerData) new Worker(new URL(import.meta.url), { workerData: token })`
    const path = join(folderOf({ 'borrow.mjs': script }), 'borrow.mjs')
    await new Child([process.execPath, '--expose-gc', path]).succeeded()
  })

  it('may be empty or shared, and borrowed twice', () => {
    for (const view of [new Uint8Array(0), new Uint8Array(new SharedArrayBuffer(3)).fill(7)]) {
      const token = addon.lend(view)
      expect([...addon.borrow(token), ...addon.borrow(token)]).toEqual([...view, ...view])
      addon.takeBack(token)
    }
  })

  it('has a token that is never good again', () => {
    const view = new Uint8Array(8)
    const token = addon.lend(view)
    addon.takeBack(token)
    const next = addon.lend(view)
    expect(() => addon.borrow(token)).toThrow(/nothing is lent under token/)
    expect(() => addon.takeBack(token)).toThrow(/nothing is lent under token/)
    addon.takeBack(next)
  })
})
