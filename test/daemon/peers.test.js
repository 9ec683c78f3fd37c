import { chmodSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { peerTable } from '../../dist/cli/peer-table.js'
import { writeKeyFile } from '../../dist/store/home/key-file.js'
import { folderOf, MIB } from '../support/folders.js'
import { cli, cliShare } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { eventually, startDaemon } from './start-daemon.js'

it("shows a team's capabilities, ranks who could hold a model, and prices what crosses zones", async () => {
  const bin = folderOf({ 'nvidia-smi': "#!/bin/sh\necho 'NVIDIA L4, 1024'\necho 'NVIDIA L4, 1024'\n" })
  chmodSync(join(bin, 'nvidia-smi'), 0o755)
  await writeKeyFile(join(bin, 'key'))
  const team = ['--secret-file', join(bin, 'key')]
  const env = { PATH: `${bin}:${process.env.PATH}` }
  const far = await startDaemon(scratch(), [...team, '--zone', 'west', '--egress-cost', '100'], { env })
  const near = await startDaemon(scratch(), [...team, '--zone', 'east', '--peer', far.addrs[0]])
  const { root } = await far.result('add', folderOf({ a: seededBytes(2 * MIB, 1) }))

  await eventually(async () =>
    expect(await near.result('peers', '--fits', root)).toMatchObject({
      root,
      bytes: 2 * MIB,
      summary: { peers: 2, healthy: 2, measured: 2 },
      peers: [
        { id: far.peerId, self: false, fits: 'gpu', zone: 'west' },
        { id: near.peerId, self: true },
      ],
    }),
  )
  expect((await near.text('status')).stdout).not.toContain('across zones')
  await near.result('add', root)
  const [peers, status] = await Promise.all([near.text('peers', '--strategy', 'most-memory'), near.text('status')])
  expect(peers.stdout).toMatch(new RegExp(`${far.peerId} .* healthy .* 2 x NVIDIA L4 1.0 GiB\n`))
  expect(peers.stdout).toMatch(new RegExp(`${near.peerId} .* this daemon `))
  expect(status.stdout).toContain('across zones: 2.0 MiB received at a cost of 0.21, 0 B sent')
})

it('says why it has no capabilities to show without a team, and sizes a whole model from a part of it', async () => {
  const [daemon, origin] = await Promise.all([startDaemon(), cliShare(folderOf({ a: '1', b: '22' }))])
  await daemon.result('add', origin.ticket, '--include', 'a')
  await origin.child.kill()
  const { stdout, stderr } = await daemon.text('peers', '--fits', origin.root)
  expect(stdout).toContain(`1 of them could hold ${origin.root}, 3 B`)
  expect(stderr).toContain('has no --secret-file')
})

it('refuses an unknown strategy, and a path to fit', async () => {
  const ended = await Promise.all(['--strategy', '--fits'].map((flag) => cli(['peers', flag, '.']).ended))
  expect(ended).toMatchObject([
    { status: 2, stderr: expect.stringContaining('best-fit, load-balanced') },
    { status: 2, stderr: expect.stringContaining('is a path') },
  ])
})

it("keeps a peer's text from the terminal, and within its column", () => {
  const gpus = [{ vendor: 'x', model: 'y'.repeat(5000), memoryBytes: 0 }]
  const capabilities = { cores: 1, memoryBytes: 1, freeMemoryBytes: 1, freeDiskBytes: 1, fastPaths: ['a\nb'], gpus }
  const [, row] = peerTable([{ id: 'p', state: 'healthy', errorRate: 0, zone: '\x1b[2J', capabilities }])
  expect(row).toMatch(/ \\u001b\[2J .* a\\u000ab +1 x x y{57}…$/)
})
