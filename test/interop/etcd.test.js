import { generateKeyPairSync } from 'node:crypto'
import { once } from 'node:events'
import { createServer as createHttpServer, request as httpRequest } from 'node:http'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { checkEtcd, etcdCoordinator } from '../../dist/group/etcd/coordinator.js'
import { coordinatorSuite, seated, watch } from '../collective/coordinator-suite.js'
import { startEtcd, startEtcdCluster } from '../support/etcd.js'
import { folderOf } from '../support/folders.js'

function attachTo(urls, { timeoutMs = 20_000, prefix = 'group/' } = {}) {
  return (seat, events) => etcdCoordinator({ urls, prefix, seat, timeoutMs }, events)
}

async function ask({ url }, path, body = {}, headers = {}) {
  const response = await fetch(`${url}/v3/${path}`, { method: 'POST', headers, body: JSON.stringify(body) })
  if (!response.ok) throw new Error(await response.text())
  return response.json()
}

async function listen(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => server.close())
  return `http://127.0.0.1:${server.address().port}`
}

/** A way to etcd that can be shut and opened again. */
async function gateTo({ url }) {
  const sockets = new Set()
  const gate = { isOpen: true }
  gate.shut = () => {
    gate.isOpen = false
    for (const socket of sockets) socket.destroy()
  }
  onTestFinished(gate.shut)
  gate.url = await listen(
    createServer((near) => {
      if (!gate.isOpen) return near.destroy()
      const far = connect(new URL(url).port, '127.0.0.1')
      for (const socket of [near, far]) sockets.add(socket.on('error', () => {}))
      near.pipe(far).pipe(near)
    }),
  )
  return gate
}

const base64 = (text) => Buffer.from(text).toString('base64')

/** The flags with which etcd signs its tokens. These lapse at any change to its users, where simple ones do not. */
function signedTokens() {
  const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 })
  const key = join(folderOf({ key: privateKey.export({ type: 'pkcs1', format: 'pem' }) }), 'key')
  return { 'auth-token': `jwt,priv-key=${key},sign-method=RS256` }
}

describe('etcd as the coordinator', () => {
  coordinatorSuite(async () => attachTo([(await startEtcd()).url]))

  test('keeps groups apart', async () => {
    const { url } = await startEtcd()
    const [one, two] = await Promise.all(['g/', 'g/2/'].map((prefix) => seated(attachTo([url], { prefix }), prefix)))
    await Promise.all([one.write('one'), two.write('two')])
    expect([one.present, one.records, two.present, two.records]).toEqual([['g/'], ['', 'one'], ['g/2/'], ['', 'two']])
  })

  test('carries a proposal through a restart', async () => {
    const etcd = await startEtcd()
    const [a, b] = await Promise.all(['a', 'b'].map((seat) => seated(attachTo([etcd.url]), seat)))
    await a.write('before')
    await etcd.child.kill()
    await Promise.all([a.write('during'), etcd.restart()])
    await b.until(({ record }) => record === 'during')
    expect([b.records, b.present]).toEqual([
      ['', 'before', 'during'],
      ['a', 'b'],
    ])
  })

  test('moves to another server when the leader freezes', async () => {
    const servers = await startEtcdCluster(3)
    const statuses = await Promise.all(servers.map((server) => ask(server, 'maintenance/status')))
    const leader = servers[statuses.findIndex(({ header, leader }) => header.member_id === leader)]
    const urls = [leader, ...servers.filter((server) => server !== leader)].map(({ url }) => url)
    const seat = await seated(attachTo(urls, { timeoutMs: 10_000 }), 'a')
    await seat.write('before')
    leader.child.process.kill('SIGSTOP')
    await seat.write('after')
    expect([seat.records, seat.present]).toEqual([['', 'before', 'after'], ['a']])
  })

  test('loses a seat that is cut off, whose presence then lapses', async () => {
    const etcd = await startEtcd()
    const gate = await gateTo(etcd)
    const other = await seated(attachTo([etcd.url]), 'other')
    const seat = await seated(attachTo([gate.url], { timeoutMs: 1500 }), 'cut')
    await other.until(({ present }) => present.length === 2)
    gate.shut()
    await seat.until(({ lost }) => lost)
    expect(seat.lost).toContain(`etcd at ${gate.url}`)
    await other.until(({ present }) => present.length === 1)
  })

  test('tells a seat whose lease has ended that it is absent', async () => {
    const etcd = await startEtcd()
    const seat = await seated(attachTo([etcd.url]), 'a')
    const { kvs } = await ask(etcd, 'kv/range', { key: base64('group/seats/a') })
    await ask(etcd, 'lease/revoke', { ID: kvs[0].lease })
    await seat.until(({ lost }) => lost)
    expect(seat.log.slice(2)).toEqual([{ seats: [] }, { reason: "this worker's lease has lapsed" }])
  })

  test('goes on after a compaction, unless it would miss a record', async () => {
    const etcd = await startEtcd()
    const gate = await gateTo(etcd)
    const [writer, reader] = [
      await seated(attachTo([etcd.url]), 'writer'),
      await seated(attachTo([gate.url]), 'reader'),
    ]
    const writeUnseen = async (...records) => {
      gate.shut()
      for (const record of records) await writer.write(record)
      const { header } = await ask(etcd, 'kv/put', { key: base64('elsewhere') })
      await ask(etcd, 'kv/compaction', { revision: header.revision, physical: true })
      gate.isOpen = true
    }
    await writeUnseen('one')
    await reader.until(({ record }) => record === 'one')
    await writeUnseen('two', 'three')
    await reader.until(({ lost }) => lost)
    expect([reader.records, reader.lost]).toEqual([['', 'one'], expect.stringContaining('compacted')])
  })

  test('logs in, again after a restart, and never shows a password', async () => {
    const etcd = await startEtcd()
    const as = (password) => [etcd.url.replace('//', `//root:${encodeURIComponent(password)}@`)]
    await checkEtcd(as('not needed yet'), 20_000)
    await ask(etcd, 'auth/user/add', { name: 'root', password: 'r@ight/' })
    await ask(etcd, 'auth/user/grant', { user: 'root', role: 'root' })
    await ask(etcd, 'auth/enable')
    const seat = await seated(attachTo(as('r@ight/')), 'a')
    await etcd.restart()
    await seat.write('let in')

    const refusal = await checkEtcd(as('mistyped'), 20_000).catch((error) => error)
    const { lost } = await watch(attachTo(as('mistyped')), 'b').until(({ lost }) => lost)
    expect(refusal.code).toBe('REFUSED')
    for (const message of [refusal.message, lost]) {
      expect(message).toContain('authentication failed')
      expect(message).not.toContain('mistyped')
    }
    await expect(checkEtcd([etcd.url], 20_000)).rejects.toMatchObject({ code: 'REFUSED' })
  })

  test.each([
    ['simple', () => ({})],
    ['signed', signedTokens],
  ])('logs in again whenever a %s token stops working, for calls and for the watch', async (_, flags) => {
    const etcd = await startEtcd(flags())
    const gate = await gateTo(etcd)
    const login = { name: 'root', password: 'pw' }
    await ask(etcd, 'auth/user/add', login)
    await ask(etcd, 'auth/user/grant', { user: 'root', role: 'root' })
    const asRoot = async (path, body) =>
      ask(etcd, path, body, { authorization: (await ask(etcd, 'auth/authenticate', login)).token })
    const [writer, reader] = await Promise.all(
      [etcd, gate].map(({ url }, index) => seated(attachTo([url.replace('//', '//root:pw@')]), `seat ${index}`)),
    )
    const changes = {
      'turned on': () => ask(etcd, 'auth/enable'),
      'a new user': () => asRoot('auth/user/add', { name: 'other', password: 'x' }),
      'a password set again': () => asRoot('auth/user/changepw', login),
      'turned off': () => asRoot('auth/disable'),
      'turned on again': () => ask(etcd, 'auth/enable'),
    }
    for (const [name, change] of Object.entries(changes)) {
      await change()
      // This makes the reader start a new watch.
      gate.shut()
      gate.isOpen = true
      await writer.write(name)
      await reader.until(({ record }) => record === name)
    }
    expect(reader.records).toEqual(['', ...Object.keys(changes)])
    await asRoot('auth/user/changepw', { name: 'root', password: 'changed' })
    expect((await writer.until(({ lost }) => lost)).lost).toMatch(
      /authentication failed.*correct the user and password/,
    )
  })

  test('says what a user lacks: a login, or a permission', async () => {
    const etcd = await startEtcd()
    for (const name of ['root', 'guest']) await ask(etcd, 'auth/user/add', { name, password: 'pw' })
    await ask(etcd, 'auth/user/grant', { user: 'root', role: 'root' })
    const seat = await seated(attachTo([etcd.url]), 'a')
    await ask(etcd, 'auth/enable')
    expect((await seat.until(({ lost }) => lost)).lost).toMatch(/put a user and a password in the URL/)
    await expect(checkEtcd([etcd.url.replace('//', '//guest:pw@')], 20_000)).rejects.toMatchObject({
      code: 'REFUSED',
      message: expect.stringMatching(/permission denied; let the user read and write under tensorswap\//),
    })
  })

  test('names the setting when the gateway is off, and uses another URL if there is one', async () => {
    const [off, etcd] = await Promise.all([startEtcd({ 'enable-grpc-gateway': false }), startEtcd()])
    await expect(checkEtcd([off.url], 20_000)).rejects.toMatchObject({
      code: 'REFUSED',
      message: expect.stringMatching(/gateway is off; set `enable-grpc-gateway: true`/),
    })
    expect((await watch(attachTo([off.url]), 'a').until(({ lost }) => lost)).lost).toContain('enable-grpc-gateway')
    expect((await seated(attachTo([off.url, etcd.url]), 'b')).present).toEqual(['b'])
  })

  test('refuses URLs of different clusters', async () => {
    const [one, two] = await Promise.all([startEtcd(), startEtcd()])
    await expect(checkEtcd([one.url, one.url, two.url], 20_000)).rejects.toMatchObject({
      code: 'BAD_ARGUMENT',
      message: expect.stringContaining('number 1 and 3 name different clusters'),
    })
  })

  test('loses a seat whose watches bring nothing, as behind a proxy that holds answers back', async () => {
    const etcd = await startEtcd()
    const proxy = createHttpServer((request, response) => {
      if (request.url === '/v3/watch') return
      const options = { method: request.method, agent: false }
      const onward = httpRequest(`${etcd.url}${request.url}`, options, (answer) => answer.pipe(response))
      request.pipe(onward.on('error', () => response.destroy()))
    })
    const seat = await seated(attachTo([await listen(proxy)], { timeoutMs: 1500 }), 'a')
    await expect(seat.write('unheard')).rejects.toThrow('a newer record, which no watch has brought in 1500 ms')
  })

  test('checks that some URL names an etcd', async () => {
    const etcd = await startEtcd()
    const web = await listen(createHttpServer((_, response) => response.writeHead(404).end('no such page')))
    const mute = await listen(createServer((socket) => socket.resume()))
    const old = await listen(
      createHttpServer(({ url }, response) =>
        url === '/version' ? response.end('{"etcdserver":"3.3.25"}') : response.writeHead(404).end(),
      ),
    )
    await checkEtcd([web, mute, etcd.url], 20_000)
    await expect(checkEtcd([old], 20_000)).rejects.toThrow('too old, at 3.3; use etcd 3.4 or later')
    await expect(checkEtcd([web], 20_000)).rejects.toThrow(`etcd at ${web}: status 404`)
    await expect(checkEtcd([mute], 100)).rejects.toThrow(`etcd at ${mute}: no answer in 100 ms`)
    await expect(checkEtcd(['root:secret@127.0.0.1'], 100)).rejects.toThrow(/^etcd URL number 1 is not http/)
  })
})
