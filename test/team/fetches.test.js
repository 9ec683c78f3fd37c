import { randomBytes } from 'node:crypto'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { expect, it, vi } from 'vitest'
import { parseTicket } from '../../dist/session/ticket.js'
import { hashOf, listingOf, openEntry, signEntry, versionOf } from '../../dist/team/catalog-entry.js'
import { eventually } from '../daemon/start-daemon.js'
import { IS_LONG } from '../support/long.js'
import { teamKey } from '../support/peers.js'
import { fetchAt, listFinal, never, OTHER_ROOT, ROOT, startCatalogs, startSilent, TREE } from './fetchers.js'

const idsOf = (members) => members.map(({ id }) => id).sort()
const S3_FILE = { path: 'a', size: 1, etag: 'abc-2', checksum: { algorithm: 'sha256', value: 'e'.repeat(64) } }

/** All begin in the same moment, and each must come to know of all the others. */
async function expectToMeet(members) {
  const fetches = await Promise.all(members.map((member) => fetchAt(member)))
  await eventually(() => {
    for (const [index, { found }] of fetches.entries())
      expect([...found].sort()).toEqual(idsOf(members.toSpliced(index, 1)))
  })
  return fetches
}

it('lets daemons meet, and keeps their fetches out of look-ups, news and the version', async () => {
  const { daemons } = await startCatalogs({ daemons: 4 })
  const [late, ...early] = daemons
  const onNews = vi.fn()
  late.catalog.events.on('news', onNews)
  const fetches = await expectToMeet(early)
  expect(await late.catalog.lookUp(TREE.repo, 'main')).toEqual({ entries: [], isRepoKnown: false, isTeamAway: false })
  expect([await late.catalog.entriesOf(ROOT), late.catalog.version, onNews.mock.calls]).toEqual([[], 0, []])
  expect(idsOf(parseTicket(late.catalog.ticketFor(ROOT)).peers)).toEqual(idsOf(early))
  expect([...(await fetchAt(late, TREE, OTHER_ROOT)).found]).toEqual([])

  fetches[0].withdraw()
  await eventually(() => expect(parseTicket(late.catalog.ticketFor(ROOT)).peers).toHaveLength(2))
  expect([...(await fetchAt(late)).found].sort()).toEqual(idsOf(early.slice(1)))
  await eventually(() => expect(fetches[1].found).toContain(late.id))
  expect(fetches[0].found).not.toContain(late.id)
})

it('lets members meet through daemons that fetch nothing, and forgets one that has gone', async () => {
  const { daemons, start } = await startCatalogs({ daemons: 2 })
  const members = await Promise.all([0, 0, 1].map((index) => start([daemons[index]])))
  await expectToMeet(members)
  const waiter = await start([daemons[1]])
  const entry = await waiter.catalog.waitForEntry(TREE.repo.toUpperCase(), TREE.commit, never)
  expect([entry.root, entry.isProvisional, listingOf(entry)]).toEqual([ROOT, true, TREE.files])
  expect(await waiter.catalog.list(await waiter.catalog.sign(entry))).toBeUndefined()

  const holders = () => idsOf(parseTicket(waiter.catalog.ticketFor(ROOT)).peers)
  expect(holders()).toEqual(idsOf(members))
  await members[0].peer.stop()
  await eventually(() => expect(holders()).toEqual(idsOf(members.slice(1))))
})

it('lets members meet that name only one of themselves, but none of another team or with no key', async () => {
  const { start } = await startCatalogs()
  const first = await start([])
  const strangers = await Promise.all([teamKey(), undefined].map((secretFile) => start([first], { secretFile })))
  const outside = await Promise.all(strangers.map((stranger) => fetchAt(stranger)))
  await expectToMeet([first, await start([first]), await start([first])])
  expect(outside.map(({ found }) => found.size)).toEqual([0, 0])
})

it('gives a waiter an entry of either kind that comes later, and prefers a final one', async () => {
  const { daemons, start } = await startCatalogs({ daemons: 2 })
  const waiter = await start([daemons[0]])
  const other = { ...TREE, commit: 'd'.repeat(40) }
  const waits = [TREE, other].map(({ repo, commit }) => waiter.catalog.waitForEntry(repo, commit, never))
  await fetchAt(daemons[1])
  expect(await waits[0]).toMatchObject({ root: ROOT, isProvisional: true })
  await listFinal(daemons[1], other)
  expect(await waits[1]).toMatchObject({ root: OTHER_ROOT, commit: other.commit })
  await listFinal(daemons[1], TREE)
  expect(await waiter.catalog.waitForEntry(TREE.repo, TREE.commit, never)).toMatchObject({ root: OTHER_ROOT })

  const stop = new AbortController()
  const endless = waiter.catalog.waitForEntry('org/other', TREE.commit, stop.signal)
  stop.abort()
  await expect(endless).rejects.toMatchObject({ code: 'ABORTED' })
})

it('neither signs nor sends a listing for members that only meet, and does not wait out a silent peer', async () => {
  const { start } = await startCatalogs()
  const files = Array.from({ length: 100_000 }, (_, index) => ({ ...TREE.files[0], path: `file-${index}` }))
  const first = await start([])
  const second = await start([first, await startSilent()])
  const signs = [first, second].map(({ catalog }) => vi.spyOn(catalog, 'sign'))
  const { found } = await fetchAt(first, { ...TREE, files })
  await fetchAt(second, { ...TREE, files })
  await eventually(() => expect([...found]).toEqual([second.id]))
  for (const sign of signs) expect(sign).not.toHaveBeenCalled()
})

it.runIf(IS_LONG)('keeps a fetch listed past the lease, and finds a named peer that starts later', async () => {
  const { daemons, start } = await startCatalogs({ daemons: 1 })
  const member = await start(daemons)
  await fetchAt(member)
  await new Promise((resolve) => setTimeout(resolve, 16_000))
  expect([...(await fetchAt(daemons[0])).found]).toEqual([member.id])

  const [, port] = /tcp\/(\d+)/.exec(daemons[0].addrs[0])
  const { home } = daemons[0].peer.settings
  await daemons[0].peer.stop()
  const again = await start([], { listen: [`127.0.0.1:${port}`], home: home.path }, { isDaemon: true })
  const { found } = await fetchAt(again)
  await eventually(() => expect([...found]).toEqual([member.id]))
})

it.runIf(IS_LONG)('passes on only some of a crowd, and others once those have gone', async () => {
  const { daemons, start } = await startCatalogs({ daemons: 1 })
  const crowd = []
  for (let count = 0; count < 36; count++) {
    const member = await start(daemons)
    crowd.push({ ...member, ...(await fetchAt(member)) })
  }
  const { found } = await fetchAt(await start(daemons))
  expect(found.size).toBe(32)
  for (const { withdraw } of crowd.filter(({ id }) => found.has(id))) withdraw()
  await eventually(() => expect(found.size).toBe(36))
})

it("tells prefixes apart by their case, and believes no entry with another origin's kind of file", async () => {
  const [member] = (await startCatalogs({ daemons: 1 })).daemons
  const tree = {
    ...TREE,
    repo: 's3://bucket/Model',
    files: [S3_FILE, { path: 'b', size: 0, etag: 'x', isWholeKey: true }],
  }
  await listFinal(member, tree)
  const [entry] = (await member.catalog.lookUp(tree.repo, 'main')).entries
  expect(listingOf(entry)).toEqual(tree.files)
  expect([entry.files.map(hashOf), entry.files.map(versionOf)]).toEqual([
    [S3_FILE.checksum, undefined],
    ['abc-2', 'x'],
  ])
  expect(await member.catalog.lookUp('s3://bucket/model', 'main')).toMatchObject({ isRepoKnown: false })

  const [key, tag] = [await generateKeyPair('Ed25519'), randomBytes(32)]
  const opened = async (change) => openEntry(await signEntry({ ...entry, ...change }, key, tag), tag)
  expect(await opened({})).toEqual(entry)
  expect([await opened({ repo: TREE.repo }), await opened({ files: TREE.files })]).toEqual([undefined, undefined])
  for (const change of [{ etag: 'a\r\nb: c' }, { etag: '' }, { checksum: {} }, { gitOid: '../a' }, { isWholeKey: 1 }])
    expect(await opened({ files: [{ ...S3_FILE, ...change }] })).toBeUndefined()
})
