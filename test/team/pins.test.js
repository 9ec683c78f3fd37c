import { execFileSync } from 'node:child_process'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, expect, it, vi } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { NAME, REPO, startHub, useHub } from '../origin/stand-in.js'
import { folderOf, tensorFile } from '../support/folders.js'
import { startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { startMember } from './start-member.js'

const GOOD = { 'config.json': '"good"', 'model.safetensors': tensorFile({ a: 5 }) }
const BAD = { ...GOOD, 'config.json': '"bad"' }

afterEach(() => {
  vi.unstubAllEnvs()
  vi.restoreAllMocks()
})

async function configOf(peer, options, name = NAME) {
  const model = await peer.open(name, options)
  return JSON.parse(Buffer.from(await model.file('config.json').finally(() => model.close())))
}

async function addAs({ daemon }, path, name = REPO) {
  const jobs = []
  await daemon.add({ kind: 'share', path }, false, (job) => jobs.push(job))
  return daemon.names.give(jobs[0], name)
}

/** A daemon that holds the Hub's newest commit, which is a bad one. */
async function startTeam(secretFile) {
  const hub = await startHub(GOOD)
  const [good, bad] = [hub.commit, hub.addCommit(BAD)]
  useHub(hub)
  const first = await startMember({ secretFile })
  await first.add()
  useHub(hub)
  return { hub, good, bad, first, team: { secretFile, peers: first.peer.addrs } }
}

it('has a member that is no daemon take the pinned commit, with or without refresh, until unpin', async () => {
  const { hub, good, first, team } = await startTeam(teamKey())
  const { warnings } = await first.daemon.names.pin(NAME, good)
  expect(warnings).toEqual([expect.stringContaining('no member of the team holds commit')])
  const peer = await startPeer(team)
  expect([await configOf(peer), await configOf(peer, { refresh: true })]).toEqual(['good', 'good'])
  expect(peer.warnings.at(-1)).toMatch(
    `pinned to commit ${good} for the team, whatever the Hub says, also with --refresh`,
  )
  await first.add()
  expect(hub.requests.filter(({ url }) => url.includes('main'))).toEqual([])
  expect((await first.daemon.names.addTo(first.daemon.status())).names).toEqual([
    { name: `${NAME}@main`, commit: good, source: 'pin' },
  ])

  expect(await first.daemon.names.unpin(NAME)).toMatchObject({ commit: good })
  expect(await configOf(peer)).toBe('bad')
  await expect(first.daemon.names.unpin(NAME)).rejects.toMatchObject({ code: 'NOT_FOUND' })
})

it('takes a short commit that is unambiguous, and never falls back from one that cannot be had', async () => {
  const { hub, good, bad, first } = await startTeam()
  const pin = (commit, name = NAME) => first.daemon.names.pin(name, commit)
  expect(await pin(bad.slice(0, 7).toUpperCase())).toMatchObject({ commit: bad, warnings: [] })
  const { catalog } = first.peer.parts
  await catalog.list(await catalog.sign({ ...catalog.listed[0], commit: bad.slice(0, 7).padEnd(40, '0') }))
  await expect(pin(bad.slice(0, 7))).rejects.toMatchObject({ code: 'AMBIGUOUS_NAME' })
  await expect(pin('c'.repeat(40))).rejects.toMatchObject({ code: 'NOT_FOUND' })
  await expect(pin('v1')).rejects.toThrow('is no commit')
  await expect(pin(good, `${NAME}@${bad}`)).rejects.toThrow('names a commit')
  hub.intercept = (_, response) => response.writeHead(403).end()
  await expect(pin(good.slice(0, 7))).rejects.toThrow('give all of its 40 digits')
  expect((await pin(good)).warnings).toEqual([expect.stringContaining('the Hub cannot say')])
  await expect(first.add()).rejects.toThrow(`is pinned to commit ${good}, which no member in reach holds`)
})

it('settles two pins that were made apart on one of them', async () => {
  const { good, bad, first, team } = await startTeam(teamKey())
  const second = await startMember({ secretFile: team.secretFile })
  await Promise.all([first.daemon.names.pin(NAME, bad), second.daemon.names.pin(NAME, good)])
  const winner = first.peer.id > second.peer.id ? bad : good
  const third = await startMember({ ...team, peers: [first, second].flatMap(({ peer }) => peer.addrs) })
  for (const { peer } of [first, second, third])
    await eventually(() =>
      expect(peer.pins.list()).toEqual([{ kind: 'pin', repo: REPO, branch: 'main', commit: winner }]),
    )
})

it("keeps the Hub's repo from taking over a given name, moves the name, and drops it with its model", async () => {
  const { hub, first, team } = await startTeam(teamKey())
  const dir = folderOf({ ...GOOD, 'config.json': '"ours"' })
  const { commit } = await addAs(first, dir)
  const [{ files }] = (await first.peer.repos.lookUp(REPO, 'main')).entries
  const git = (...args) => execFileSync('git', args, { cwd: dir, encoding: 'utf8' }).trim()
  expect(files[0]).toMatchObject({ path: 'config.json', gitOid: git('hash-object', 'config.json') })
  const { now } = Date
  vi.spyOn(Date, 'now').mockImplementation(() => now() + 2 * 3_600_000)
  const peer = await startPeer(team)
  expect([await configOf(peer), peer.warnings]).toEqual(['ours', []])
  expect(await configOf(peer, { refresh: true })).toBe('ours')

  const later = folderOf({ ...GOOD, 'config.json': '"later"' })
  expect((await addAs(first, later)).commit).not.toBe(commit)
  expect([await configOf(peer), await configOf(peer, {}, `${NAME}@${commit}`)]).toEqual(['later', 'ours'])
  writeFileSync(join(later, 'config.json'), '"edited"')
  await first.add({ kind: 'share', path: later })
  await expect(configOf(peer)).rejects.toThrow('no member that can be reached holds')
  await first.daemon.names.pin(NAME, commit.slice(0, 8))
  expect(await configOf(peer)).toBe('ours')
  await first.daemon.names.unpin(NAME)
  expect(hub.requests).toEqual([])

  expect((await addAs(first, folderOf({ ...GOOD, 'config.json': '"ours"' }))).commit).toBe(commit)
  await first.daemon.remove(first.peer.repos.listed.find((entry) => entry.commit === commit).root)
  expect(first.peer.pins.list()).toEqual([])
})

it('lets a daemon with no team open and fetch a name that it has given', async () => {
  const { hub, first } = await startTeam()
  await addAs(first, folderOf({ ...GOOD, 'config.json': '"ours"' }))
  expect(await configOf(first.peer)).toBe('ours')
  const dir = join(scratch(), 'out')
  await first.add({ dir })
  expect([readFileSync(join(dir, 'config.json'), 'utf8'), hub.requests]).toEqual(['"ours"', []])
})

it('keeps a name that two daemons have given until both have removed it, or one does so by force', async () => {
  const secretFile = teamKey()
  const first = await startMember({ secretFile })
  const second = await startMember({ secretFile, peers: first.peer.addrs })
  await eventually(() => expect(first.peer.parts.catalog.team.members).toHaveLength(1))
  for (const member of [first, second]) await addAs(member, folderOf(GOOD), `${REPO}@v1`)
  await second.daemon.remove(`${NAME}@v1`)
  expect((await second.peer.repos.lookUp(REPO, 'v1')).entries).toHaveLength(1)
  await expect(second.daemon.remove(`${NAME}@v1`)).rejects.toMatchObject({ code: 'NOT_FOUND' })
  await second.daemon.remove(`${NAME}@v1`, true)
  expect((await first.peer.repos.lookUp(REPO, 'v1')).entries).toEqual([])
})
