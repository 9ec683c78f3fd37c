// Orders that are given at the same moment, and what removals do to a team's names.
import { readdirSync } from 'node:fs'
import { expect, it } from 'vitest'
import { askDaemon } from '../../dist/daemon/control-socket.js'
import { NAME, startHub } from '../origin/stand-in.js'
import { folderOf, MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliShare } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { fleetOf, OBEYS, statesOf } from './fleet.js'
import { eventually } from './start-daemon.js'

const MIRROR = [OBEYS, '--hub', '127.0.0.1:0', '--hub-pull']
const BOTH_HELD = { a: 'held', b: 'held' }

/** Two commands would start too far apart to overlap. */
const ask = ({ home }, request) => askDaemon(`${home}/sock`, request, AbortSignal.timeout(40_000), () => {})
const add = (daemon, order) => ask(daemon, { command: 'teamAdd', order, newSecret: false })
const rm = (daemon, root) => ask(daemon, { command: 'teamRm', root })
const filesIn = (models) => [...new Set(models.flatMap(({ path }) => readdirSync(path)))].sort()

async function pairOf(hub, flags = [OBEYS]) {
  const { start, met } = fleetOf(hub)
  const a = await start('a', flags)
  const b = await start('b', flags)
  await met(a)
  return { a, b, start }
}

it.runIf(IS_LONG)('ends every command of two members that give orders at the same moment', async () => {
  const { a, b } = await pairOf(await startHub({ 'config.json': '{}', 'notes.txt': 'notes' }))
  const both = (work) => Promise.all([a, b].map(work))
  const order = { kind: 'hub', name: NAME }
  for (const { members } of await both((each) => add(each, order))) expect(statesOf(members)).toEqual(BOTH_HELD)

  // The slower one may find nothing left to remove.
  const removed = ({ members }) => expect(statesOf(members)).toEqual({ a: 'removed', b: 'removed' })
  const orNothing = ({ code }) => expect(code).toBe('NOT_FOUND')
  await both((each) => rm(each, NAME).then(removed, orNothing))
  await both((each) => each.holds([]))

  const { ticket, root } = await cliShare(folderOf({ 'config.json': '{}', 'notes.txt': 'other notes', rest: 'rest' }))
  const picks = ['config.json', 'notes.txt']
  for (const [model, whole] of [
    [NAME, order],
    [root, { kind: 'fetch', model: ticket }],
  ]) {
    const results = await both((each, index) => add(each, { ...whole, include: [picks[index]] }))
    for (const { members } of results) expect(statesOf(members)).toEqual(BOTH_HELD)
    await both(async (each) => expect(filesIn(await each.models())).toEqual(expect.arrayContaining(picks)))
    await rm(a, model)
  }

  await add(a, order)
  const [adding] = await Promise.allSettled([add(a, order), rm(b, NAME).then(removed)])
  expect([undefined, 'CLOSED']).toContain(adding.reason?.code)
})

it.runIf(IS_LONG)('tells a giver that its order has been taken back, and that a mistyped name has none', async () => {
  const { a, b } = await pairOf(undefined, [OBEYS, '--max-download', '1M'])
  const adding = a.command('add', folderOf({ a: seededBytes(30 * MIB, 1) }), '--team')
  const { root } = await adding.event('member', ({ name, doneBytes }) => name === 'b' && doneBytes > 0)
  await rm(b, root)
  expect((await adding.event('error')).message).toBe('an rm --team has taken the order back meanwhile')
  expect((await a.command('rm', 'hf://acme/typo', '--team').event('error')).message).toBe(
    'hf://acme/typo has no order, and no member that takes orders holds it; see tensorswap status --team',
  )
})

it.runIf(IS_LONG)('names the earlier versions of a given name, and warns when a pinned one is removed', async () => {
  const { a, b } = await pairOf()
  const give = (text) => a.result('add', folderOf({ 'config.json': text }), '--as', 'acme/ranker', '--team')
  const [first, second, third] = [await give('1'), await give('2'), await give('3')]
  const [ofFirst, ofSecond] = [first, second].map(({ commit }) => `hf://acme/ranker@${commit}`)
  const names = [ofFirst, ofSecond, 'hf://acme/ranker@main'].map((name) => ({ name }))
  await eventually(async () => {
    expect(await ask(b, { command: 'teamStatus' })).toMatchObject([{ models: names }, { models: names }])
  })
  expect(await b.models()).toMatchObject(names)

  await a.result('pin', 'hf://acme/ranker', first.commit)
  expect((await b.text('rm', ofSecond, '--team')).stderr).not.toContain('unpin')
  expect((await b.text('rm', ofFirst)).stderr).toContain('tensorswap unpin hf://acme/ranker@main')
  expect((await b.text('rm', first.root, '--team')).stderr).toContain('tensorswap unpin hf://acme/ranker@main')
  await Promise.all([a.holds([third.root]), b.holds([third.root])])
})

it.runIf(IS_LONG)('keeps a branch from going back when its newer commit is removed, if the Hub answers', async () => {
  const hub = await startHub({ 'config.json': 'old' })
  const { a, b, start } = await pairOf(hub, MIRROR)
  const commitAt = async (daemon) =>
    (await (await fetch(`http://${daemon.hub}/api/models/org/model/revision/main`)).json()).sha
  const older = await commitAt(b)
  await a.result('add', NAME, '--team')
  hub.addCommit({ 'config.json': 'new' })
  const { root } = await a.result('add', NAME, '--team', '--refresh')
  const newer = await commitAt(b)
  expect(newer).not.toBe(older)
  await rm(a, root)
  expect([await commitAt(a), await commitAt(b)]).toEqual([newer, newer])

  // This also ends the notices of the newer commit's fetch, which last a little longer than the fetch.
  await Promise.all([a.child.kill(), b.child.kill()])
  const [online, cutOff] = [await start('a', MIRROR), await start('b', MIRROR, { HF_ENDPOINT: 'http://127.0.0.1:1' })]
  expect([await commitAt(online), await commitAt(cutOff)]).toEqual([newer, older])
  const requests = hub.requests.length
  expect([await commitAt(online), hub.requests.length]).toEqual([newer, requests])
  expect(await online.result('add', NAME)).toMatchObject({ root })
})
