import { join } from 'node:path'
import { describe, expect, it, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { allocate } from '../../dist/kernels/memory.js'
import { Child } from '../support/child.js'
import { folderOf } from '../support/folders.js'

const MIB = 1 << 20
const urlOf = (name) => new URL(`../../dist/kernels/${name}.js`, import.meta.url)

/** Runs a program that can collect its garbage at once, and gives what it prints. */
async function printed(program) {
  const path = join(folderOf({ 'program.mjs': `const MIB = 1 << 20\n${program}` }), 'program.mjs')
  const flags = ['--expose-gc', '--no-concurrent-array-buffer-sweeping']
  const ended = await new Child([process.execPath, ...flags, path]).ended
  expect(ended).toMatchObject({ status: 0, stderr: '' })
  return JSON.parse(ended.stdout)
}

const IMPORTS = `
  import { addon } from '${urlOf('addon')}'
  const allocate = (length, keepMs = 600_000) => new Uint8Array(addon.allocateRecycled(length, 128 * MIB, keepMs))
  const leave = (length, byte, keepMs) => void allocate(length, keepMs).fill(byte)`

it.each([100, 2 * MIB, 3 * MIB + 1, 256 * MIB + 1])(
  'allocates %i bytes as a whole buffer that can be moved',
  (length) => {
    const bytes = allocate(length)
    expect([bytes.byteOffset, bytes.length, bytes.buffer.byteLength]).toEqual([0, length, length])
    bytes[length - 1] = 7
    const moved = structuredClone(bytes, { transfer: [bytes.buffer] })
    expect([bytes.length, moved.length, moved[length - 1]]).toEqual([0, length, 7])
  },
)

const canRecycle = addon && process.platform === 'linux' && Number.parseInt(process.versions.node, 10) <= 24

describe.runIf(canRecycle)('the memory of a large array', () => {
  it('is recycled by allocate', () => {
    const spy = vi.spyOn(addon, 'allocateRecycled')
    expect(allocate(2 * MIB).buffer).toBe(spy.mock.results[0].value)
    spy.mockRestore()
  })

  it('is used again once the array is collected, and only for one of nearly its size', async () => {
    const firstBytes = await printed(`${IMPORTS}
      leave(4 * MIB, 7)
      gc()
      const arrays = [4 * MIB + 1, 2 * MIB, 4 * MIB - 5000, 4 * MIB].map((length) => allocate(length))
      console.log(JSON.stringify(arrays.map((bytes) => bytes[0])))`)
    expect(firstBytes).toEqual([0, 0, 7, 0])
  })

  it('is not used again while a view or a moved buffer has it', async () => {
    const lastBytes = await printed(`${IMPORTS}
      const move = (bytes) => structuredClone(bytes, { transfer: [bytes.buffer] })
      const kept = (() => [allocate(4 * MIB).fill(1).subarray(-1), move(allocate(4 * MIB).fill(2))])()
      for (let round = 0; round < 4; round++) {
        gc()
        leave(4 * MIB, 9)
      }
      console.log(JSON.stringify(kept.map((bytes) => bytes.at(-1))))`)
    expect(lastBytes).toEqual([1, 2])
  })

  it('is kept only up to a limit', async () => {
    const reused = await printed(`${IMPORTS}
      const six = () => Array.from({ length: 6 }, () => allocate(32 * MIB))
      const mark = () => void six().map((bytes) => bytes.fill(1, 0, 1))
      mark()
      gc()
      console.log(six().filter((bytes) => bytes[0] === 1).length)`)
    expect(reused).toBe(4)
  })

  it('goes back to the system after a pause', async () => {
    await printed(`${IMPORTS}
      import { setTimeout as sleep } from 'node:timers/promises'
      const before = process.memoryUsage.rss()
      leave(64 * MIB, 1, 300)
      gc()
      while (process.memoryUsage.rss() > before + 32 * MIB) await sleep(50)
      console.log(true)`)
  })

  it('outlives the only thread that loaded the addon', async () => {
    const lastByte = await printed(`
      import { once } from 'node:events'
      import { isMainThread, parentPort, Worker } from 'node:worker_threads'
      async function fromWorker() {
        const worker = new Worker(new URL(import.meta.url))
        const [[bytes]] = await Promise.all([once(worker, 'message'), once(worker, 'exit')])
        return bytes.at(-1)
      }
      if (isMainThread) {
        console.log(await fromWorker())
        setImmediate(gc)
      } else {
        const { allocate } = await import('${urlOf('memory')}')
        const bytes = allocate(4 * MIB).fill(7)
        parentPort.postMessage(bytes, [bytes.buffer])
      }`)
    expect(lastByte).toBe(7)
  })
})
