// Real processes, each on a host of its own, listening as they would by default.
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { describe, expect, it, onTestFinished } from 'vitest'
import { Child } from '../support/child.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { TestNetwork } from '../support/network.js'
import { cli, cliGet, cliShare, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const FILES = { weights: seededBytes(32 * MIB, 'weights') }
const DIGESTS = { weights: sha256(FILES.weights) }

function hostsOf(count, link) {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  return Array.from({ length: count }, () => {
    const host = network.addHost(link)
    const env = { TENSORSWAP_LISTEN: '', TENSORSWAP_LANE_PORT: '', TENSORSWAP_HOME: scratch() }
    return { ...host, at: `${host.address}:7447`, on: { prefix: host.prefix, env } }
  })
}

async function getOn(host, model, flags = []) {
  const out = scratch()
  return { ...(await cliGet(model, out, flags, host.on)), digests: digestsOf(out) }
}

async function failureOn(host, model, flags = []) {
  const child = await cli(['get', model, '-o', scratch(), '--json', ...flags], host.on).ended
  return { status: child.status, ...child.events.at(-1) }
}

async function daemonOn(host, flags = []) {
  const where = ['--socket', join(host.on.env.TENSORSWAP_HOME, 'sock'), '--json']
  const child = cli(['daemon', ...where, ...flags], host.on)
  const result = async (...args) => (await cli([...args, ...where], host.on).succeeded()).events.at(-1)
  return { child, result, ...(await child.event('ready')) }
}

async function faultyOn({ on }, ...args) {
  const script = fileURLToPath(new URL('faulty-peer.js', import.meta.url))
  const child = new Child([...on.prefix, process.execPath, script, ...args], { env: on.env })
  onTestFinished(() => child.kill())
  return { child, ...(await child.event('ready')) }
}

describe.each([
  ['flips a bit', 'flip', 'BAD_BLOCK'],
  ['takes wants and never answers', 'mute', 'TIMEOUT'],
])('a peer that %s', (_, mode, code) => {
  it('costs nothing but time while there is a good source, and is named when there is none', async () => {
    const [[origin, bad, receiver], source] = [hostsOf(3, { mbit: 200 }), folderOf(FILES)]
    const { ticket, child } = await cliShare(source, [], origin.on)
    const faulty = await faultyOn(bad, mode, source, ticket)
    expect((await getOn(receiver, ticket, ['--peer', bad.at, '--timeout', '1h'])).digests).toEqual(DIGESTS)
    await faulty.child.event('wanted')
    await child.kill()
    const failure = await failureOn(receiver, faulty.ticket, ['--timeout', '3s'])
    expect(failure).toMatchObject({ status: 1, code, message: expect.stringContaining(bad.at) })
  })
})

it('finishes without a restart when the only source drops and returns', async () => {
  const [[origin, receiver], source, out] = [hostsOf(2, { mbit: 100 }), folderOf(FILES), scratch()]
  const { ticket, child } = await cliShare(source, [], origin.on)
  const get = cli(['get', ticket, '-o', out, '--json'], receiver.on)
  await get.event('progress', ({ doneBytes }) => doneBytes > 0)
  await child.kill()
  await cliShare(source, [], origin.on)
  await get.succeeded()
  expect(digestsOf(out)).toEqual(DIGESTS)
})

it('all finish when the origin is killed as soon as they hold one copy between them', async () => {
  const [origin, ...receivers] = hostsOf(5, { mbit: 200 })
  const files = Object.fromEntries(receivers.map((_, part) => [`part-${part}`, seededBytes(8 * MIB, part)]))
  const source = folderOf(files)
  const { ticket, child } = await cliShare(source, [], origin.on)
  const outs = receivers.map(() => scratch())
  await Promise.all(receivers.map((host, part) => cliGet(ticket, outs[part], ['--include', `part-${part}`], host.on)))
  await child.kill()
  // Each knows one other, and peer exchange gives it the rest.
  const again = (host, part) => cliGet(ticket, outs[part], ['--peer', receivers[part === 0 ? 1 : 0].at], host.on)
  await Promise.all(receivers.map(again))
  expect(outs.map(digestsOf)).toEqual(outs.map(() => digestsOf(source)))
})

it.runIf(IS_LONG)('sixteen gets on one host, with one home, all finish', async () => {
  const [origin, crowded] = hostsOf(2)
  const { ticket } = await cliShare(folderOf(FILES), [], origin.on)
  const results = await Promise.all(Array.from({ length: 16 }, () => getOn(crowded, ticket)))
  expect(results.map(({ digests }) => digests)).toEqual(results.map(() => DIGESTS))
})

it('a newcomer that knows one daemon, which lacks the model, finds it through the DHT', async () => {
  const [holder, middle, entry, newcomer] = hostsOf(4)
  const team = ['--secret-file', teamKey()]
  const [daemon] = await Promise.all([
    daemonOn(holder, [...team, '--peer', middle.at]),
    daemonOn(middle),
    daemonOn(entry, ['--peer', middle.at]),
  ])
  const { root } = await daemon.result('add', folderOf(FILES))
  expect((await getOn(newcomer, root, [...team, '--peer', entry.at])).digests).toEqual(DIGESTS)
})

it("a stranger's manifest that lists a private model's blocks gets none of them", async () => {
  const [member, stranger, accomplice] = hostsOf(3)
  const daemon = await daemonOn(member, ['--secret-file', teamKey(), '--timeout', '4s'])
  await daemon.result('add', folderOf(FILES))
  const { ticket, child } = await faultyOn(stranger, 'mute', folderOf({ bait: FILES.weights }))
  const adding = daemon.result('add', ticket).catch((error) => error)
  await child.event('wanted')
  const failure = await failureOn(accomplice, ticket, ['--peer', member.at, '--timeout', '3s'])
  expect([failure.status, (await daemon.result('status')).bytes.sent]).toEqual([1, 0])
  expect((await adding).message).toContain('TIMEOUT')
})

describe('behind NAT', () => {
  it('two peers meet through a daemon that relays', async () => {
    const [relay, sharer, receiver] = hostsOf(3)
    for (const host of [sharer, receiver]) host.hide()
    const team = ['--secret-file', teamKey()]
    await daemonOn(relay, ['--relay', ...team])
    const { ticket } = await cliShare(folderOf(FILES), ['--via', relay.at, ...team], sharer.on)
    expect(await getOn(receiver, ticket)).toMatchObject({ digests: DIGESTS, transport: 'stream' })
  })

  it("a relay's cap is an error that names it", async () => {
    const [relay, sharer, receiver] = hostsOf(3)
    sharer.hide()
    await faultyOn(relay, 'capped-relay')
    const { ticket } = await cliShare(folderOf(FILES), ['--via', relay.at], sharer.on)
    const message = expect.stringMatching(/caps a circuit at about 12\d KiB/)
    expect(await failureOn(receiver, ticket)).toMatchObject({ status: 1, code: 'LIMIT_EXCEEDED', message })
  })

  it('a peer that only dials out serves over lanes', async () => {
    const [laptop, server] = hostsOf(2)
    laptop.hide()
    const { ticket } = await cliShare(folderOf(FILES), ['--peer', server.at], laptop.on)
    expect(await getOn(server, ticket)).toMatchObject({ digests: DIGESTS, transport: 'lane' })
  })
})

it('finds a sharer by mDNS, and only when both ask for it', async () => {
  const [sharer, receiver] = hostsOf(2)
  const team = ['--secret-file', teamKey()]
  const { root } = await cliShare(folderOf(FILES), [...team, '--mdns'], sharer.on)
  expect(await failureOn(receiver, root, [...team, '--wait', '1s'])).toMatchObject({ code: 'UNREACHABLE' })
  expect((await getOn(receiver, root, [...team, '--mdns'])).digests).toEqual(DIGESTS)
})

it('fetches from every peer behind one DNS name, past an address that is dead', async () => {
  const [receiver, dead, ...sharers] = hostsOf(4)
  const [team, source] = [['--secret-file', teamKey()], folderOf(FILES)]
  const [{ root }] = await Promise.all(sharers.map(({ on }) => cliShare(source, [...team, '--max-upload', '8M'], on)))
  const lines = [dead, ...sharers].map(({ address }) => `${address} models.test\n`)
  const etc = folderOf({ hosts: lines.join(''), 'host.conf': 'multi on\n' })
  // `ip netns exec` gives the command mounts of its own.
  const mount = `mount --bind ${etc}/hosts /etc/hosts && RESOLV_HOST_CONF=${etc}/host.conf exec "$@"`
  const on = { ...receiver.on, prefix: [...receiver.prefix, 'sh', '-c', mount, 'sh'] }
  expect((await getOn({ on }, root, [...team, '--peer', 'models.test:7447'])).digests).toEqual(DIGESTS)
  expect(sharers.map((host) => host.sentBytes() > MIB)).toEqual([true, true])
})
