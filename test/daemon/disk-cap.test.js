import { existsSync, mkdirSync, renameSync, rmSync, truncateSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it, onTestFinished, vi } from 'vitest'
import '../../dist/promise-shim.js'
import { DiskCap } from '../../dist/daemon/disk/cap.js'
import { Home } from '../../dist/store/home/home.js'
import { MIB } from '../support/folders.js'
import { scratch } from '../support/scratch.js'

/** The files are sparse, which the cap must count at their full length. */
function write(path, mib) {
  writeFileSync(path, '')
  truncateSync(path, mib * MIB)
}

function rig(capMib, { folder = scratch(), waitMs = 0 } = {}) {
  const [lines, evicted, kept, busy] = [[], [], new Map(), new Set()]
  const models = join(folder, 'models')
  mkdirSync(models, { recursive: true })
  const cap = new DiskCap({
    capBytes: capMib * MIB,
    folder,
    home: new Home(scratch()),
    log: (level, message, fields) => lines.push({ level, message, ...fields }),
    holders: () => [{ name: 'an add', paths: [models] }],
    whyKept: ({ id }) => kept.get(id),
    waitMs,
  })
  onTestFinished(() => cap.stop())
  const pulls = new Map()
  /** `files` maps names in the folder to their sizes in MiB. A file that another pull has too outlasts this one. */
  const pull = (id, files, evict = () => {}) => {
    const paths = Object.keys(files).map((name) => join(folder, name))
    for (const [name, mib] of Object.entries(files)) write(join(folder, name), mib)
    pulls.set(id, paths)
    const remove = async () => {
      evict()
      pulls.delete(id)
      evicted.push(id)
      for (const path of paths) if (![...pulls.values()].flat().includes(path)) rmSync(path)
    }
    cap.pulls.register({ id, name: id, paths: () => paths, isBusy: () => busy.has(id), evict: remove })
  }
  const need = (name, mib, more) => ({
    name,
    files: [{ path: join(folder, `${name}.part`), keptPath: join(folder, name), bytes: mib * MIB }],
    ...more,
  })
  return { cap, folder, models, lines, evicted, kept, busy, pull, need }
}

async function filled(options) {
  const made = rig(100, options)
  for (const id of ['a', 'b', 'c']) made.pull(id, { [id]: 30 })
  await made.cap.start()
  return made
}

it('evicts the least recently used, and no more than it must, in an order that outlasts a restart', async () => {
  const first = await filled()
  for (const id of ['c', 'a', 'b']) first.cap.pulls.use(id)()
  await first.cap.stop()
  const { cap, need, evicted, lines } = await filled({ folder: first.folder })
  await cap.reserve(need('d', 30))
  expect(evicted).toEqual(['c'])
  await cap.reserve(need('e', 30))
  expect(evicted).toEqual(['c', 'a'])
  expect(lines[0]).toEqual({ level: 'info', message: 'evicted', name: 'c', bytes: 30 * MIB, for: 'd' })
  expect(await cap.usage()).toMatchObject({ evictableBytes: 30 * MIB, evictions: 2, evictedBytes: 60 * MIB })
})

it('evicts nothing for what could not fit, and says what holds the space', async () => {
  const { cap, need, evicted, kept, models } = await filled()
  kept.set('a', 'pinned')
  write(join(models, 'weights'), 5)
  await expect(cap.reserve(need('huge', 101))).rejects.toMatchObject({
    code: 'OVER_DISK_CAP',
    message: expect.stringContaining('huge needs 101.0 MiB, and --max-disk is 100.0 MiB'),
  })
  await expect(cap.reserve(need('large', 70))).rejects.toMatchObject({
    retryable: false,
    message: expect.stringContaining('30.0 MiB for a (pinned), 5.0 MiB for an add'),
  })
  await expect(cap.reserve(need('later', 20, { mayEvict: false }))).rejects.toMatchObject({ code: 'OVER_DISK_CAP' })
  expect([evicted, (await cap.usage()).refusals]).toEqual([[], 2])
})

it('passes over what is being read, and waits for it if nothing else makes room', async () => {
  const { cap, need, evicted, busy } = await filled({ waitMs: 30_000 })
  const endRead = cap.pulls.use('a')
  busy.add('b')
  cap.pulls.touch('c')
  await cap.reserve(need('d', 30))
  const waiting = cap.reserve(need('e', 30))
  await expect(cap.reserve(need('f', 30, { mayWait: false }))).rejects.toMatchObject({
    retryable: true,
    message: expect.stringContaining('a (in use)'),
  })
  expect(evicted).toEqual(['c'])
  endRead()
  await waiting
  expect(evicted).toEqual(['c', 'a'])
})

it('gives the same room to only one of many downloads, and counts a file once through its rename', async () => {
  const { cap, need, folder } = rig(100)
  await cap.start()
  const names = ['a', 'b', 'c', 'd', 'e']
  const outcomes = await Promise.allSettled(names.map((name) => cap.reserve(need(name, 30))))
  expect(outcomes.filter(({ value }) => value).length).toBe(3)
  const name = names[outcomes.findIndex(({ value }) => value)]
  const usedMib = async () => Math.floor((await cap.usage()).usedBytes / MIB)
  write(join(folder, `${name}.part`), 30)
  await cap.reserve(need(name, 30)).then((release) => release())
  expect(await usedMib()).toBe(90)
  renameSync(join(folder, `${name}.part`), join(folder, name))
  expect(await usedMib()).toBe(90)
  for (const { value: release } of outcomes) release?.()
  expect(await usedMib()).toBe(30)
})

it('keeps a pull whose eviction would free nothing, and goes past one that cannot be deleted', async () => {
  const { cap, need, pull, kept, evicted, lines } = rig(100)
  pull('old commit', { shared: 30 })
  pull('stuck', { stuck: 30 }, () => {
    throw new Error('read-only')
  })
  pull('other', { other: 30 })
  pull('new commit', { shared: 30 })
  kept.set('new commit', 'held')
  await cap.start()
  await cap.reserve(need('d', 30))
  expect(evicted).toEqual(['other'])
  expect(lines[0]).toMatchObject({ level: 'warning', message: 'read-only' })
})

it('evicts what it may under a lowered cap, whatever has become of the stored order', async () => {
  const { cap, pull, kept, lines, folder } = rig(20)
  writeFileSync(join(folder, 'use-order.json'), '{"form')
  for (const id of ['a', 'b']) pull(id, { [id]: 30 })
  kept.set('a', 'pinned')
  await cap.start()
  expect(['a', 'b'].filter((name) => existsSync(join(folder, name)))).toEqual(['a'])
  expect(lines.map(({ message }) => message)).toEqual([
    expect.stringContaining('pulls may be evicted in another order'),
    expect.stringContaining('take 60.0 MiB, which is over --max-disk 20.0 MiB'),
    'evicted',
    expect.stringContaining('30.0 MiB for a (pinned)'),
  ])
  kept.clear()
  await vi.waitFor(() => expect(existsSync(join(folder, 'a'))).toBe(false), 30_000)
})
