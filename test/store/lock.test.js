import { readdirSync, rmSync, utimesSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setImmediate as turn } from 'node:timers/promises'
import { expect, it, onTestFinished, vi } from 'vitest'
import { FolderLock } from '../../dist/store/lock.js'
import { scratch } from '../support/scratch.js'

const OPTIONS = { timeoutMs: 60_000, onWait: () => {} }

/** Each look at the clock finds it a second later. */
function hurryClock(onLook = () => {}) {
  let now = 0
  const spy = vi.spyOn(performance, 'now').mockImplementation(() => {
    now += 1000
    onLook(now)
    return now
  })
  onTestFinished(() => spy.mockRestore())
}

it('lets one contender in at a time', async () => {
  const dir = scratch()
  let [inside, most] = [0, 0]
  const contend = async () => {
    const lock = new FolderLock(dir)
    await lock.acquire(OPTIONS)
    most = Math.max(most, ++inside)
    for (let count = 0; count < 200; count++) await turn()
    inside--
    await lock.release()
  }
  await Promise.all(Array.from({ length: 8 }, contend))
  expect([most, readdirSync(dir)]).toEqual([1, []])
})

it('waits for a holder on another host while its heart beats, and no longer', async () => {
  const dir = scratch()
  const path = join(dir, 'lock-remote')
  writeFileSync(path, '{"format":1,"host":"gpu-7","pid":12,"space":"elsewhere"}\n')
  hurryClock((now) => now < 30_000 && utimesSync(path, now, now))
  const onWait = vi.fn()
  const lock = new FolderLock(dir)
  await lock.acquire({ ...OPTIONS, onWait })
  expect(performance.now()).toBeGreaterThan(40_000)
  expect(onWait.mock.calls).toEqual([['process 12 on gpu-7', false]])
  await lock.release()
  expect(readdirSync(dir)).toEqual([])
})

it('names a holder that lives but has stopped', async () => {
  const dir = scratch()
  const holder = new FolderLock(dir)
  await holder.acquire(OPTIONS)
  onTestFinished(() => holder.release())
  hurryClock()
  await expect(new FolderLock(dir).acquire({ ...OPTIONS, timeoutMs: 1 })).rejects.toMatchObject({
    code: 'FOLDER_BUSY',
    message: expect.stringContaining(`process ${process.pid} on`),
  })
})

it('tells a holder that has been taken for dead', async () => {
  const dir = scratch()
  const lock = new FolderLock(dir)
  await lock.acquire(OPTIONS)
  rmSync(join(dir, readdirSync(dir)[0]))
  await expect(lock.check()).rejects.toMatchObject({ code: 'FOLDER_BUSY' })
  await lock.release()
})
