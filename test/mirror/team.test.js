import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, describe, expect, it, onTestFinished, vi } from 'vitest'
import { serveMirror } from '../../dist/mirror/mirror.js'
import { parseListenAddress } from '../../dist/peer/backend/inputs.js'
import { eventually } from '../daemon/start-daemon.js'
import { NAME, REPO, startHub, useHub } from '../origin/stand-in.js'
import { folderOf, tensorFile } from '../support/folders.js'
import { startPeer, teamKey } from '../support/peers.js'
import { startMember } from '../team/start-member.js'

const PICKED = { 'config.json': '{}', 'model.safetensors': tensorFile({ a: 64 }) }
const FILES = { ...PICKED, 'pytorch_model.bin': 'pickle' }
const NEWER = 'b'.repeat(40)
const HOUR_MS = 3_600_000
const realNow = Date.now

afterEach(() => {
  vi.unstubAllEnvs()
  vi.restoreAllMocks()
})

const setClock = (aheadMs) => vi.spyOn(Date, 'now').mockImplementation(() => realNow() + aheadMs)
const moveMain = (hub) => Object.assign(hub, { commit: NEWER, files: { ...FILES, 'config.json': '[]' } })

async function startMirrorOf({ peer, daemon, folder }) {
  const server = await serveMirror(parseListenAddress('127.0.0.1:0', 'hub'), daemon, { peer, folder, log: () => {} })
  onTestFinished(() => server.close())
  const url = `http://${server.address}`
  const get = (path, init) => fetch(`${url}/${REPO}/resolve/main/${path}`, init)
  const main = async () => (await get('config.json', { method: 'HEAD' })).headers.get('x-repo-commit')
  return { url, get, main }
}

async function setUp() {
  const [hub, secretFile] = [await startHub(FILES), teamKey()]
  useHub(hub)
  const first = await startMember({ secretFile })
  const team = { secretFile, peers: first.peer.addrs }
  const join = async (folder) => {
    const member = await startMember(team, folder)
    await eventually(() => expect(member.peer.parts.catalog.team.members).not.toHaveLength(0))
    return member
  }
  return { hub, secretFile, first, team, join }
}

it('starts no fetch for a request that is still being looked up when the daemon begins to stop', async () => {
  const { first, join } = await setUp()
  await first.add()
  const { daemon } = await join()
  const { signal } = new AbortController()
  const found = await daemon.pulls.lookUp(REPO, 'main', signal)
  const [holding] = await Promise.allSettled([daemon.pulls.open(found, 'config.json', signal), daemon.stop()])
  expect(holding.reason).toMatchObject({ code: 'ABORTED' })
  expect(daemon.status().models).toEqual([])
})

describe('a member serves what it holds', () => {
  it.each([
    ['by its ticket', ({ ticket }) => ({ kind: 'fetch', model: ticket }), 200],
    ['by its ticket, in part', ({ ticket }) => ({ kind: 'fetch', model: ticket, include: ['*.json'] }), 404],
    ['by its name, as part of a larger root', () => ({}), 404],
    ['as a folder with the same files', () => ({ kind: 'share', path: folderOf(FILES) }), 200],
  ])('when it was added %s, also after a restart', async (_, orderOf, pickleStatus) => {
    const { hub, secretFile, first, join } = await setUp()
    const second = await join()
    const added = await first.add({ include: ['*'] })
    useHub(hub)
    await second.add(orderOf(added))
    await eventually(async () => {
      const { listings } = await second.peer.parts.catalog.answer({ repo: REPO, revision: 'main', onBehalf: false })
      expect(listings).toHaveLength(1)
    })
    await Promise.all([first.stop(), second.stop()])
    const again = await startMember({ secretFile }, second.folder)
    const { get } = await startMirrorOf(again)
    expect([await (await get('config.json')).text(), (await get('pytorch_model.bin')).status]).toEqual([
      '{}',
      pickleStatus,
    ])
    expect([again.daemon.status().models.length, hub.requests]).toEqual([1, []])
  })

  it('when the name comes after the model', async () => {
    const { first, join } = await setUp()
    const second = await join()
    await second.add({ kind: 'share', path: folderOf(PICKED) })
    const { root } = await first.add()
    await eventually(async () => {
      const { listings } = await second.peer.parts.catalog.answer({ repo: REPO, revision: 'main', onBehalf: false })
      expect(listings).toHaveLength(1)
    })
    await first.stop()
    expect((await second.peer.repos.lookUp(REPO, 'main')).entries).toMatchObject([{ root }])
  })

  it("when only the ticket names a team's share", async () => {
    const { secretFile, first } = await setUp()
    const sharer = await startPeer({ secretFile })
    const { ticket, root } = await sharer.share(NAME)
    await first.add({ kind: 'fetch', model: ticket })
    await eventually(async () =>
      expect((await first.peer.repos.lookUp(REPO, 'main')).entries).toMatchObject([{ root }]),
    )
  })

  it('and fetches from another that holds a part, without losing its own', async () => {
    const { first, join } = await setUp()
    const [second, third] = [await join(), await join()]
    const { ticket } = await first.add({ include: ['*'] })
    await second.add({ kind: 'fetch', model: ticket, include: ['*.json'] })
    await third.add({ kind: 'fetch', model: ticket, include: ['*.bin'] })
    await eventually(() => expect(third.peer.parts.catalog.team.members).toHaveLength(2))
    await first.stop()
    const { get } = await startMirrorOf(third)
    expect(await (await get('config.json')).text()).toBe('{}')
    await eventually(() =>
      expect(third.daemon.status().models).toMatchObject([{ state: 'held' }, { state: 'held', isPulled: true }]),
    )
    await second.stop()
    expect([await (await get('config.json')).text(), await (await get('pytorch_model.bin')).text()]).toEqual([
      '{}',
      'pickle',
    ])
  })
})

describe("main is the Hub's latest answer", () => {
  it.each([
    [
      'the clocks of members that could not meet',
      (response, at) => response.setHeader('date', new Date(at).toUTCString()),
      false,
    ],
    ['their clocks, where the Hub gives no time', (response) => Object.assign(response, { sendDate: false }), true],
  ])('whatever %s', async (_, stamp, isMet) => {
    const { hub, secretFile, first, join } = await setUp()
    hub.intercept = (_, response) => void stamp(response, hub.commit === NEWER ? 2000 : 1000)
    setClock(48 * HOUR_MS)
    await first.add()
    moveMain(hub)
    useHub(hub)
    setClock(-48 * HOUR_MS)
    const second = await (isMet ? join() : startMember({ secretFile }))
    await second.add()
    await second.stop()
    await join(second.folder)
    const { main } = await startMirrorOf(first)
    await eventually(async () => expect(await main()).toBe(NEWER))
  })

  it('also over an entry that has no order, and when the files come from a member', async () => {
    const { hub, first, join } = await setUp()
    const second = await join()
    await first.add({ name: `${NAME}@${hub.commit}` })
    const [entry] = (await first.peer.repos.lookUp(REPO, hub.commit)).entries
    const { catalog } = first.peer.parts
    await catalog.list(
      await catalog.sign({ ...entry, refs: ['main'], order: undefined, resolvedAt: realNow() + 48 * HOUR_MS }),
    )
    const { main, get } = await startMirrorOf(second)
    expect([await main(), await (await get('config.json')).text()]).toEqual([hub.commit, '{}'])
    moveMain(hub)
    await first.add({ name: `${NAME}@${NEWER}` })
    useHub(hub)
    await second.add()
    expect([await main(), hub.downloads()]).toEqual([NEWER, []])
  })

  it('and does not go back while the holder of that answer is away', async () => {
    const { hub, first, join } = await setUp()
    // All of the Hub's answers come within one second of its clock.
    const date = new Date().toUTCString()
    hub.intercept = (_, response) => void response.setHeader('date', date)
    const second = await join()
    await second.add()
    moveMain(hub)
    setClock(2 * HOUR_MS)
    await first.add()
    const { main, get } = await startMirrorOf(second)
    expect(await main()).toBe(NEWER)
    await first.stop()
    expect((await get('config.json', { method: 'HEAD' })).status).toBe(503)
    await second.add()
    expect(await main()).toBe(NEWER)
  })

  it("and neither the team nor its mirror moves the cache's ref", async () => {
    const { hub, first, team } = await setUp()
    const older = await first.add()
    const { url } = await startMirrorOf(first)
    const ref = join(useHub(moveMain(hub)), 'refs/main')
    const newer = await (await startPeer()).share(NAME)
    const member = await startPeer(team)

    hub.intercept = (_, response) => response.writeHead(503).end()
    expect((await member.share(NAME)).root).toBe(older.root)
    expect(member.warnings.join()).toContain(`may be newer, name ${NAME}@${NEWER}`)
    vi.stubEnv('HF_ENDPOINT', url)
    expect((await (await startPeer()).share(NAME)).root).toBe(older.root)
    expect(readFileSync(ref, 'utf8')).toBe(NEWER)

    vi.stubEnv('HF_ENDPOINT', hub.url)
    hub.intercept = () => {}
    expect((await member.share(NAME)).root).toBe(newer.root)
    vi.stubEnv('HF_HUB_OFFLINE', '1')
    expect((await member.share(NAME)).root).toBe(newer.root)
  })
})
