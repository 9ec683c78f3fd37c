import { once } from 'node:events'
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { describe, expect, it, onTestFinished } from 'vitest'
import { parseTicket } from '../../dist/session/ticket.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { cli, cliGet, cliShare } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

describe('share and get', () => {
  it.each([
    ['lanes', [], {}, 'lane'],
    ['--no-lanes', ['--no-lanes'], {}, 'stream'],
    ['TENSORSWAP_NATIVE=0', [], { TENSORSWAP_NATIVE: '0' }, 'lane'],
  ])('move an awkward folder with %s, and the copy shares under the same root', async (_, flags, env, transport) => {
    const [source, out] = [folderOf(awkwardModel()), scratch()]
    const { ticket, root, bytes, addrs, child } = await cliShare(source, flags, { env })
    expect(addrs).toEqual([expect.stringMatching(/^\/ip4\/127.0.0.1\/tcp\/\d+\/p2p\/12D3/)])
    const done = await cliGet(ticket, out, flags, { env })
    expect(done).toMatchObject({ root, bytes, reusedBytes: 0, transport, seconds: expect.any(Number) })
    if (env.TENSORSWAP_NATIVE) expect(done.stderr).toMatch(/without the addon: TENSORSWAP_NATIVE=0/)
    expect(digestsOf(out)).toEqual(digestsOf(source))
    expect((await cliShare(out, flags, { env })).root).toBe(root)
    expect((await child.kill('SIGINT')).status).toBe(0)
  })

  it('say once that the other side has no lanes', async () => {
    const { ticket } = await cliShare(folderOf(awkwardModel()), [], { env: { TENSORSWAP_NO_LANES: '1' } })
    const { stderr, transport } = await cliGet(ticket, scratch())
    expect([transport, stderr.match(/no lane to/g)]).toEqual(['stream', ['no lane to']])
  })

  it('print the result alone, and pass a ticket by file and by standard input', async () => {
    const [source, file, out] = [
      folderOf({ 'a.json': '1', 'b.bin': '2', 'c/d.json': '3' }),
      join(scratch(), 'ticket'),
      scratch(),
    ]
    const sharer = cli(['share', source, '--ticket-file', file])
    const ticket = await sharer.until(({ stdout }) => stdout)
    expect(ticket).toMatch(/^tswap1[a-z2-7]+\n$/)
    expect([readFileSync(file, 'utf8'), statSync(file).mode & 0o777]).toEqual([ticket, 0o600])
    const get = await cli(['get', `@${file}`, '-o', out, '--include', '*.json', '--exclude', 'c/']).succeeded()
    expect([get.stdout, Object.keys(digestsOf(out))]).toEqual([`${out}\n`, ['a.json']])
    await cli(['get', '-', '-o', out], { input: ticket }).succeeded()
    expect(digestsOf(out)).toEqual(digestsOf(source))
  })

  it('keep an old ticket good across a restart, until --new-secret', async () => {
    const [source, home] = [folderOf({ a: '1' }), ['--home', scratch()]]
    const first = await cliShare(source, home)
    await first.child.kill()
    const second = await cliShare(source, home)
    expect(parseTicket(second.ticket).peers[0].id).toBe(parseTicket(first.ticket).peers[0].id)
    await cliGet(first.ticket, scratch(), ['--peer', second.addrs[0]])
    await second.child.kill()
    const third = await cliShare(source, [...home, '--new-secret'])
    const refused = await cli(['get', second.ticket, '-o', scratch(), '--peer', third.addrs[0], '--wait', '3s']).ended
    expect([refused.status, refused.stderr]).toEqual([1, expect.stringMatching(/different secret.*\[REFUSED\]/)])
  })

  it('refuse a port that the user named and is taken', async () => {
    const server = createServer().listen(0, '127.0.0.1')
    await once(server, 'listening')
    onTestFinished(() => server.close())
    const { port } = server.address()
    for (const flags of [
      ['--listen', `127.0.0.1:${port}`],
      ['--lane-port', `${port}`],
    ]) {
      const { status, stderr } = await cli(['share', folderOf({ a: '1' }), ...flags]).ended
      expect([status, stderr]).toEqual([1, expect.stringContaining(`${port}: the port is taken`)])
    }
  })
})

describe('an interrupted get', () => {
  const FILES = { 'weights.bin': seededBytes(19 * MIB, 1) }
  const DIGESTS = { 'weights.bin': sha256(FILES['weights.bin']) }

  async function stalledAt42Percent() {
    const [source, out] = [await ScriptedPeer.start(FILES, { allowance: 8 }), scratch()]
    const get = cli(['get', source.ticket, '-o', out, '--json'])
    await get.event('progress', ({ doneBytes, totalBytes }) => doneBytes === 8 * MIB && totalBytes === 19 * MIB)
    return { source, out, get }
  }

  it.each([
    ['SIGKILL', 'SIGKILL'],
    ['SIGINT', 130],
    ['SIGTERM', 143],
  ])('by %s fetches only the rest, and leaves nothing stray', async (signal, status) => {
    const { source, out, get } = await stalledAt42Percent()
    expect([(await get.kill(signal)).status, digestsOf(out)]).toEqual([status, {}])
    expect((await cli(['verify', out]).ended).stderr).toMatch(/has not finished/)
    source.held.clear()
    source.allow()
    expect(await cliGet(source.ticket, out)).toMatchObject({ wireBytes: 11 * MIB, reusedBytes: 8 * MIB })
    expect(digestsOf(out)).toEqual(DIGESTS)
    expect(readdirSync(join(out, '.tensorswap')).sort()).toEqual([`${source.root}.car`, 'state.json'])
  })

  it('trusts the hashes of what is on disk, and nothing else', async () => {
    const { source, out, get } = await stalledAt42Percent()
    await get.kill()
    const part = join(out, '.tensorswap/parts', readdirSync(join(out, '.tensorswap/parts'))[0])
    flipByte(part, 2 * MIB)
    writeFileSync(part, Buffer.alloc(20 * MIB), { flag: 'a' })
    source.held.clear()
    source.allow()
    expect([(await cliGet(source.ticket, out)).wireBytes, digestsOf(out)]).toEqual([12 * MIB, DIGESTS])
  })

  it.each(['finishes', 'is killed'])(
    'is waited for by a second into the same folder, which ends right when the first %s',
    async (fate) => {
      const { source, out, get } = await stalledAt42Percent()
      const other = await ScriptedPeer.start(FILES)
      const second = cli(['get', other.ticket, '-o', out, '--json'])
      await second.event('warning', ({ message }) => message.includes(`waiting for process ${get.process.pid}`))
      if (fate === 'is killed') await get.kill()
      else {
        source.allow()
        await get.succeeded()
      }
      await second.succeeded()
      expect([second.events.at(-1).wireBytes, digestsOf(out)]).toEqual([fate === 'finishes' ? 0 : 11 * MIB, DIGESTS])
    },
  )

  it('by a write that fails names the file and the cause, and resumes', async () => {
    const [{ ticket }, out] = [await cliShare(folderOf(FILES)), scratch()]
    const limited = await cli(['get', ticket, '-o', out], {
      prefix: ['bash', '--norc', '-c', 'ulimit -f 10240; exec "$@"', '-'],
    }).ended
    expect([limited.status, limited.stderr]).toEqual([
      1,
      expect.stringMatching(/cannot write .*weights.bin: .*\[DISK_FULL\]/),
    ])
    expect((await cliGet(ticket, out)).reusedBytes).toBeGreaterThan(0)
    expect(digestsOf(out)).toEqual(DIGESTS)
  })

  it('needs no peer and no home once the folder is whole', async () => {
    const [{ ticket, child }, out] = [await cliShare(folderOf(FILES)), scratch()]
    const home = ['--home', join(folderOf({ file: '' }), 'file/home')]
    await cliGet(ticket, out, home)
    await child.kill()
    expect((await cliGet(ticket, out, home)).wireBytes).toBe(0)
  })
})

it('get --base copies from an older version, and leaves it be', async () => {
  const kept = seededBytes(3 * MIB, 'kept')
  const [base, source, out] = [folderOf({ old: kept }), folderOf({ moved: kept, added: 'new' }), scratch()]
  const { wireBytes, reusedBytes } = await cliGet((await cliShare(source)).ticket, out, ['--base', base])
  expect([wireBytes, reusedBytes, digestsOf(out), Object.keys(digestsOf(base))]).toEqual([
    3,
    3 * MIB,
    digestsOf(source),
    ['old'],
  ])
})
