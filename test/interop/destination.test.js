// Destinations on real disks of awkward kinds. It needs root, exfatprogs and exfat-fuse.
import { execFileSync } from 'node:child_process'
import { appendFileSync, readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { digestsOf, folderOf, MIB } from '../support/folders.js'
import { cli, cliGet, cliShare, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const run = (...command) => execFileSync(command[0], command.slice(1), { encoding: 'utf8', stdio: 'pipe' }).trim()
const failure = (code, message) => ({ code, message: expect.stringMatching(message) })

async function mounted(mount, use) {
  const dir = scratch()
  mount(dir)
  await use(dir).finally(() => run('umount', '--lazy', dir))
}

const onTmpfs = (use) => mounted((dir) => run('mount', '-t', 'tmpfs', '-o', 'size=8m', 'test', dir), use)

async function onExfat(use) {
  const image = join(scratch(), 'image')
  run('truncate', '-s', '32M', image)
  run('mkfs.exfat', image)
  const device = run('losetup', '--find', '--show', image)
  await mounted((dir) => run('mount.exfat-fuse', device, dir), use).finally(() => run('losetup', '-d', device))
}

async function saver() {
  const peer = await startPeer()
  return async (files, out) => {
    const model = await peer.open((await peer.share(folderOf(files))).ticket)
    return model.save(out).finally(() => model.close())
  }
}

it('refuses names that a disk takes for one or cannot hold, and upgrades across a change of case', () =>
  onExfat(async (out) => {
    const save = await saver()
    for (const files of [
      { 'sub/Été': '1', 'SUB/été': '2' },
      { a: '1', 'A/b': '2' },
    ])
      await expect(save(files, out)).rejects.toMatchObject(failure('BAD_PATH', /are one name/))
    await expect(save({ 'step:1': '1' }, out)).rejects.toMatchObject(failure('BAD_PATH', /cannot hold the name step:1/))
    expect(readdirSync(out)).toEqual([])

    const weights = seededBytes(2 * MIB, 1)
    await save({ Same: weights, Changed: '1', gone: '1' }, out)
    await save({ same: weights, changed: '2' }, out)
    const found = Object.entries(digestsOf(out)).map(([path, digest]) => [path.toLowerCase(), digest])
    expect(Object.fromEntries(found)).toEqual(digestsOf(folderOf({ same: weights, changed: '2' })))
  }))

it('checks and serves a whole copy on a read-only disk, with or without its record, and names what differs', () =>
  onTmpfs(async (disk) => {
    const files = { weights: seededBytes(MIB, 1), notes: 'notes' }
    const [fetched, copied, edited] = ['fetched', 'copied', 'edited'].map((name) => join(disk, name))
    const [origin, peer] = await Promise.all([startPeer(), startPeer()])
    const { ticket } = await origin.share(folderOf(files))
    const model = await peer.open(ticket)
    await (await saver())(files, fetched)
    await (await saver())(files, edited)
    folderOf(files, copied)
    folderOf({ notes: 'edit' }, edited)
    run('mount', '-o', 'remount,ro', disk)

    await expect(model.save(edited)).rejects.toMatchObject(failure('PERMISSION_DENIED', /read-only.*differs.* notes$/))
    expect(await cliGet(ticket, fetched)).toMatchObject({ wireBytes: 0 })
    expect(await model.save(copied)).toMatchObject({ wireBytes: 0 })
    await origin.stop()
    const out = scratch()
    await (await (await startPeer({ peers: peer.addrs })).open(ticket)).save(out)
    expect(digestsOf(out)).toEqual(digestsOf(copied))
  }))

it('confirms a whole copy on a full disk', () =>
  onTmpfs(async (disk) => {
    const [save, files] = [await saver(), { weights: seededBytes(MIB, 1) }]
    await save(files, join(disk, 'out'))
    expect(() => appendFileSync(join(disk, 'ballast'), Buffer.alloc(8 * MIB))).toThrow('ENOSPC')
    expect(await save(files, join(disk, 'out'))).toMatchObject({ reusedBytes: MIB })
    rmSync(join(disk, 'ballast'))
  }))

it("has get refuse the user's file until --overwrite is given, and verify name one that hides the weights", async () => {
  const { ticket } = await cliShare(folderOf({ 'pytorch_model.bin': 'weights' }))
  const out = folderOf({ 'pytorch_model.bin': 'own' })
  const refused = await cli(['get', ticket, '-o', out, '--json']).ended
  expect([refused.status, refused.events.at(-1).code]).toEqual([2, 'WOULD_OVERWRITE'])
  await cliGet(ticket, out, ['--overwrite'])
  folderOf({ 'model.safetensors': 'own' }, out)
  const verified = await cli(['verify', out, '--json']).ended
  expect([verified.status, verified.events.find(({ event }) => event === 'damaged').file]).toEqual([
    1,
    'model.safetensors',
  ])
})
