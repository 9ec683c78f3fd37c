import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { hostname } from 'node:os'
import { basename, join } from 'node:path'
import { expect, it, onTestFinished, vi } from 'vitest'
import { DaemonFolder } from '../../dist/daemon/folder.js'
import { machineOf } from '../../dist/store/machine/identity.js'
import { folderOf } from '../support/folders.js'
import { scratch } from '../support/scratch.js'

vi.mock('node:os', async (original) => ({ ...(await original()), hostname: vi.fn() }))
vi.mock('../../dist/store/machine/identity.js', () => ({ machineOf: vi.fn() }))

async function claim(home, host, machine) {
  hostname.mockReturnValue(host)
  machineOf.mockResolvedValue({ hasLocalHome: false, ...machine })
  const folder = await DaemonFolder.claim(home, new AbortController().signal)
  onTestFinished(() => folder.release())
  return folder
}

/** Starts and stops a daemon, and gives the name of its folder. */
async function run(home, host, machine) {
  const folder = await claim(home, host, machine)
  await folder.settle()
  await folder.release()
  return basename(folder.path)
}

it('follows a machine through its names, and leaves a name that it has given up to another machine', async () => {
  const home = scratch()
  const [laptop, other] = [{ id: 'laptop' }, { id: 'other' }]
  expect([await run(home, 'a b', laptop), await run(home, 'c', laptop)]).toEqual(['a%20b', 'a%20b'])
  const taken = await run(home, 'a b', other)
  expect(taken).toMatch(/^a%20b-\w+$/)
  expect([await run(home, 'a b', other), await run(home, 'd', other)]).toEqual([taken, taken])
  expect(await claim(home, 'e', laptop)).toMatchObject({ firstHost: 'a b', formerHost: 'c' })
})

it.each([
  ['other ids', { id: '1' }, { id: '2' }],
  ['no ids', {}, {}],
])('keeps machines with %s apart while one is off, and knows a name on another machine', async (_, one, two) => {
  const home = scratch()
  expect([await run(home, 'a', one), await run(home, 'b', two), await run(home, 'a', two)]).toEqual(['a', 'b', 'a'])
})

it('keeps two daemons of one machine apart, whichever starts first afterwards', async () => {
  const [home, machine] = [scratch(), { id: '1' }]
  const first = await claim(home, 'a', machine)
  await first.settle()
  await expect(claim(home, 'a', machine)).rejects.toMatchObject({ code: 'FOLDER_BUSY' })
  expect(await run(home, 'b', machine)).toBe('b')
  await first.release()
  expect([await run(home, 'b', machine), await run(home, 'a', machine)]).toEqual(['b', 'a'])
})

it('takes over a folder with no record only on a disk that no other host can have used', async () => {
  const stored = () => folderOf({ 'daemons/old/holdings.json': '{}' })
  expect(await run(stored(), 'new', { id: '1', hasLocalHome: true })).toBe('old')
  expect(await run(stored(), 'new', { id: '1' })).toBe('new')
  expect(await run(stored(), 'old', { id: '1' })).toBe('old')
})

it('changes nothing for a start that fails', async () => {
  const home = scratch()
  await (await claim(home, 'a', { id: '1' })).release()
  expect(readdirSync(join(home, 'daemons'))).toEqual([])
  await run(home, 'a', { id: '1' })
  await (await claim(home, 'b', { id: '1' })).release()
  expect(JSON.parse(readFileSync(join(home, 'daemons/a/host.json'))).host).toBe('a')
  expect(existsSync(join(home, 'daemons/b'))).toBe(false)
})
