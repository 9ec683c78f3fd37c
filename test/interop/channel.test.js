import { execFileSync } from 'node:child_process'
import { appendFileSync, chmodSync, existsSync, readdirSync, readFileSync, readlinkSync, writeFileSync } from 'node:fs'
import { basename, join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished, test } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, folderOf, MIB } from '../support/folders.js'
import { cli, startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const follow = (ticket, dir, ...flags) => cli(['follow', ticket, '-o', dir, '--json', ...flags])
const reached = (child, name, number) => child.event(name, ({ version }) => version === number)
const versionsIn = (dir) => readdirSync(join(dir, 'versions')).sort()

test('the daemon carries a channel across a kill, and --once takes the newest', async () => {
  const [dir, ticketFile] = [scratch(), join(scratch(), 'ticket')]
  const first = await startDaemon()
  const flags = ['--key-file', teamKey(), '--number', '5', '--ticket-file', ticketFile, '--metadata', 'step=a=b']
  const { ticket, root } = await first.result('publish', 'policy', checkpoint(1), ...flags)
  expect(readFileSync(ticketFile, 'utf8')).toBe(`${ticket}\n`)
  await first.child.kill()
  const daemons = join(first.home, 'daemons')
  const cutShort = join(daemons, readdirSync(daemons)[0], 'channels.json.0123456789ab.tmp')
  writeFileSync(cutShort, '{')

  const second = await startDaemon(first.home, ['--listen', first.addrs[0].replace(/\/p2p\/.*/, '')])
  expect(existsSync(cutShort)).toBe(false)
  const once = async () => (await follow(`@${ticketFile}`, dir, '--once').succeeded()).event('version')
  expect(await once()).toMatchObject({ version: 5, root, metadata: { step: 'a=b' } })
  expect((await second.text('publish', 'policy', checkpoint(2))).stdout).toBe(`${ticket}\n`)
  await second.result('publish', 'policy', checkpoint(3))
  expect((await once()).version).toBe(7)
  expect(digestsOf(join(dir, 'current'))).toEqual(digestsOf(checkpoint(3)))

  await second.child.kill()
  const alone = await follow(ticket, dir, '--once', '--wait', '300ms').ended
  expect([alone.status, alone.events.at(-1).code]).toEqual([1, 'UNREACHABLE'])
})

test('the daemon keeps a name to its key and its --keep, until the channel is removed', async () => {
  const daemon = await startDaemon()
  const publish = (...flags) =>
    cli(['publish', 'policy', checkpoint(1), '--home', daemon.home, '--socket', daemon.socket, ...flags]).ended
  await publish('--keep', '3')
  for (const _ of [2, 3]) await publish()
  expect((await publish('--ticket-file', join(scratch(), 'typo', 'ticket'))).status).toBe(2)
  expect((await publish('--key-file', teamKey(), '--number', '1')).stderr).toContain('would cut its followers off')
  expect((await daemon.result('status')).channels).toEqual([
    { name: 'policy', versions: [1, 2, 3], followers: 0, followerDetails: [] },
  ])
  await daemon.result('rm', '--channel', 'policy')
  const left = readdirSync(join(daemon.home, 'channels'), { recursive: true })
  expect([(await daemon.result('status')).channels, left.filter((path) => path.includes('versions/'))]).toEqual([
    [],
    [],
  ])
  expect((await daemon.result('publish', 'policy', checkpoint(2))).version).toBe(4)
})

test('--exec runs one at a time and at least once, keeps its version, and may fail', async () => {
  const dir = join(scratch(), 'a $(folder); with spaces')
  const script = `#!/bin/sh
cd "$(dirname "$0")"; echo "start $2" >> log
until [ -e "go$2" ] || [ ! -e hook ]; do sleep 0.02; done
cat "$1/step" > "read$2" && [ "$2" != 3 ]\n`
  const hooks = folderOf({ hook: script, log: '' })
  chmodSync(join(hooks, 'hook'), 0o755)
  const logged = (text) => eventually(() => expect(readFileSync(join(hooks, 'log'), 'utf8')).toBe(text))
  const go = (number) => writeFileSync(join(hooks, `go${number}`), '')
  const publisher = await startPeer()
  const publish = (step) => publisher.publish('policy', checkpoint(step))
  const { ticket } = await publish(1)
  const start = () => follow(ticket, dir, '--keep', '1', '--exec', join(hooks, 'hook'))

  const killed = start()
  await logged('start 1\n')
  await publish(2)
  await reached(killed, 'version', 2)
  expect(versionsIn(dir)).toEqual(['1', '2'])
  killed.kill()
  // The run outlives its follower. The next one follows meanwhile, and leaves it its turn and its version.
  const child = start()
  expect((await child.event('warning')).message).toMatch(/waiting for process \d+, .* for version 1/)
  await publish(3)
  await reached(child, 'version', 3)
  expect(versionsIn(dir)).toEqual(['1', '3'])
  await logged('start 1\n')
  for (const number of [1, 3, 4]) go(number)
  await child.event('warning', ({ message }) => /failed for version 3: .* exited with 1/.test(message))
  expect(readFileSync(join(hooks, 'read1'), 'utf8')).toBe('1')
  expect((await child.kill('SIGTERM')).status).toBe(0)
  const last = start()
  await reached(last, 'exec', 3)
  await publish(4)
  expect((await reached(last, 'exec', 4)).ok).toBe(true)
  expect((await last.kill('SIGTERM')).status).toBe(0)
  await follow(ticket, dir, '--once', '--exec', join(hooks, 'hook')).succeeded()
  await logged('start 1\nstart 3\nstart 3\nstart 4\n')
  expect([versionsIn(dir), readdirSync(join(dir, '.tensorswap'))]).toEqual([['4'], ['channel.json']])
})

test('a publisher clears what a kill left, and both sides free old versions on a full disk', async () => {
  const disk = scratch()
  execFileSync('mount', ['-t', 'tmpfs', '-o', 'size=16m', 'small', disk])
  onTestFinished(() => execFileSync('umount', ['--lazy', disk]))
  const fill = () => expect(() => appendFileSync(join(disk, 'ballast'), Buffer.alloc(16 * MIB))).toThrow('ENOSPC')
  const first = await startPeer({ home: disk })
  await first.publish('policy', checkpoint(1))
  await first.stop()
  const folder = join(disk, 'channels', readdirSync(join(disk, 'channels'))[0])
  writeFileSync(join(folder, 'channel.json.0123456789ab.tmp'), '{')
  const publisher = await startLocalPeer({ home: disk })
  const { ticket } = await publisher.publish('policy', checkpoint(2))
  expect(readdirSync(folder).filter((name) => name.endsWith('.tmp'))).toEqual([])

  const dir = join(disk, 'out')
  const follower = (await startPeer()).follow(ticket, { dir, keep: 1 })
  await reach(follower, 2)
  await publisher.publish('policy', checkpoint(3))
  await follower.whenReady()
  fill()
  await reach(follower, 3)
  await eventually(() => expect(versionsIn(dir)).toEqual(['3']))
  await follower.close()

  const held = await publisher.channels.hold('policy')
  fill()
  await held.publisher.empty().finally(held.release)
  expect(versionsIn(folder)).toEqual([])
})

test('kill -9 at any moment leaves current a whole version, and the next run cleans up', async () => {
  const [publisher, dir] = [await startPeer(), scratch()]
  const digests = new Map()
  const publish = async () => {
    const source = checkpoint(digests.size + 1, 4 * MIB)
    digests.set(String(digests.size + 1), digestsOf(source))
    return publisher.publish('policy', source)
  }
  const { ticket } = await publish()
  const current = join(dir, 'current')
  let stepMs = 0
  for (let tenths = 0; tenths < 10; tenths++) {
    const child = follow(ticket, dir, '--keep', '1')
    await reached(child, 'version', digests.size)
    // The first round times one step, over which the later kills are spread.
    const { version } = await publish()
    const startedAt = performance.now()
    await (stepMs === 0 ? reached(child, 'version', version) : sleep((stepMs * tenths) / 9))
    stepMs ||= performance.now() - startedAt
    await child.kill()
    expect(digestsOf(current)).toEqual(digests.get(basename(readlinkSync(current))))
    if (tenths % 2) await publish()
  }
  await follow(ticket, dir, '--keep', '1', '--once').succeeded()
  expect(digestsOf(current)).toEqual(digests.get(String(digests.size)))
  expect([versionsIn(dir), readdirSync(join(dir, '.tensorswap'))]).toEqual([[String(digests.size)], ['channel.json']])
})

test('status says what each follower has applied, through a failure, a restart and a rollback', async () => {
  const [daemon, dir] = [await startDaemon(), scratch()]
  const hook = join(folderOf({ hook: '#!/bin/sh\n[ "$2" != 3 ]\n' }), 'hook')
  chmodSync(hook, 0o755)
  const publish = (step) =>
    daemon.result('publish', 'policy', checkpoint(step), '--keep', '3', '--exclude', '*.safetensors')
  const followers = async () => (await daemon.result('status')).channels[0].followerDetails
  const shows = (...numbers) =>
    eventually(async () => expect((await followers()).map(({ applied }) => applied).sort()).toEqual(numbers))
  await publish(1)
  const { ticket } = await publish(2)
  const [first, plain] = [follow(ticket, dir, '--exec', hook), follow(ticket, scratch())]
  await shows(2, 2)
  expect(readdirSync(join(dir, 'current')).sort()).toEqual(['.tensorswap', 'step'])
  await publish(3)
  await Promise.all([reached(first, 'exec', 3), reached(plain, 'version', 3)])
  await shows(2, 3)
  const { stdout, stderr } = await daemon.text('status')
  expect(stdout + stderr).toMatch(/\n +12D\w+\/\w{8} at 127\.0\.0\.1:\d+: has applied 2, holds 2, 3\n/)

  await Promise.all([first.kill(), plain.kill()])
  const second = follow(ticket, dir, '--exec', hook)
  await reached(second, 'exec', 3)
  await shows(2)
  await second.kill()
  follow(ticket, dir, '--exec', hook, '--number', '1')
  await shows(1)
})
