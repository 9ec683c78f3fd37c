import { once } from 'node:events'
import { existsSync, readdirSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { keyOfAdd } from '../../dist/daemon/team/order.js'
import { NAME, startHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliShare, startLocalPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { startS3 } from '../support/s3.js'
import { scratch } from '../support/scratch.js'
import { fleetOf, lastOf, OBEYS, statesOf } from './fleet.js'
import { eventually, startDaemon } from './start-daemon.js'

const FILES = { 'config.json': '{}', 'model.safetensors': tensorFile({ 'layers.0.w': 6 * MIB, 'layers.1.w': 6 * MIB }) }
const BYTES = 2 + FILES['model.safetensors'].length
const smallModel = (seed) => folderOf({ a: seededBytes(MIB, seed), b: seededBytes(1000, seed + 100) })
const filesIn = (dir) => readdirSync(dir).filter((name) => name !== '.tensorswap')

it('puts a model on the members that allow it, which catch up on adds and removals without the giver', async () => {
  const hub = await startHub(FILES)
  const { start, met } = fleetOf(hub)
  const b = await start('b', [OBEYS])
  const [a, c, d] = await Promise.all([start('a'), start('c', [OBEYS, '--max-disk', '8M']), start('d')])
  await met(a)

  const source = smallModel(1)
  const added = await a.result('add', source, '--team')
  expect(statesOf(added.members)).toEqual({ a: 'held', b: 'held', c: 'held', d: 'declined' })
  const [[onB], [onC]] = await Promise.all([b.models(), c.models()])
  expect([digestsOf(onB.path), digestsOf(onC.path)]).toEqual([digestsOf(source), digestsOf(source)])

  const overCap = await a.command('add', NAME, '--team').ended
  expect([overCap.status, overCap.events.at(-1).code]).toEqual([1, 'OVER_DISK_CAP'])
  expect(statesOf(Object.values(lastOf(overCap)))).toEqual({ a: 'held', b: 'held', c: 'failed', d: 'declined' })
  expect(hub.counts.payloadBytes / BYTES).toBeLessThan(1.1)
  const { root } = lastOf(overCap).b

  await c.child.kill()
  const [{ members }, { stdout }] = await Promise.all([a.result('status', '--team'), a.text('status', '--team')])
  expect(members).toMatchObject([
    { name: 'a', self: true, takesOrders: false },
    { name: 'b', takesOrders: true, models: [{ root: added.root }, { root, name: NAME, commit: hub.commit }] },
    { name: 'c', state: 'away' },
    { name: 'd', state: 'present', models: [] },
  ])
  expect(stdout).toMatch(new RegExp(`^${root} .* ${NAME}  commit ${hub.commit}\n  held: a, b$`, 'm'))
  const removal = await a.text('rm', added.root, '--team')
  expect(removal.stderr).toMatch(/^b \(127\.0\.0\.1:\d+\): removed, 1\.\d MiB freed$/m)
  expect(removal.stderr).toMatch(/^c .*: away/m)
  expect(removal.stderr).toContain(`left ${source}`)
  expect([existsSync(onB.path), filesIn(source)]).toEqual([false, ['a', 'b']])

  // The order names a commit, so those who come late take that one.
  hub.addCommit({ ...FILES, 'config.json': '{"new":true}' })
  await Promise.all([a.child.kill(), d.child.kill()])
  const [back, allowing] = await Promise.all([start('c', [OBEYS]), start('d', [OBEYS])])
  await Promise.all([back.holds([root]), allowing.holds([root])])
  expect([existsSync(onC.path), hub.counts.payloadBytes < 1.1 * BYTES]).toEqual([false, true])
})

it("refuses orders that name a path or an address, and keeps the node's credentials and its user's models", async () => {
  const hub = await startHub(FILES, (request, response) =>
    request.headers.authorization ? undefined : response.writeHead(401, { 'x-error-code': 'RepoNotFound' }).end(),
  )
  const { key, start } = fleetOf(hub)
  const node = await start('node', [OBEYS, '--hub-private', 'other/*'], { HF_TOKEN: 'made-up' })
  const [mine, secret, out] = [smallModel(2), smallModel(3), join(scratch(), 'out')]
  const own = await node.result('add', mine)
  const member = await startLocalPeer({ secretFile: key, peers: node.addrs }, { isDaemon: true })
  await member.records.open(scratch())
  const { root } = await member.share(smallModel(4))

  let dials = 0
  const listener = createServer((socket) => socket.destroy(void dials++)).listen(0, '127.0.0.1')
  await once(listener, 'listening')
  onTestFinished(() => void listener.close())
  const stranger = await startLocalPeer({ announce: [`127.0.0.1:${listener.address().port}`] })
  const { ticket } = await stranger.share(smallModel(5))

  const outcomeOf = async (kind, key, value) => {
    const { number } = await member.records.put(kind, key, value)
    return eventually(async () => {
      const { order } = await member.members.ask(node.peerId, { kind, key, number }, 5000)
      expect(order.state === 'removed' || order.state === 'held' || order.problem).toBeTruthy()
      return order
    })
  }
  const add = (order) => outcomeOf('add', keyOfAdd(order), order)
  const resolved = { commit: hub.commit, resolvedAt: 1, order: 1, refs: ['main'] }
  for (const order of [
    { model: secret },
    { model: `@${key}` },
    { model: ticket },
    { model: root, kind: 'share', path: secret },
    { model: root, dir: out },
    { model: root, base: secret },
    { model: root, public: true },
    { model: root, include: [7] },
    { model: NAME },
    { model: NAME, resolved: { ...resolved, commit: '../../escape' } },
  ])
    expect([order, await add(order)]).toMatchObject([order, { state: 'failed', code: 'REFUSED' }])
  expect(await outcomeOf('add', 'odd', 7)).toMatchObject({ code: 'REFUSED' })
  expect(await outcomeOf('rm', 'path', { models: [mine], orders: [] })).toMatchObject({ code: 'REFUSED' })
  expect(await outcomeOf('rm', 'force', { models: [root], orders: [], force: true })).toMatchObject({ code: 'REFUSED' })

  // An order for what the user has added does not make it the team's.
  expect(await add({ model: own.root })).toMatchObject({ state: 'held' })
  const removal = await outcomeOf('rm', 'own', { models: [own.root], orders: [keyOfAdd({ model: own.root })] })
  expect(removal).toMatchObject({ dropped: 0, kept: [{ path: mine, reason: 'added' }] })
  await node.holds([own.root])
  expect([dials, existsSync(out), hub.requests]).toEqual([0, false, []])

  await member.records.put('add', keyOfAdd({ model: NAME, resolved }), { model: NAME, resolved })
  await eventually(() => expect(hub.requests).not.toEqual([]))
  await node.child.kill()
  const before = hub.requests.length
  const restarted = await start('node', [OBEYS])
  await eventually(() => expect(hub.requests.length).toBeGreaterThan(before))
  expect(hub.requests.filter(({ headers }) => headers.authorization)).toEqual([])
  await restarted.child.kill()
  const allowed = await start('node', [OBEYS, '--hub-private', 'org/*'])
  await eventually(async () => expect(await allowed.models()).toMatchObject([{ root: own.root }, { state: 'held' }]))
})

it.runIf(IS_LONG)('adds picks together, and respects what a local user adds and removes', async () => {
  const { start, met } = fleetOf()
  const a = await start('a', [OBEYS])
  const b = await start('b', [OBEYS])
  await met(a)
  const { ticket, root, child } = await cliShare(smallModel(6))
  await a.result('add', ticket, '--team', '--include', 'a')
  const [{ path }] = await b.models()
  expect(filesIn(path)).toEqual(['a'])
  await a.result('add', ticket, '--team', '--include', 'b')
  expect(filesIn(path)).toEqual(['a', 'b'])
  await child.kill()

  await b.result('rm', root)
  await b.child.kill()
  const back = await start('b', [OBEYS])
  await met(a)
  const named = await a.result('add', smallModel(7), '--team', '--as', 'team/tuned')
  await back.holds([named.root])
  await a.result('add', root, '--team')
  await back.holds([named.root, root])

  // The giver's copy is the team's too, and the one that a user has added is not.
  await a.result('add', root)
  const kept = await back.result('rm', root, '--team')
  expect(kept.members).toMatchObject([{ dropped: 1 }, { dropped: 0, kept: [{ reason: 'added' }] }])
  await back.result('rm', 'hf://team/tuned', '--team')
  await Promise.all([a.holds([root]), back.holds([])])

  const alone = await startDaemon()
  for (const [daemon, code, ...args] of [
    [a, 'NOT_FOUND', 'rm', named.root],
    [a, 'BAD_ARGUMENT', 'add', root, '-o', scratch()],
    [a, 'BAD_ARGUMENT', 'add', root, '--public'],
    [alone, 'BAD_ARGUMENT', 'status'],
  ])
    expect(await daemon.command(...args, '--team').event('error')).toMatchObject({ code })
})

it.runIf(IS_LONG)('fails for members that die or freeze midway, and leaves the order standing at Ctrl-C', async () => {
  const { start, met } = fleetOf()
  const a = await start('a')
  const slow = [OBEYS, '--max-download', '1M']
  const [dying, freezing, frozen] = await Promise.all(['dying', 'freezing', 'frozen'].map((name) => start(name, slow)))
  await met(a)
  const source = folderOf({ a: seededBytes(6 * MIB, 8) })
  frozen.child.process.kill('SIGSTOP')
  const adding = a.command('add', source, '--team')
  await Promise.all(
    ['dying', 'freezing'].map((name) => adding.event('member', (each) => each.name === name && each.doneBytes > 0)),
  )
  freezing.child.process.kill('SIGSTOP')
  await dying.child.kill()
  const { members } = await a.result('status', '--team')
  expect(statesOf(members)).toEqual({ a: 'present', dying: 'away', freezing: 'silent', frozen: 'silent' })
  expect((await adding.ended).status).toBe(1)
  expect(lastOf(adding)).toMatchObject({
    dying: { state: 'failed', code: 'UNREACHABLE' },
    freezing: { state: 'failed', code: 'TIMEOUT' },
    frozen: { state: 'away' },
  })

  await freezing.child.kill()
  frozen.child.process.kill('SIGCONT')
  const again = a.command('add', source, '--team')
  await again.event('member', ({ name }) => name === 'frozen')
  expect((await again.kill('SIGINT')).status).toBe(130)
  expect(again.events.at(-1).message).toContain('the order stands')
  const [{ root }] = await a.models()
  await Promise.all([frozen.holds([root]), (await start('dying', [OBEYS])).holds([root])])
})

it.runIf(IS_LONG)(
  'gives one version from S3, a private repo or a channel to members that cannot get it themselves',
  async () => {
    const s3 = await startS3()
    onTestFinished(s3.stop)
    const hub = await startHub(FILES, (request, response) =>
      request.headers.authorization ? undefined : response.writeHead(401, { 'x-error-code': 'RepoNotFound' }).end(),
    )
    const name = 's3://models/tuned'
    await s3.upload(smallModel(9), name)
    const { start, met } = fleetOf(hub)
    const b = await start('b', [OBEYS], s3.env)
    const a = await start('a', [], { ...s3.env, HF_TOKEN: 'made-up' })
    await met(a)
    const { ticket } = await a.result('publish', 'policy', smallModel(10))
    const roots = []
    for (const model of [name, NAME, `${ticket}@1`]) {
      const { root, members } = await a.result('add', model, '--team')
      expect(members).toMatchObject([{ root }, { name: 'b', state: 'held', root }])
      roots.push(root)
    }
    expect((await b.result('status')).bytes.origin).toBe(0)

    await s3.upload(folderOf({ b: 'changed' }), name)
    await a.child.kill()
    const late = await start('late', [OBEYS, '--hub-private', 's3://models'], s3.env)
    await late.holds(roots)
    const upgraded = await late.result('add', name, '--team')
    await b.holds([upgraded.root, ...roots.slice(1)])
    await late.result('rm', roots[1], '--team')
    await b.holds([upgraded.root, roots[2]])
  },
)

it.runIf(IS_LONG)(
  'gives an order that a restart has held up, and retries one that has failed on its giver',
  async () => {
    const hub = await startHub(FILES)
    const { start, met } = fleetOf(hub)
    const b = await start('b', [OBEYS])
    const a = await start('a', ['--max-download', '1M', '--max-disk', '8M'])
    await met(a)
    const refused = await a.command('add', NAME, '--team').ended
    expect(lastOf(refused)).toMatchObject({ a: { code: 'OVER_DISK_CAP' }, b: { state: 'held' } })

    // A root that a member holds is ordered at once, and so also if the giver has no room for it.
    const large = await b.result('add', folderOf({ a: seededBytes(9 * MIB, 12) }))
    expect(lastOf(await a.command('add', large.root, '--team').ended)).toMatchObject({
      a: { code: 'OVER_DISK_CAP' },
      b: { state: 'held' },
    })
    await b.result('rm', large.root, '--team')
    await a.result('rm', large.root)

    const { ticket, root } = await cliShare(folderOf({ a: seededBytes(4 * MIB, 11) }))
    await a.command('add', ticket, '--team').event('member', ({ doneBytes }) => doneBytes > 0)
    await a.child.kill()
    const roots = [lastOf(refused).b.root, root]
    await Promise.all([b.holds(roots), (await start('a')).holds(roots)])
  },
)

it.runIf(IS_LONG)('gives a new member every pick of a repo and of a root, and ends them together', async () => {
  const { start } = fleetOf(await startHub({ ...FILES, 'notes.txt': 'notes' }))
  const a = await start('a', [OBEYS])
  const { ticket } = await cliShare(
    folderOf({ 'w.safetensors': tensorFile({ 'layers.0.w': 9, 'layers.1.w': 9, 'layers.2.w': 9 }) }),
  )
  const part = await a.result('add', ticket, '--team', '--layers', '0')
  await a.result('add', ticket, '--team', '--layers', '2')
  const first = await a.result('add', NAME, '--team', '--include', 'config.json')
  await a.result('add', NAME, '--team', '--include', 'notes.txt')

  const late = await start('late', [OBEYS])
  await eventually(async () => {
    const models = await late.models()
    expect(models.filter(({ state }) => state !== 'held')).toEqual([])
    const [picked, ...others] = models.filter(({ root }) => root === part.root)
    expect([digestsOf(picked.path), others]).toEqual([digestsOf(part.path), []])
    const ofRepo = models.filter(({ name }) => name === NAME).flatMap(({ path }) => filesIn(path))
    expect([...new Set(ofRepo)].sort()).toEqual(['config.json', 'notes.txt'])
  })
  await late.result('rm', part.root, '--team')
  await a.result('rm', first.root, '--team')
  expect([await a.models(), await late.models()]).toEqual([[], []])
})

it.runIf(IS_LONG)("drops a model's pulls, and shows them until then", async () => {
  const hub = await startHub(FILES)
  const { start, met } = fleetOf(hub)
  const pulling = ['--hub', '127.0.0.1:0', '--hub-pull']
  const a = await start('a')
  const [b, c] = await Promise.all([start('b', [OBEYS, ...pulling]), start('c', pulling)])
  await met(a)
  for (const each of [b, c])
    expect(await (await fetch(`http://${each.hub}/org/model/resolve/main/config.json`)).text()).toBe('{}')
  await eventually(async () => expect((await a.text('status', '--team')).stdout).toContain('  pulled: b, c'))
  const { members } = await a.result('rm', NAME, '--team')
  expect(members).toMatchObject([{ dropped: 0 }, { name: 'b', dropped: 1 }, { name: 'c', state: 'declined' }])
  expect([await b.models(), (await c.models()).length]).toEqual([[], 1])
})
