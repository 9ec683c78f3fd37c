import { join } from 'node:path'
import { generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import { CID } from 'multiformats/cid'
import { expect, it, vi } from 'vitest'
import { ownChannel, signVersion, spellVersion, storedVersion } from '../../dist/channel/record.js'
import { deriveKey, proofOf } from '../../dist/session/secrets.js'
import { openEntry, signEntry } from '../../dist/team/catalog-entry.js'
import { SignedEntry } from '../../dist/team/wire.js'
import { folderOf, sha256 } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { foundIn, hex, Samples, unhex } from './guard.js'

vi.mock('../../dist/session/secrets.js', { spy: true })

const samples = new Samples('keys')
const KEY = new Uint8Array(seededBytes(32, 1))
const ROOT = 'bafybeicp2ibplqou6tayywz7n7cjchh5q3tu5ha4tpkkeec4y4wb3p2um4'

it('derives the same key for every use, and the same proofs', () => {
  for (const use of foundIn('src', '.ts', /deriveKey\([^']+?, '(\w+)',/g))
    samples.same(`key for ${use}`, hex(deriveKey(KEY, use, Buffer.from('about'))))
  for (const prover of ['dialer', 'listener'])
    samples.same(`proof of a ${prover}`, hex(proofOf(KEY, prover, 'the-dialer', 'the-listener')))
})

it('derives keys from the same things in a team, a share, a channel and a group', async () => {
  const [source, home] = [folderOf({ a: '1' }), scratch()]
  const keyFile = join(folderOf({ key: `tskey1${hex(KEY)}\n` }), 'key')
  folderOf({ [`secrets/${sha256(source)}.json`]: JSON.stringify({ format: 1, key: hex(seededBytes(32, 2)) }) }, home)
  deriveKey.mockClear()
  const [first, second] = await Promise.all([startPeer({ secretFile: keyFile }), startPeer({ home })])
  const model = await second.open((await first.share(source)).ticket)
  await model.save(scratch())
  await model.close()
  await (await second.share(source)).close()
  await second.follow((await first.publish('policy', source, { keyFile })).ticket).next()
  const group = await second.joinGroup((await first.createGroup({ keyFile, minWorkers: 1 })).ticket)
  await group.leave()
  const { calls, results } = deriveKey.mock
  const derived = calls.map(([secret, use, about], at) => {
    // A seat is random.
    if (/^seat [\w-]+$/.test(Buffer.from(about).toString())) return `${use} of ${hex(secret)} about a seat`
    return `${use} of ${hex(secret)} about ${hex(about) || 'nothing'}: ${hex(results[at].value)}`
  })
  expect(derived).toEqual(expect.arrayContaining(samples.get('derivations', [...new Set(derived)].sort())))
})

it("verifies a channel's signed version", () => {
  const [channel, version] = [ownChannel(KEY), { number: 7, root: CID.parse(ROOT), metadata: { step: '9' } }]
  const sample = samples.same('signed version', spellVersion(signVersion(channel, version)))
  const { number, root, metadata } = storedVersion(channel, sample, 'the sample')
  expect([number, String(root), metadata]).toEqual([7, ROOT, version.metadata])
})

it('verifies a signed version with numbers in its metadata', () => {
  const [channel, metadata] = [ownChannel(KEY), { step: 9, text: '9', lr: 1e-7, loss: Number.NaN }]
  const signed = signVersion(channel, { number: 7, root: CID.parse(ROOT), metadata })
  const sample = samples.same('signed version with numbers', spellVersion(signed))
  expect(storedVersion(channel, sample, 'the sample').metadata).toEqual(metadata)
})

it("verifies a catalog's signed entry", async () => {
  const files = [{ path: 'model.safetensors', size: 9, gitOid: 'b'.repeat(40), lfsSha256: 'c'.repeat(64), held: true }]
  const entry = { repo: 'org/model', commit: 'a'.repeat(40), refs: ['main'], resolvedAt: 1e12, root: ROOT, files }
  const signed = await signEntry(entry, await generateKeyPairFromSeed('Ed25519', KEY), KEY)
  const sample = samples.same('signed entry', hex(SignedEntry.encode(signed)))
  expect(await openEntry(SignedEntry.decode(unhex(sample)), KEY)).toEqual(entry)
})

it('has lost nothing that there is a sample of', () => expect(samples.unread()).toEqual([]))
