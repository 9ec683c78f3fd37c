import { join } from 'node:path'
import { expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { Child } from '../support/child.js'
import { folderOf } from '../support/folders.js'

const PROGRAM = `
  import { once } from 'node:events'
  import { setTimeout as sleep } from 'node:timers/promises'
  import { isMainThread, parentPort, Worker } from 'node:worker_threads'

  if (isMainThread) {
    for (let round = 0; round < 10; round++) {
      const worker = new Worker(new URL(import.meta.url))
      await once(worker, 'message')
      await sleep(2)
      await worker.terminate()
    }
  } else {
    const { addon } = await import('${new URL('../../dist/kernels/addon.js', import.meta.url)}')
    parentPort.postMessage('calling')
    for (;;) {
      try {
        addon.borrow(0)
      } catch {}
    }
  }`

it.runIf(addon)('leaves the process alive when a thread is stopped inside it', async () => {
  const program = join(folderOf({ 'stop.mjs': PROGRAM }), 'stop.mjs')
  expect(await new Child([process.execPath, program]).ended).toMatchObject({ status: 0, stderr: '' })
})
