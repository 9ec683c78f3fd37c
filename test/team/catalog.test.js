import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { afterEach, expect, it, vi } from 'vitest'
import { openEntry, signEntry } from '../../dist/team/catalog-entry.js'
import { eventually } from '../daemon/start-daemon.js'
import { NAME, REPO, startHub, useHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { startMember } from './start-member.js'

const PICKED = { 'config.json': '{}', 'model.safetensors': tensorFile({ a: MIB, b: 5 }) }
const FILES = { ...PICKED, 'pytorch_model.bin': 'pickle' }

afterEach(() => {
  vi.unstubAllEnvs()
  vi.restoreAllMocks()
})

/** A daemon that has added the repo. Whoever comes next has an empty cache. */
async function startTeam() {
  const [hub, secretFile] = [await startHub(FILES), teamKey()]
  useHub(hub)
  const first = await startMember({ secretFile })
  const { root } = await first.add()
  useHub(hub)
  return { hub, secretFile, first, root, team: { secretFile, peers: first.peer.addrs } }
}

/** Asks for the weights as the mirror does, and waits until the daemon has the whole entry's root. */
async function hold({ daemon }, root, revision = 'main') {
  const { signal } = new AbortController()
  const found = await daemon.pulls.lookUp(REPO, revision, signal)
  const opened = await daemon.pulls.open(found, 'model.safetensors', signal)
  await opened.checked
  opened.release()
  const isHeld = (each) => each.root === root && each.state === 'held'
  await eventually(() => expect(daemon.status().models.filter(isHeld)).not.toEqual([]))
}

it('holds an entry from peers, and keeps it across a restart', async () => {
  const { hub, secretFile, first, root, team } = await startTeam()
  const second = await startMember(team)
  await eventually(() => expect(second.peer.parts.catalog.team.members).toHaveLength(1))
  const { entries, ...rest } = await second.peer.repos.lookUp(REPO, 'main')
  expect(rest).toEqual({ isRepoKnown: true, isTeamAway: false })
  expect(entries).toMatchObject([
    { root, commit: hub.commit, refs: ['main'], files: [{ held: true }, { held: true }, { held: false }] },
  ])
  expect(await second.peer.repos.lookUp(REPO, 'v2')).toMatchObject({ entries: [], isRepoKnown: true })
  expect(await second.peer.repos.lookUp('org/other', 'main')).toMatchObject({ isRepoKnown: false })
  await Promise.all([first, second, second].map((member) => hold(member, root)))
  expect(digestsOf(second.daemon.status().models[0].path)).toEqual(digestsOf(folderOf(PICKED)))
  expect(second.daemon.status().models).toMatchObject([{ root, state: 'held' }])

  await first.stop()
  expect(await second.peer.repos.lookUp('org/other', 'main')).toMatchObject({ isTeamAway: true })
  await second.stop()
  const again = await startMember({ secretFile }, second.folder)
  expect((await again.peer.repos.lookUp(REPO, hub.commit)).entries).toEqual([{ ...entries[0], isPulled: true }])
  await hold(again, root)
  await again.daemon.remove(root)
  expect((await again.peer.repos.lookUp(REPO, 'main')).entries).toEqual([])
  expect(hub.requests).toEqual([])
})

it('leads a member that is no daemon to the holder, and asks the Hub only for what no entry covers', async () => {
  const { hub, secretFile, first, root, team } = await startTeam()
  const between = await startMember(team)
  await eventually(() => expect(between.peer.knownPeers()).toHaveLength(1))
  const peer = await startPeer({ secretFile, peers: between.peer.addrs })
  const part = await peer.open(NAME, { include: ['*.json'] })
  expect([part.root, ...part.files.keys()]).toEqual([root, 'config.json'])
  expect((await peer.share(NAME)).root).toBe(root)
  useHub(hub)
  expect((await between.add()).root).toBe(root)
  expect(hub.requests).toEqual([])

  await first.add({ include: ['*.bin'] })
  // The header of a file that is not picked is read too, so that members with other picks can meet.
  const asked = hub.requests.map(({ url, headers }) => `${url.split('/').at(-1)} ${headers.range}`)
  expect(asked).toEqual(['model.safetensors bytes=0-16383', expect.stringMatching(/^pytorch_model.bin /)])
  expect((await between.peer.repos.lookUp(REPO, 'main')).entries).toHaveLength(2)
  const dir = join(scratch(), 'out')
  await first.add({ include: ['*.bin', '*.json'], dir })
  expect(Object.keys(digestsOf(dir))).toEqual(['config.json', 'pytorch_model.bin'])
  expect(first.daemon.status().models.map(({ state }) => state)).toEqual(['held', 'held', 'held'])
})

it("believes the team's main for an hour, and after that only if the Hub agrees or cannot say", async () => {
  const { hub, root, team } = await startTeam()
  const peer = await startPeer(team)
  Object.assign(hub, { commit: 'b'.repeat(40), files: { ...FILES, 'config.json': '[]' } })
  expect([(await peer.open(NAME)).root, hub.requests]).toEqual([root, []])
  const { now } = Date
  vi.spyOn(Date, 'now').mockImplementation(() => now() + 3_600_001)
  hub.intercept = (_, response) => response.writeHead(503).end()
  expect((await peer.open(NAME)).root).toBe(root)
  expect(peer.warnings.join()).toMatch(/which the team has/)
  hub.intercept = () => {}
  expect(Buffer.from(await (await peer.open(NAME)).file('config.json')).toString()).toBe('[]')
})

it('keeps the entry of a later commit whose picked files are the same', async () => {
  const { hub, first, root, team } = await startTeam()
  const second = await startMember(team)
  const commits = [hub.commit, 'b'.repeat(40)]
  hub.commit = commits[1]
  await first.add({ name: `${NAME}@${commits[1]}` })
  for (const commit of commits) await hold(second, root, commit)
  const held = { root, state: 'held' }
  await eventually(() => expect(second.daemon.status().models).toMatchObject([held, held]))
  await first.stop()
  for (const commit of commits)
    expect((await second.peer.repos.lookUp(REPO, commit)).entries).toMatchObject([{ root, commit }])
})

it('turns to the Hub when an entry has no source', async () => {
  const { hub, first, secretFile } = await startTeam()
  const [entry] = (await first.peer.repos.lookUp(REPO, 'main')).entries
  // The member that fetched the files would go on serving them for a while, under their provisional root.
  await first.stop()
  const { peer: lister } = await startMember({ secretFile })
  await lister.parts.catalog.list(await lister.parts.catalog.sign(entry))
  const peer = await startPeer({ secretFile, peers: lister.addrs, waitMs: 300 })
  expect((await peer.open(NAME)).root).toBe(entry.root)
  expect(peer.warnings.join()).toMatch(/so the Hub is asked/)
  expect(new Set(hub.downloads().map(({ url }) => url.split('/').at(-1)))).toEqual(new Set(Object.keys(PICKED)))
})

it("answers from a team's share, and shows nothing to another team", async () => {
  const [hub, secretFile] = [await startHub(FILES), teamKey()]
  useHub(hub)
  const sharer = await startPeer({ secretFile })
  const { root } = await sharer.share(NAME)
  const lookUp = async (secretFile) =>
    (await startLocalPeer({ secretFile, peers: sharer.addrs })).parts.catalog.lookUp(REPO, 'main')
  expect((await lookUp(secretFile)).entries).toMatchObject([{ root }])
  expect(await lookUp(teamKey())).toEqual({ entries: [], isRepoKnown: false, isTeamAway: false })
})

it('believes no entry that was changed, is malformed, or was signed in another team', async () => {
  const [key, tag] = [await generateKeyPair('Ed25519'), randomBytes(32)]
  const file = { path: 'a', size: 1, gitOid: 'a'.repeat(40), held: true }
  const { root } = await (await startPeer()).share(folderOf({ a: '1' }))
  const entry = { repo: REPO, commit: 'c'.repeat(40), refs: ['main'], resolvedAt: 1, root, files: [file] }
  const signed = await signEntry(entry, key, tag)
  expect(await openEntry(signed, tag)).toEqual(entry)
  expect(await openEntry(signed, randomBytes(32))).toBeUndefined()
  expect(
    await openEntry({ ...signed, body: Buffer.from(JSON.stringify({ ...entry, resolvedAt: 2 })) }, tag),
  ).toBeUndefined()
  for (const change of [{ order: 'x' }, { order: 1e300 }, { resolvedAt: 1e300 }, { lacks: 'a' }, { lacks: [1] }])
    expect(await openEntry(await signEntry({ ...entry, ...change }, key, tag), tag)).toBeUndefined()
  for (const change of [{ path: '../a' }, { gitOid: '../a' }, { size: -1 }])
    expect(
      await openEntry(await signEntry({ ...entry, files: [{ ...file, ...change }] }, key, tag), tag),
    ).toBeUndefined()
})

it('shows a repo under its name, and removes it by that, also before it has a root', async () => {
  const { promise: asked, resolve } = Promise.withResolvers()
  const hub = await startHub(FILES)
  useHub(hub)
  const first = await startMember({})
  const { root, warnings } = await first.add()
  expect(warnings).toEqual([expect.stringMatching(/^left out of org\/model.*: pytorch_model.bin$/)])
  await first.stop()
  const { daemon, add } = await startMember({}, first.folder)
  expect(daemon.status().models).toMatchObject([{ root, name: NAME }])

  hub.intercept = () => resolve() ?? true
  const stuck = add({ name: 'hf://org/silent' }).catch((error) => error)
  await asked
  await expect(daemon.remove('hf://org/silent@v2')).rejects.toMatchObject({ code: 'NOT_FOUND' })
  await daemon.remove('hf://org/silent@main')
  expect(await stuck).toMatchObject({ code: 'CLOSED' })
  expect(daemon.status().models).toMatchObject([{ root }])
})

it('removes a channel that it is still restoring', async () => {
  const home = scratch()
  const first = await startMember({ home })
  await first.daemon.channels.publish({ name: 'policy', path: folderOf(PICKED) })
  await first.stop()
  const { peer, daemon } = await startMember({ home }, first.folder)
  await daemon.channels.remove('policy')
  const { publisher } = await peer.channels.hold('policy')
  expect([publisher.standing.holds, daemon.status().channels]).toEqual([[], []])
})

it('says why the Hub is asked for a pick that two entries cover only together', async () => {
  const { first, team } = await startTeam()
  await first.add({ include: ['*.bin'] })
  const peer = await startPeer(team)
  await peer.open(NAME, { include: ['*.bin', '*.json'] })
  expect(peer.warnings).toEqual([`no one add of ${REPO} in the team has all the picked files, so the Hub is asked`])
})
