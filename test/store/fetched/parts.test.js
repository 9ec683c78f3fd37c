import { appendFileSync, closeSync, linkSync, openSync, renameSync, rmSync, truncateSync, writeSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { partPath } from '../../../dist/store/fetched/folder-state.js'
import { PartWatch } from '../../../dist/store/fetched/part-watch.js'
import { isOnLocalDisk } from '../../../dist/store/file-system.js'
import { digestsOf, flipByte, folderOf, MIB } from '../../support/folders.js'
import { openShared } from '../../support/peers.js'
import { seededBytes } from '../../support/random.js'
import { scratch } from '../../support/scratch.js'

const CHANGES = {
  flipped: (path) => flipByte(path, 1),
  shortened: (path) => truncateSync(path, 1),
  lengthened: (path) => appendFileSync(path, 'more'),
  removed: (path) => rmSync(path),
  replaced: (path) => renameSync(join(folderOf({ other: 'other' }), 'other'), path),
  linked(path) {
    const other = join(scratch(), 'other')
    linkSync(path, other)
    flipByte(other, 1)
  },
}

it("tells another program's changes to parts from our own writes", async ({ skip }) => {
  const names = ['own', ...Object.keys(CHANGES)]
  const folder = join(folderOf(Object.fromEntries(names.map((name) => [`parts/${name}`, '']))), 'parts')
  skip(!(await isOnLocalDisk(folder)), 'it needs a local Linux disk')
  const watch = new PartWatch(folder)
  onTestFinished(() => watch.close())
  await watch.start(names.map((name) => join(folder, name)))
  const writeAll = (offset) => names.map((name) => writeSync(watch.descriptorOf(join(folder, name)), 'ours', offset))
  writeAll(0)
  closeSync(openSync(join(folder, 'own'), 'r+'))
  expect((await watch.untouched()).size).toBe(names.length)
  for (const [name, change] of Object.entries(CHANGES)) change(join(folder, name))
  writeAll(4)
  expect([...(await watch.untouched())]).toEqual([join(folder, 'own')])
})

it('gives no file its name after another program has changed a part, and mends it at the next run', async () => {
  const { model, source } = await openShared({ large: seededBytes(MIB + 1, 1), small: seededBytes(100, 2) })
  for (const name of ['large', 'small']) {
    for (const change of Object.values(CHANGES)) {
      const out = scratch()
      const onProgress = ({ doneBytes, totalBytes }) => doneBytes === totalBytes && change(partPath(out, name))
      const message = expect.stringContaining(`another program changed ${name}`)
      await expect(model.save(out, { onProgress })).rejects.toMatchObject({ code: 'SOURCE_CHANGED', message })
      expect(digestsOf(out)).toEqual({})
      if (change !== CHANGES.flipped) continue
      await model.save(out)
      expect(digestsOf(out)).toEqual(digestsOf(source))
    }
  }
})
