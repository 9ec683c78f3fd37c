import { execFileSync } from 'node:child_process'
import { lstatSync, mkdirSync, readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { beforeAll, describe, expect, it, onTestFinished } from 'vitest'
import { partPath } from '../../dist/store/fetched/folder-state.js'
import { Child } from '../support/child.js'
import { awkwardModel, digestsOf, folderOf, MIB } from '../support/folders.js'
import { snapshot } from '../support/hub.js'
import { IS_LONG } from '../support/long.js'
import { fuseFolder } from '../support/mounts.js'
import { cli, cliGet, cliShare } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'
import { PYTHON } from '../support/tools.js'
import { expectExactCopy, on, twoHosts, WAYS } from './ways.js'

const PATTERNS = ['model.safetensors', '*config.json', 'tokenizer.json', 'vocab.*', 'merges.txt']

describe.each([
  ['openai-community/gpt2', 'bafybeicp2ibplqou6tayywz7n7cjchh5q3tu5ha4tpkkeec4y4wb3p2um4'],
  ['sentence-transformers/all-MiniLM-L6-v2', 'bafybeicn7edmkfd4ffdx6sh2tdaivuaxlax2j3dmpxspvf7vieldvb37oi'],
])("%s, shared from the Hub cache's links", (repo, weightsRoot) => {
  let source
  beforeAll(() => {
    source = snapshot(repo, PATTERNS)
    expect(lstatSync(join(source, 'model.safetensors')).isSymbolicLink()).toBe(true)
  })

  const ways = IS_LONG || repo.includes('MiniLM') ? Object.keys(WAYS) : ['over lanes']
  it.each(ways)('arrives byte-identical %s', (way) => expectExactCopy(source, way))

  it('has the same root for ever', async () => {
    expect((await cliShare(source, ['--include', 'model.safetensors'])).root).toBe(weightsRoot)
  })
})

it('an awkward folder arrives byte-identical with the lane port blocked', () =>
  expectExactCopy(folderOf(awkwardModel()), 'with the lane port blocked at both ends'))

describe('between hosts', () => {
  const FILES = { 'weights.bin': seededBytes(100 * MIB, 1) }

  it('a lane is dialled from the other side when one lane port is blocked', async () => {
    const [from, to] = twoHosts({ mbit: 200 })
    from.block(7448)
    const [source, out] = [folderOf(FILES), scratch()]
    const { ticket } = await cliShare(source, [], on(from))
    const lane = await cli(['doctor', ticket], on(to)).succeeded()
    expect(lane.stdout).toMatch(/ok +lane +open/)
    await cliGet(ticket, out, [], on(to))
    expect(digestsOf(out)).toEqual(digestsOf(source))
  })

  it('a second peer gives way on the default ports', async () => {
    const [host] = twoHosts()
    const [first, second] = [
      await cliShare(folderOf({ a: '1' }), [], on(host)),
      await cliShare(folderOf({ a: '2' }), [], on(host)),
    ]
    expect([first.addrs, first.lanePort]).toEqual([[expect.stringContaining(`/ip4/${host.address}/tcp/7447/`)], 7448])
    expect([second.addrs[0].includes('/7447/'), second.lanePort === 7448]).toEqual([false, false])
    await cliGet(second.ticket, scratch(), [], on(host))
  })

  it('kill -9 of the sharer and then of the fetcher costs only what was in flight', async () => {
    const [from, to] = twoHosts({ mbit: 200 })
    const [source, out, home] = [folderOf(FILES), scratch(), ['--home', scratch()]]
    const first = await cliShare(source, home, on(from))
    const get = cli(['get', first.ticket, '-o', out, '--json'], on(to))
    await get.event('progress', ({ doneBytes }) => doneBytes > 10 * MIB)
    await first.child.kill()
    expect((await cliShare(source, home, on(from))).ticket).toBe(first.ticket)
    const { doneBytes } = await get.event('progress', ({ doneBytes }) => doneBytes >= 42 * MIB)
    await get.kill()
    const { wireBytes, reusedBytes } = await cliGet(first.ticket, out, [], on(to))
    expect([reusedBytes >= doneBytes, wireBytes + reusedBytes]).toEqual([true, 100 * MIB])
    expect(digestsOf(out)).toEqual(digestsOf(source))
  })

  it('a lane that a firewall cuts in mid-transfer gives way to the stream', async () => {
    const [from, to] = twoHosts({ mbit: 200 })
    const [source, out] = [folderOf(FILES), scratch()]
    const get = cli(
      ['get', (await cliShare(source, [], on(from))).ticket, '-o', out, '--json', '--timeout', '10s'],
      on(to),
    )
    await get.event('progress', ({ doneBytes }) => doneBytes > 5 * MIB)
    for (const host of [from, to]) host.block(7448)
    await get.succeeded()
    expect([get.events.at(-1).transport, digestsOf(out)]).toEqual(['stream', digestsOf(source)])
  })

  it('a source that drops every packet is named', async () => {
    const [from, to] = twoHosts()
    const { ticket } = await cliShare(folderOf({ a: '1' }), [], on(from))
    from.block(7447)
    const { status, stderr } = await cli(['get', ticket, '-o', scratch(), '--wait', '2s'], on(to)).ended
    expect([status, stderr]).toEqual([
      1,
      expect.stringMatching(new RegExp(`${from.address}:7447 .*no answer \\[UNREACHABLE\\]`)),
    ])
  })
})

describe('the destination', () => {
  function mount(options) {
    const dir = join(scratch(), 'disk')
    mkdirSync(dir)
    execFileSync('mount', ['-t', 'tmpfs', '-o', options, 'tmpfs', dir])
    onTestFinished(() => execFileSync('umount', ['-l', dir]))
    return dir
  }

  it('that is too small is found before anything is fetched', async () => {
    const source = await ScriptedPeer.start({ big: seededBytes(20 * MIB, 1) })
    const { status, stderr } = await cli(['get', source.ticket, '-o', mount('size=8m')]).ended
    expect([status, stderr, source.wants]).toEqual([
      1,
      expect.stringMatching(/20,971,520 more bytes are needed.*\[DISK_FULL\]/),
      [],
    ])
  })

  it('that fills up in mid-transfer says so, and keeps what was fetched', async () => {
    const files = { big: seededBytes(20 * MIB, 1) }
    const [source, disk] = [await ScriptedPeer.start(files, { allowance: 5 }), mount('size=24m')]
    const get = cli(['get', source.ticket, '-o', join(disk, 'out'), '--json'])
    await get.event('progress', ({ doneBytes }) => doneBytes === 5 * MIB)
    folderOf({ filler: Buffer.alloc(15 * MIB) }, disk)
    source.allow()
    await get.ended
    expect([get.status, get.events.at(-1)]).toMatchObject([
      1,
      { code: 'DISK_FULL', message: expect.stringMatching(/big: the disk is full/) },
    ])
    rmSync(join(disk, 'filler'))
    expect((await cliGet(source.ticket, join(disk, 'out'))).reusedBytes).toBeGreaterThanOrEqual(5 * MIB)
    expect(digestsOf(join(disk, 'out'))).toEqual(digestsOf(folderOf(files)))
  })

  it.each([
    ['read-only', 'ro', /file system is read-only/],
    ['not ours', 'mode=555', /permission denied/],
  ])('that is %s is named', async (_, options, cause) => {
    const [{ ticket }, disk] = [await cliShare(folderOf({ a: '1' })), mount(options)]
    const prefix = ['setpriv', '--bounding-set', '-dac_override']
    const { status, stderr } = await cli(['get', ticket, '-o', join(disk, 'out')], { prefix }).ended
    expect([status, stderr, readdirSync(disk)]).toEqual([1, expect.stringMatching(cause), []])
  })
})

it('does not blame the source while its own disk holds up a write for longer than the timeout', async () => {
  const files = { 'weights.bin': seededBytes(2 * MIB, 1) }
  // On a local disk the part stays open, and no lease can be taken on an open file.
  const [source, out] = [await ScriptedPeer.start(files, { allowance: 0 }), fuseFolder()]
  const program = fileURLToPath(new URL('hold-file.py', import.meta.url))
  const holder = new Child([PYTHON, program, partPath(out, 'weights.bin'), '7'])
  onTestFinished(() => holder.kill())
  await holder.event('ready')
  await Promise.all([cliGet(source.ticket, out, ['--timeout', '6s']), holder.event('held').then(() => source.allow())])
  expect([digestsOf(out), source.sessions.length]).toEqual([digestsOf(folderOf(files)), 1])
})
