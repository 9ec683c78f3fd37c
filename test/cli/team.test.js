import { randomBytes } from 'node:crypto'
import { readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { encodeTicket, parseTicket } from '../../dist/session/ticket.js'
import { readKeyFile, writeKeyFile } from '../../dist/store/home/key-file.js'
import { digestsOf, folderOf } from '../support/folders.js'
import { cli, cliGet, cliShare, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

async function newKey() {
  const path = join(scratch(), 'team.key')
  await writeKeyFile(path)
  return path
}

it('keygen writes a private key once, with which a root is enough', async () => {
  const [key, source, out] = [join(scratch(), 'team.key'), folderOf({ a: '1' }), scratch()]
  await cli(['keygen', '-o', key]).succeeded()
  const text = readFileSync(key, 'utf8')
  expect([(await cli(['keygen', '-o', key]).ended).status, readFileSync(key, 'utf8')]).toEqual([2, text])
  expect(statSync(key).mode & 0o777).toBe(0o600)
  const { root, addrs } = await cliShare(source, ['--secret-file', key])
  await cliGet(root, out, ['--peer', addrs[0]], { env: { TENSORSWAP_SECRET_FILE: key } })
  expect(digestsOf(out)).toEqual(digestsOf(source))
})

it("a member's ticket opens that model alone, and another team's key opens nothing", async () => {
  const member = await startPeer({ secretFile: await newKey() })
  const [given, kept] = [await member.share(folderOf({ a: '1' })), await member.share(folderOf({ b: '2' }))]
  const outsider = await startPeer({ secretFile: await newKey(), peers: member.addrs })
  expect(Buffer.from(await (await outsider.open(given.ticket)).file('a')).toString()).toBe('1')
  const forged = encodeTicket({ ...parseTicket(given.ticket), root: parseTicket(kept.root).root })
  for (const text of [forged, kept.root]) await expect(outsider.open(text)).rejects.toMatchObject({ code: 'REFUSED' })
})

it("a stranger's ticket for a team model's root does not make a member fetch it from the team", async () => {
  const secretFile = await newKey()
  const holder = await startPeer({ secretFile })
  const { root } = parseTicket((await holder.share(folderOf({ a: '1' }))).ticket)
  const member = await startPeer({ secretFile, peers: holder.addrs })
  await expect(member.open(encodeTicket({ root, secret: randomBytes(32), peers: [] }))).rejects.toMatchObject({
    code: 'REFUSED',
  })
})

it('a key that lies in a shared folder is never shared', async () => {
  const [peer, dir] = [await startPeer(), folderOf({ a: '1', notes: readFileSync(await newKey()) })]
  await expect(peer.share(dir)).rejects.toThrow(/notes is a team's key/)
  expect((await peer.share(dir, { exclude: ['notes'] })).bytes).toBe(1)
})

it('a key survives quotes, wraps and UTF-16, and a password or a cut key is refused', async () => {
  const path = await newKey()
  const [key, word] = [await readKeyFile(path), readFileSync(path, 'utf8').trim()]
  for (const saved of [
    `"${word}"\r\n`,
    `${word.slice(0, 40)}\n${word.slice(40)}`,
    Buffer.from(`\uFEFF${word}`, 'utf16le'),
  ]) {
    writeFileSync(path, saved)
    expect(await readKeyFile(path)).toEqual(key)
  }
  for (const typed of ['correct horse battery staple', 'a'.repeat(64), word.slice(0, -1), '']) {
    writeFileSync(path, typed)
    await expect(readKeyFile(path)).rejects.toThrow(/typed password is refused.*keygen/)
  }
})
