import { expect, it, onTestFinished } from 'vitest'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliGet, startPeer, teamKey } from '../support/peers.js'
import { startS3 } from '../support/s3.js'
import { scratch } from '../support/scratch.js'
import { eventually, startDaemon } from './start-daemon.js'

const LAYERS = Object.fromEntries([0, 1, 2, 3].map((layer) => [`layers.${layer}.w`, MIB]))
const FILES = { 'config.json': '{}', 'vocab.txt': 'a b', 'notes.md': '#', 'model.safetensors': tensorFile(LAYERS) }
const only = (...paths) => digestsOf(folderOf(Object.fromEntries(paths.map((path) => [path, FILES[path]]))))

async function restarted(daemon, flags, options) {
  await daemon.child.kill()
  const again = await startDaemon(daemon.home, flags, options)
  await eventually(async () =>
    expect(new Set((await again.result('status')).models.map(({ state }) => state))).toEqual(new Set(['held'])),
  )
  return again
}

it('adds globs, layers and tensors of a ticket to each other, and serves them all after a restart', async () => {
  const share = await (await startPeer()).share(folderOf(FILES))
  const first = await startDaemon()
  const add = (...pick) => first.result('add', share.ticket, ...pick)
  await Promise.all([add('--include', 'config.json'), add('--layers', '0-1')])
  const { path } = await add('--tensors', 'layers.3.w', '--include', 'vocab.txt')
  const refused = await first.command('add', share.ticket, '--include', 'notes.md', '--public').event('error')
  expect(refused.message).toContain('would become public too')
  const [peer, expected] = [await startPeer(), scratch()]
  const whole = await peer.open(share.ticket, { include: ['config.json', 'vocab.txt'] })
  await whole.save(expected, { tensors: ['layers.[013].w'] })
  expect(digestsOf(path)).toEqual(digestsOf(expected))
  await Promise.all([whole.close(), share.close()])

  const second = await restarted(first)
  expect((await second.result('status')).models).toHaveLength(1)
  const { ticket } = await second.result('add', share.ticket, '--include', 'config.json')
  const out = scratch()
  await cliGet(ticket, out, ['--tensors', 'layers.[013].w', '--include', '*.json', '--include', '*.txt'])
  expect(digestsOf(out)).toEqual(digestsOf(expected))
})

it.runIf(IS_LONG)("keeps the whole of a model in the user's folder when a part is added", async () => {
  const share = await (await startPeer()).share(folderOf(FILES))
  const [daemon, out] = [await startDaemon(), scratch()]
  for (const pick of [['--layers', '2'], [], ['--layers', '1']])
    await daemon.result('add', share.ticket, '-o', out, ...pick)
  expect(await daemon.command('add', share.ticket, '-o', out, '--layers', '9').event('error')).toMatchObject({
    code: 'NO_MATCH',
  })
  await share.close()
  await restarted(daemon)
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
})

async function checkPicksOfName(name, to, s3) {
  const hub = await startHub(FILES)
  const [env, team] = [s3?.env ?? hubVariables(hub.url), ['--secret-file', teamKey()]]
  const first = await startDaemon(scratch(), team, { env })
  await first.result('add', name, '--include', '*.safetensors', ...to)
  const again = await restarted(first, team, { env })
  const { path, originBytes } = await again.result('add', name, '--include', 'config.json', ...to)
  const both = only('model.safetensors', 'config.json')
  expect([digestsOf(path), originBytes < MIB]).toEqual([both, true])

  hub.close()
  const cutOff = s3 ? { ...env, AWS_ENDPOINT_URL: hub.url } : hubVariables(hub.url)
  const daemon = await restarted(again, team, { env: { ...cutOff, HF_HUB_CACHE: env.HF_HUB_CACHE } })
  const out = scratch()
  const pick = ['--include', '*.safetensors', '--include', 'config.json']
  await cliGet(name, out, [...pick, ...team, '--peer', daemon.addrs[0]], { env: cutOff })
  expect(digestsOf(out)).toEqual(both)
}

it.runIf(IS_LONG)('gives the team both picks of an hf:// name without the Hub, wherever they were added', async () => {
  for (const to of [[], ['-o', scratch()]]) await checkPicksOfName(NAME, to)
})

it.runIf(IS_LONG)('does the same for an s3:// name', async () => {
  const [s3, name] = [await startS3(), 's3://models/picked']
  onTestFinished(s3.stop)
  await s3.upload(folderOf(FILES), name)
  await Promise.all([[], ['-o', scratch()]].map((to) => checkPicksOfName(name, to, s3)))
})

it.runIf(IS_LONG)("adds picks and layers of a name that come from a member's copy", async () => {
  const [hub, team] = [await startHub(FILES), ['--secret-file', teamKey()]]
  const holder = await startDaemon(scratch(), team, { env: hubVariables(hub.url) })
  await holder.result('add', NAME)
  const daemon = await startDaemon(scratch(), [...team, '--peer', holder.addrs[0]], { env: hubVariables(hub.url) })
  let added
  for (const pick of [
    ['--include', 'config.json'],
    ['--layers', '0'],
    ['--include', 'vocab.txt'],
    ['--layers', '3'],
  ])
    added = await daemon.result('add', NAME, ...pick)
  await holder.child.kill()
  expect((await (await restarted(daemon, team, { env: hubVariables(hub.url) })).result('status')).models).toHaveLength(
    1,
  )
  expect(digestsOf(added.path)).toMatchObject(only('config.json', 'vocab.txt'))
  expect(Math.floor(added.bytes / MIB)).toBe(2)
})
