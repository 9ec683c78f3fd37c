// What real processes print: names stay text, and no secret is in it.
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { requestAdmission } from '../../dist/session/admission.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { parseChannelTicket, parseTicket } from '../../dist/session/ticket.js'
import { readKeyFile } from '../../dist/store/home/key-file.js'
import { eventually, HTTP, startDaemon } from '../daemon/start-daemon.js'
import { startMirror } from '../mirror/start-mirror.js'
import { NAME, serve, startHub } from '../origin/stand-in.js'
import { flipByte, folderOf, tensorFile } from '../support/folders.js'
import { HOSTILE, RAW_MARK } from '../support/hostile.js'
import { AnyMessage } from '../support/messages.js'
import { cli, cliShare, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { dial, ScriptedPeer, startHost } from '../support/scripted-peer.js'

const WEIGHTS = `${HOSTILE}.safetensors`
const FILES = { [WEIGHTS]: tensorFile({ [`${HOSTILE}\\`]: 64 }, { [HOSTILE]: HOSTILE }) }
const printed = ({ stdout, stderr }) => stdout + stderr

function expectText(text) {
  expect(text).not.toMatch(RAW_MARK)
  expect(text).toContain('\\u202e')
}

/** Every way in which a program might print these bytes. */
function expectNone(text, secrets) {
  const flat = text.replace(/[\s,]/g, '')
  for (const secret of secrets) {
    const bytes = typeof secret === 'string' ? undefined : Buffer.from(secret).subarray(0, 12)
    const spellings = bytes ? [bytes.toString('hex'), bytes.toString('base64'), bytes.join('')] : [secret]
    for (const spelling of spellings) expect(flat).not.toContain(spelling)
  }
}

it("a model's names stay text in ls, verify and a failed get, and whole in JSON", async () => {
  const [{ ticket }, dir] = [await cliShare(folderOf(FILES)), scratch()]
  await cli(['get', ticket, '-o', dir]).succeeded()
  flipByte(join(dir, WEIGHTS), -1)
  const liar = await ScriptedPeer.start(FILES, { tamper: (bytes) => Buffer.from(bytes).reverse() })
  const commands = [
    ['ls', dir, '--tensors'],
    ['verify', dir],
    ['get', liar.ticket, '-o', scratch()],
    ['ls', ticket, '--json'],
  ]
  const children = await Promise.all(commands.map((args) => cli(args).ended))
  for (const child of children) expectText(printed(child))
  expect(
    children
      .at(-1)
      .stdout.split('\n', 2)
      .map((line) => JSON.parse(line).path),
  ).toContain(WEIGHTS)
})

it("a peer's reason for leaving stays text", async () => {
  const source = await ScriptedPeer.start({ a: 'a' }, { entries: [] })
  const leave = () => source.sessions.map((stream) => stream.send(AnyMessage, { goodbye: { reason: HOSTILE } }))
  source.sessions.push = (stream) => Array.prototype.push.call(source.sessions, stream) && leave()
  expectText(printed(await cli(['doctor', source.ticket, '--wait', '2s']).ended))
})

it("names stay text in the mirror's headers and JSON", async () => {
  const { hubUrl, resolve } = await startMirror(FILES)
  const missing = await resolve(encodeURIComponent(`${HOSTILE}!`))
  expect([missing.status, missing.headers.get('forged')]).toEqual([404, null])
  expect(missing.headers.get('x-error-message')).toMatch(/^a%1B\[2J%0D%0A[ -~]+$/)
  expectText(await missing.text())
  expectText(await (await fetch(`${hubUrl}/api/models/acme/tiny/tree/main`)).text())
})

it("a daemon and its clients show a member's names as text, and no secret even with libp2p's logs on", async () => {
  const [secretFile, env] = [teamKey(), { DEBUG: '*,*:trace' }]
  const daemon = await startDaemon(undefined, ['--secret-file', secretFile, ...HTTP], { env })
  const source = join(folderOf({ [`${HOSTILE}/${WEIGHTS}`]: FILES[WEIGHTS] }), HOSTILE)
  const { ticket } = await daemon.result('add', source)
  const channel = await daemon.result('publish', 'c', source, '--metadata', `k=${HOSTILE}`)
  const [key, members] = [await readKeyFile(secretFile), Buffer.from('members')]
  const admitter = { keys: [deriveKey(deriveKey(key, 'team', members), 'proof', members)] }
  const { stream } = await requestAdmission(
    await dial(await startHost(), parseTicket(ticket).peers[0].addresses[0]),
    admitter,
  )
  stream.send(AnyMessage, { place: { zone: HOSTILE } })
  stream.send(AnyMessage, { capabilities: { fastPaths: [HOSTILE], gpus: [{ vendor: HOSTILE, model: HOSTILE }] } })
  await eventually(async () => expectText(printed(await daemon.command('peers').ended)))

  const out = scratch()
  const [status, peers, refused, ...fetchers] = await Promise.all([
    daemon.text('status'),
    daemon.text('peers'),
    daemon.command('publish', ticket, source).ended,
    cli(['get', ticket, '-o', scratch(), '--secret-file', secretFile], { env }).succeeded(),
    cli(['follow', channel.ticket, '-o', out, '--once', '--exec', 'echo'], { env }).succeeded(),
  ])
  for (const child of [status, peers]) expectText(printed(child))
  expect(fetchers[1].stderr).toMatch(new RegExp(`^${out}/[\\w/-]+ 1$`, 'm'))
  const metrics = await daemon.scrape()
  expect(metrics).not.toMatch(/forged|title/)
  const everything = [daemon.child, status, peers, refused, ...fetchers].map(printed).join() + metrics
  expect([everything.includes('libp2p:'), RAW_MARK.test(everything)]).toEqual([true, false])
  const secrets = [key, parseTicket(ticket).secret, parseChannelTicket(channel.ticket).secret]
  expectNone(everything, [...secrets, ticket.slice(10, 40), channel.ticket.slice(10, 40)])
})

it('a secret that is mistyped, or given in the wrong place, is not repeated', async () => {
  const { ticket } = await ScriptedPeer.start({ a: 'a' })
  const [key, cwd] = [readFileSync(teamKey(), 'utf8').trim(), scratch()]
  const etcd = (await serve((_, response) => response.writeHead(500).end())).replace('//', '//root:hunter2@')
  const commands = [
    [ticket],
    ['get', `--${ticket}`, '-o', 'out'],
    ['get', 'out', '-o', ticket],
    ['get', `@${ticket}`, '-o', 'out'],
    ['share', `x${ticket.slice(4)}`],
    ['verify', ticket.toUpperCase(), '--json'],
    ['doctor', '--secret-file', key],
    ['doctor', '--peer', etcd],
    ['group', '--etcd', etcd],
  ]
  for (const args of commands) {
    const child = await cli(args, { cwd }).ended
    expect([args[0].length, child.status > 0, child.stderr]).toEqual([
      args[0].length,
      true,
      expect.stringMatching(/^error: /),
    ])
    expectNone(printed(child).toLowerCase(), [ticket.slice(10, 40), key.slice(10, 40), 'hunter2'])
  }
  expect(readdirSync(cwd)).toEqual([])
})

it("the Hub's token, a signed URL and the Hub's own words are not repeated", async () => {
  const token = `hf_${'t0k'.repeat(12)}`
  const cdn = await serve((request, response) => response.writeHead(403).end(`${HOSTILE} ${request.url}`))
  const { url } = await startHub({ 'a.bin': 'a' }, (request, response) => {
    if (request.url.includes('/resolve/')) return response.writeHead(302, { location: `${cdn}/a?sig=s1gned` }).end()
  })
  const env = {
    HF_ENDPOINT: url,
    HF_HOME: scratch(),
    HF_HUB_CACHE: scratch(),
    HF_HUB_OFFLINE: '',
    HF_TOKEN: token,
    DEBUG: '*',
  }
  const text = printed(await cli(['get', NAME, '-o', scratch()], { env }).ended)
  expect([text.includes('the Hub answers 403'), RAW_MARK.test(text)]).toEqual([true, false])
  expectNone(text, ['t0kt0k', 's1gned'])
})
