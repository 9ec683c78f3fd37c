import { mkdirSync, readdirSync, renameSync } from 'node:fs'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { expect, it } from 'vitest'
import { TeamRecords } from '../../dist/team/records.js'
import { signRecord } from '../../dist/team/team-record.js'
import { eventually } from '../daemon/start-daemon.js'
import { teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { startMember } from './start-member.js'

const TEAM = Buffer.alloc(32, 1)

/** One daemon's records, with no network. */
async function openRecords(folder = scratch(), teamTag = TEAM) {
  const [privateKey, warnings] = [await generateKeyPair('Ed25519'), []]
  const peer = { host: { components: { privateKey } }, warnOnce: (_, message) => warnings.push(message) }
  const records = new TeamRecords(peer, teamTag)
  if (folder !== null) await records.open(folder)
  const all = () => records.select(() => true).map(({ signed }) => signed)
  const forge = (number, value) => signRecord({ kind: 'k', key: 'a', value, number }, privateKey, teamTag)
  return { records, folder, warnings, all, forge }
}

it('lets the higher signer win of two equal numbers, and numbers the next above all kinds', async () => {
  const [a, b] = [await openRecords(), await openRecords()]
  const made = [await a.records.put('k', 'a', 1), await b.records.put('k', 'a', 2)]
  const [ofA, ofB] = [a.all(), b.all()]
  await Promise.all([a.records.take(ofB), b.records.take(ofA)])
  const winner = made[0].signer > made[1].signer ? made[0] : made[1]
  for (const { records } of [a, b]) expect(records.list('k')).toEqual([winner])
  expect(await a.records.put('other', 'b', 3)).toMatchObject({ number: 2 })
  await a.records.remove('k', 'a')
  await a.records.take([...ofA, ...ofB])
  expect(a.records.list('k')).toEqual([])
})

it("keeps each team's records apart in one folder", async () => {
  const first = await openRecords()
  await first.records.put('k', 'a', 'ours')
  const other = await openRecords(first.folder, Buffer.alloc(32, 2))
  expect(other.warnings).toEqual([expect.stringContaining('made under another key')])
  expect(await other.records.take(first.all())).toBe(false)
  expect(other.records.list('k')).toEqual([])
  await other.records.put('k', 'a', 'theirs')
  expect((await openRecords(first.folder)).records.get('k', 'a').value).toBe('ours')
})

it('changes nothing when a put cannot be stored or is too large, and does not acknowledge what it cannot store', async () => {
  const [a, b] = [await openRecords(), await openRecords()]
  await expect(a.records.put('k', 'a', 'x'.repeat(8192))).rejects.toMatchObject({ code: 'LIMIT_EXCEEDED' })
  renameSync(a.folder, `${b.folder}/moved`)
  await expect(a.records.put('k', 'a', 1)).rejects.toThrow(a.folder)
  expect(a.records.get('k', 'a')).toBeUndefined()
  await b.records.put('k', 'a', 2)
  expect(await a.records.take(b.all())).toBe(false)
  expect(a.records.get('k', 'a').value).toBe(2)
  mkdirSync(a.folder)
  await eventually(() => expect(readdirSync(a.folder)).toEqual([expect.stringMatching(/json$/)]))
  await a.records.close()
})

it('refuses a key past the limit of its kind, until one is removed', async () => {
  const { records } = await openRecords(null)
  for (let key = 0; key < 1024; key++) await records.put('k', `${key}`, true)
  await expect(records.put('k', 'more', true)).rejects.toThrow('1,024 records of the kind "k"')
  await records.put('k', '7', false)
  await records.remove('k', '7')
  await records.put('k', 'more', true)
})

it('lets no number lock a key, also for a member that never saw it', async () => {
  const [a, late] = [await openRecords(), await openRecords()]
  expect(await a.records.take([await a.forge(2 ** 32 + 2 ** 16, 'the highest that is taken')])).toBe(true)
  expect(await a.records.take([await a.forge(Number.MAX_SAFE_INTEGER, 'absurd')])).toBe(false)
  await a.records.put('k', 'a', 'mended')
  for (const _comparison of [1, 2]) await late.records.take(a.all())
  for (const { records } of [a, late]) expect(records.get('k', 'a').value).toBe('mended')
})

it('passes records on through a third daemon, and names the member that is away until it has caught up', async () => {
  const secretFile = teamKey()
  const middle = await startMember({ secretFile })
  const team = { secretFile, peers: middle.peer.addrs }
  const isolate = ({ peer }) => Object.assign(peer.parts.catalog.team.contacts, { learn: () => {} })
  const first = await startMember(team)
  isolate(first)
  middle.peer.parts.catalog.team.tellOfOthers = () => {}
  const last = await startMember(team)
  isolate(last)
  await eventually(() => expect(middle.peer.parts.catalog.team.members).toHaveLength(2))
  const heard = new Promise((resolve) => last.peer.records.events.once('change', resolve))
  const record = await first.peer.records.put('k', 'a', { x: 1 })
  expect(await heard).toEqual({ kind: 'k', key: 'a', value: { x: 1 }, number: 1, signer: first.peer.id })
  expect(await first.peer.records.confirm(record)).toMatchObject({ stored: [{ id: middle.peer.id }], away: [] })

  const { id } = last.peer
  await last.stop()
  await eventually(() => expect(middle.peer.records.away).toMatchObject([{ id }]))
  const removal = await middle.peer.records.remove('k', 'a')
  // It names no peer now, and finds the team by the addresses that it has stored.
  const again = await startMember({ secretFile }, last.folder)
  await eventually(() => expect(again.peer.records.get('k', 'a')).toEqual(removal))
})
