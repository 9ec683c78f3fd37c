import { join } from 'node:path'
import { Worker } from 'node:worker_threads'
import { expect, it, onTestFinished, vi } from 'vitest'
import { WorkerPool } from '../../dist/worker/pool.js'
import { folderOf, sha256 } from '../support/folders.js'

it('fails the calls of a thread that ends without an error, and starts another for the next', async () => {
  const pool = new WorkerPool()
  onTestFinished(() => pool.stop())
  const hash = (path) => pool.hashFile(path, 0, Uint32Array.of(3))
  const path = join(folderOf({ a: 'abc' }), 'a')
  const spy = vi.spyOn(Worker.prototype, 'postMessage').mockImplementationOnce(function () {
    this.terminate()
  })
  onTestFinished(() => spy.mockRestore())
  await expect(hash(path)).rejects.toMatchObject({ code: 'INTERNAL', message: expect.stringMatching(/worker thread/) })
  expect(Buffer.from(await hash(path)).toString('hex')).toBe(sha256('abc'))
})
