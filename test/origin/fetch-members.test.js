// A fetch from the Hub, beside a member of its team that breaks the protocol or vouches for wrong bytes.
import { hash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { multiaddr } from '@multiformats/multiaddr'
import { afterEach, expect, it, onTestFinished, vi } from 'vitest'
import { BASIS } from '../../dist/exchange/origin/vouchers.js'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'
import { requestAdmission } from '../../dist/session/admission.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { AnyMessage, listenToAll } from '../support/messages.js'
import { startLocalPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { dial, frameOf, startHost } from '../support/scripted-peer.js'
import { NAME, startHub, useHub } from './stand-in.js'

const BLOCKS = [0, 1, 2]
const FILES = { 'weights.bin': seededBytes(BLOCKS.length * MIB, 1) }
const HAVE = { have: { runs: new Uint8Array() } }
const CLAIM = { owner: 1, serial: 1, version: 1, first: 0, count: BLOCKS.length, msLeft: 1000, isDone: false }

const right = (block) => FILES['weights.bin'].subarray(block * MIB, (block + 1) * MIB)
const wrong = (block) => Buffer.alloc(MIB, block)
const claims = (change) => ({ claims: { claims: [{ ...CLAIM, ...change }], told: [] } })

function vouch(bytesOf, basis, blocks = BLOCKS) {
  const digests = Buffer.concat(blocks.map((block) => hash('sha256', bytesOf(block), 'buffer')))
  return { vouch: { runs: encodeRuns(blocks), digests, basis } }
}

afterEach(() => vi.unstubAllEnvs())

/** The Hub sends no byte of the file until `finish`, which expects the saved file to be right. */
async function startFetch() {
  const [asked, allowed] = [Promise.withResolvers(), Promise.withResolvers()]
  useHub(await startHub(FILES, undefined, { onChunk: () => asked.resolve() ?? allowed.promise }))
  const [secretFile, out, warnings] = [teamKey(), scratch(), []]
  const peer = await startLocalPeer({ secretFile, onWarning: (message) => warnings.push(message) })
  const saving = peer.open(NAME).then((model) => model.save(out))
  await Promise.race([asked.promise, saving])
  const [{ root }] = peer.parts.swarms.all
  const key = Buffer.from(readFileSync(secretFile, 'utf8').slice('tskey1'.length), 'hex')
  const keys = [deriveKey(deriveKey(key, 'provisional', root.bytes), 'proof', root.bytes)]

  /** The member sends `messages`, and answers wants with `bytesOf` if that is given. */
  async function join(messages, bytesOf) {
    const { stream } = await requestAdmission(await dial(await startHost(), multiaddr(peer.addrs[0])), { keys })
    const [send, ended] = [(message) => stream.send(AnyMessage, message), Promise.withResolvers()]
    const answer = ({ ping, want, leaving }) => {
      if (ping !== undefined) send({ pong: ping })
      if (leaving) send({ release: true })
      for (const block of want && bytesOf ? decodeRuns(want.runs, BLOCKS.length) : [])
        send({ frames: frameOf([block], bytesOf(block)) })
    }
    listenToAll(stream, answer, ended.resolve)
    messages.forEach(send)
    return { send, ended: ended.promise }
  }

  async function finish() {
    allowed.resolve()
    await saving
    expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
  }
  return { join, finish, warnings }
}

it('ends the session of a member that breaks the protocol, and goes on', async () => {
  const { join, finish } = await startFetch()
  const { vouch: good } = vouch(right, BASIS.read)
  const breaches = {
    'a voucher before the manifest': [{ vouch: good }],
    'a claim before the manifest': [claims()],
    'blocks without hashes': [{ have: { runs: good.runs } }],
    'too few hashes': [HAVE, { vouch: { ...good, digests: good.digests.subarray(1) } }],
    'an unknown basis': [HAVE, { vouch: { ...good, basis: 3 } }],
    'a voucher past the end': [HAVE, vouch(wrong, BASIS.read, [BLOCKS.length])],
    'a claim past the end': [HAVE, claims({ first: 2 ** 32 - 1 })],
    'too many claims': [HAVE, { claims: { claims: Array(4097).fill(CLAIM), told: [] } }],
    'a block that has no hash yet': [HAVE, { frames: frameOf([0], right(0)) }],
  }
  const open = new Set(Object.keys(breaches))
  for (const [name, messages] of Object.entries(breaches))
    void (await join(messages)).ended.then(() => open.delete(name))
  await vi.waitFor(() => expect([...open]).toEqual([]), 20_000)
  await finish()
})

it.each(['hearsay', 'checked'])(
  'reads again what a member has vouched for wrongly, on the basis "%s"',
  async (basis) => {
    const { join, finish, warnings } = await startFetch()
    await join([HAVE, vouch(wrong, BASIS[basis])], wrong)
    await vi.waitFor(() => expect(warnings.join()).toContain('does not have the hash'), 20_000)
    await finish()
    expect(warnings.join().includes('vouched for wrong bytes of weights.bin')).toBe(basis !== 'hearsay')
  },
)

it('takes the file from an honest member after a wrong one, with no byte from the Hub', async () => {
  const { join, warnings, finish } = await startFetch()
  await join([HAVE, vouch(wrong, BASIS.read)], wrong)
  await vi.waitFor(() => expect(warnings.join()).toContain('does not have the hash'), 20_000)
  await join([HAVE, vouch(right, BASIS.checked)], right)
  await vi.waitFor(() => expect(warnings.join()).toContain('vouched for wrong bytes'), 20_000)
  await finish()
})

it.each([
  ['vouches for blocks that it never sends', () => vouch(right, BASIS.checked)],
  ...(IS_LONG ? [['keeps saying that it has read everything', (turn) => claims({ serial: turn, isDone: true })]] : []),
  ['keeps changing its word', (turn) => vouch(turn % 2 ? right : wrong, turn % 3)],
])('finishes beside a member that %s', async (_, messageAt) => {
  const { join, finish } = await startFetch()
  const member = await join([HAVE])
  let turn = 0
  const timer = setInterval(() => member.send(messageAt(++turn)), 50)
  onTestFinished(() => clearInterval(timer))
  await vi.waitFor(() => expect(turn).toBeGreaterThan(6), 20_000)
  await finish()
})

it('gives up the headers that it took from a member, once its own slow origin gives others', async () => {
  const [files, secretFile] = [{ 'model.safetensors': tensorFile({ weights: MIB }) }, teamKey()]
  const [stalled, allowed] = [Promise.withResolvers(), Promise.withResolvers()]
  const damage = (bytes, { offset, end }) => {
    if (offset > 0 || end > MIB) return stalled.resolve() ?? new Promise(() => {})
    return Buffer.from(bytes.toString('latin1').replace('weights', 'Weights'), 'latin1')
  }
  useHub(await startHub(files, undefined, { onChunk: damage }))
  const first = await startLocalPeer({ secretFile })
  await Promise.race([stalled.promise, first.share(NAME)])

  useHub(await startHub(files, undefined, { onChunk: () => allowed.promise }))
  const second = await startLocalPeer({ secretFile, peers: first.addrs })
  const sharing = second.share(NAME)
  await vi.waitFor(() => expect(second.parts.swarms.all.some(({ content }) => content)).toBe(true), 20_000)
  allowed.resolve()
  expect((await sharing).root).toBe((await second.share(folderOf(files))).root)
})
