// Every process is real, and each machine reaches the origin through a gateway of its own, which counts and spoils its reads.
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { existsSync, readdirSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { afterAll, describe, expect, it } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { serve } from '../origin/stand-in.js'
import { MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { startS3 } from '../support/s3.js'
import {
  bytesIn,
  closedEndpoint,
  during,
  expectFiles,
  LARGE,
  machineOf,
  modelOf,
  SMALL,
  startHubOrigin,
  startS3Origin,
  teamOf,
} from './origin-fleet.js'

const FILES = modelOf(32)
const BYTES = bytesIn(FILES)
/** Slow enough for the members of a team to meet before one of them has read it all. */
const PACED = { bytesPerSecond: 8 * MIB }
const SHORT = ['--timeout', '3s']

let s3
afterAll(async () => (await s3)?.stop())

const START = {
  Hub: startHubOrigin,
  async S3(files) {
    s3 ??= startS3().then(async (server) => (await server.s5cmd('mb', 's3://public')) && server)
    return startS3Origin(files, await s3)
  },
}

const resultOf = async (child) => (await child.succeeded()).events.findLast(({ event }) => /^(done|added)$/.test(event))
const copiesTo = (machines) => machines.reduce((sum, { gateway }) => sum + gateway.sentBytes, 0) / BYTES

/** Waits for a command on each machine, and checks that all have the files and one root. */
async function expectAllRight(machines, children, files = FILES) {
  const results = await Promise.all(children.map(resultOf))
  for (const { out } of machines) expectFiles(out, files)
  expect(results.map(({ root }) => root)).toEqual(results.map(() => expect.stringMatching(/^bafy/)))
  expect(new Set(results.map(({ root }) => root)).size).toBe(1)
  return results
}

async function expectError(child, code) {
  await child.ended
  expect(child.events.at(-1), child.stderr).toMatchObject({ event: 'error', code })
  expect(child.status).toBeOneOf([1, 2])
  return child.events.at(-1).message
}

/** SeaweedFS keeps no checksums, so the gateway gives those that S3 would. */
function addChecksums({ gateway }) {
  const digestOf = (bytes) => createHash('sha256').update(bytes).digest('base64')
  gateway.headersFor = ({ method, url }) => {
    const bytes = method === 'HEAD' && FILES[url.split('?')[0].split('/').at(-1)]
    return bytes && { 'x-amz-checksum-sha256': digestOf(bytes), 'x-amz-checksum-type': 'FULL_OBJECT' }
  }
}

describe.each(Object.keys(START))('from %s', (kind) => {
  const start = (files = FILES) => START[kind](files)
  const long = it.runIf(IS_LONG)
  const quick = it.runIf(IS_LONG || kind === 'Hub')

  async function loseClaimer(signal) {
    const { members } = await teamOf(await start(), [{ bytesPerSecond: 2 * MIB }, PACED, PACED], SHORT)
    const [victim, ...others] = members
    const lost = victim.add()
    await during(lost, victim.gateway.hasSent(MIB))
    const adds = others.map((member) => member.add())
    await during(adds[0], others[0].gateway.hasSent(2 * MIB))
    victim.daemon.child.process.kill(signal)
    await expectAllRight(others, adds)
    expect(copiesTo(others)).toBeLessThan(1.4)
    return { victim, lost }
  }

  quick('the others read what a killed member had claimed', () => loseClaimer('SIGKILL'))

  long('the others read what a frozen member had claimed, and it catches up from them', async () => {
    const { victim, lost } = await loseClaimer('SIGSTOP')
    victim.daemon.child.process.kill('SIGCONT')
    await expectAllRight([victim], [lost])
    expect(copiesTo([victim])).toBeLessThan(0.6)
  })

  quick('a member that vouches for wrong bytes is banned, and the others end right', async () => {
    const { members } = await teamOf(await start(), [{}, PACED, PACED])
    const [liar, ...honest] = members
    if (kind === 'S3') members.forEach(addChecksums)
    liar.gateway.faults.add('lie')
    const lying = liar.add('--exclude', SMALL, '--exclude', '*.json')
    await during(lying, liar.gateway.holdAt(BYTES / 2))
    const adds = honest.map((member) => member.add())
    await expectAllRight(honest, adds)
    const bannedBy = async ({ daemon }) =>
      (await daemon.result('peers')).peers.flatMap(({ id, state }) => (state === 'banned' ? id : []))
    expect(new Set((await Promise.all(honest.map(bannedBy))).flat())).toEqual(new Set([liar.daemon.peerId]))
    expect(honest.map(({ daemon }) => daemon.child.stderr).join()).toMatch(
      new RegExp(`^(?=.*${liar.daemon.peerId.slice(-6)})(?=.*${LARGE})`, 'm'),
    )
    liar.gateway.release()
    if ((await lying.ended).status === 0) expectFiles(liar.out, { [LARGE]: FILES[LARGE] })
    else await expectError(lying, 'BAD_CHECKSUM')
  })

  long('wrong bytes from the origin itself get no name, and are not kept for the next run', async () => {
    const machine = await machineOf(await start())
    if (kind === 'S3') addChecksums(machine)
    machine.gateway.faults.add('lie')
    expect(await expectError(machine.get(), 'BAD_CHECKSUM')).toMatch(/model-0000[12]-of-00002\.safetensors/)
    expect([LARGE, SMALL].filter((path) => existsSync(join(machine.out, path)))).toEqual([])
    machine.gateway.faults.clear()
    await expectAllRight([machine], [machine.get()])
  })

  quick('a change midway gives one version or an error, and the next run gives the new one', async () => {
    const origin = await start()
    const [machine, next] = [await machineOf(origin), modelOf(32, 'b')]
    const get = machine.get()
    await during(get, machine.gateway.holdAt(BYTES / 3))
    await origin.change(next)
    machine.gateway.cutAll()
    machine.gateway.release()
    // The Hub still serves the commit that the fetch began with, and S3 does not.
    if (kind === 'Hub') await expectAllRight([machine], [get])
    else expect(await expectError(get, 'SOURCE_CHANGED')).toContain(LARGE)
    await expectAllRight([machine], [machine.get('--refresh')], next)
  })

  long('a member that starts after a change does not mix its version with that of the others', async () => {
    const origin = await start()
    const [{ members }, next] = [await teamOf(origin, [{}, {}], SHORT), modelOf(32, 'b')]
    const [before, after] = members
    const add = before.add()
    await during(add, before.gateway.holdAt(BYTES / 3))
    await origin.change(next)
    await expectAllRight([after], [after.add('--refresh')], next)
    before.gateway.cutAll()
    before.gateway.release()
    if ((await add.ended).status === 0) expectFiles(before.out, kind === 'Hub' ? FILES : next)
    else await expectError(add, kind === 'S3' && 'SOURCE_CHANGED')
    await expectAllRight([before], [before.add('--refresh')], next)
  })

  long('an origin that cuts every answer costs no byte twice', async () => {
    const machine = await machineOf(await start())
    machine.gateway.faults.add('cut')
    await expectAllRight([machine], [machine.get()])
    expect(copiesTo([machine])).toBeLessThan(1.1)
  })

  long.each(['stall', 'busy'])('a fetch outlasts a passing fault: %s', async (fault) => {
    const machine = await machineOf(await start(), { bytesPerSecond: 32 * MIB })
    const { gateway } = machine
    const get = machine.get(...SHORT)
    await during(get, gateway.hasSent(BYTES / 4))
    gateway.faults.add(fault)
    if (fault === 'busy') gateway.cutAll()
    await during(get, once(gateway, 'fault'))
    gateway.faults.clear()
    await expectAllRight([machine], [get])
    expect(copiesTo([machine])).toBeLessThan(1.2)
  })

  long.each(['stall', 'busy'])('a lasting fault gives a retryable error, and loses nothing: %s', async (fault) => {
    const machine = await machineOf(await start(), { bytesPerSecond: 32 * MIB })
    const get = machine.get('--timeout', '1s')
    await during(get, machine.gateway.hasSent(0.75 * BYTES))
    machine.gateway.faults.add(fault)
    machine.gateway.cutAll()
    await expectError(get, expect.stringMatching(/^(UNREACHABLE|TIMEOUT)$/))
    machine.gateway.faults.clear()
    await expectAllRight([machine], [machine.get()])
    expect(copiesTo([machine])).toBeLessThan(1.35)
  })

  long.each([1, 3])('an origin that ignores Range costs each of %i machines about one copy', async (count) => {
    const { members } = await teamOf(await start(), Array(count).fill({ bytesPerSecond: 32 * MIB }))
    for (const { gateway } of members) gateway.faults.add('whole')
    await expectAllRight(
      members,
      members.map((member) => member.add()),
    )
    expect(copiesTo(members) / count).toBeLessThan(1.5)
  })

  it.runIf(IS_LONG && kind === 'Hub')('signed addresses that expire are renewed', async () => {
    const origin = await start()
    const machine = await machineOf(origin)
    const get = machine.get()
    for (const share of [0.25, 0.5, 0.75]) {
      await during(get, machine.gateway.holdAt(share * BYTES))
      origin.hub.revokeAddresses()
      machine.gateway.cutAll()
      machine.gateway.release()
    }
    await expectAllRight([machine], [get])
    expect(copiesTo([machine])).toBeLessThan(1.2)
  })

  describe('after kill -9', () => {
    const files = modelOf(96)
    const bytes = bytesIn(files)
    const paced = { bytesPerSecond: 24 * MIB }

    long('get reads few bytes twice', async () => {
      const machine = await machineOf(await start(files), paced)
      const get = machine.get()
      await during(get, machine.gateway.hasSent(0.7 * bytes))
      await get.kill()
      const [{ originBytes }] = await expectAllRight([machine], [machine.get()], files)
      expect(machine.gateway.sentBytes / bytes).toBeLessThan(1.2)
      expect(originBytes / bytes).toBeLessThan(0.5)
    })

    long('nothing is left by a killed get whose next run takes the model from the team', async () => {
      const origin = await start()
      const [{ members, flags }, machine] = [await teamOf(origin, [{}]), await machineOf(origin)]
      const get = machine.get()
      await during(get, machine.gateway.holdAt(BYTES / 2))
      await get.kill()
      await resultOf(members[0].add())
      const [{ originBytes }] = await expectAllRight([machine], [machine.get(...flags)])
      expect(originBytes).toBe(0)
      const left = machine.folders.flatMap((dir) => readdirSync(dir, { recursive: true }))
      expect(left.filter((path) => /\.incomplete|parts\/|lock-/.test(path))).toEqual([])
    })

    long('a daemon resumes unasked, and reads few bytes twice', async () => {
      const machine = await machineOf(await start(files), paced)
      await machine.startDaemon()
      await during(machine.add(), machine.gateway.hasSent(0.7 * bytes))
      await machine.daemon.child.kill()
      const daemon = await machine.startDaemon()
      await eventually(async () => expect((await daemon.result('status')).models).toMatchObject([{ state: 'held' }]))
      expectFiles(machine.out, files)
      expect(machine.gateway.sentBytes / bytes).toBeLessThan(1.2)
    })
  })

  long.each(['refused', 'silent'])(
    'a member whose route is %s starts with the others, and ends right',
    async (route) => {
      const endpoint = route === 'refused' ? await closedEndpoint() : await serve(() => {})
      const { members } = await teamOf(await start(), [{ endpoint }, PACED, PACED])
      const adds = members.map((member) => member.add())
      const [{ originBytes }] = await expectAllRight(members, adds)
      expect(originBytes).toBe(0)
      expect(copiesTo(members)).toBeLessThan(1.4)
    },
  )

  long('a member with no route gets a clear error when its only source dies', async () => {
    const origin = await start()
    const { members, flags } = await teamOf(origin, [{}], SHORT)
    const [source, cutOff] = [members[0], await machineOf(origin, { endpoint: await closedEndpoint() })]
    await during(source.add(), source.gateway.holdAt(BYTES / 2))
    const get = cutOff.get(...flags)
    await get.event('progress', ({ doneBytes }) => doneBytes > MIB)
    await source.daemon.child.kill()
    await expectError(get, expect.stringMatching(/^(UNREACHABLE|TIMEOUT)$/))
  })

  long('members with different picks share the files that they have in common', async () => {
    const { members } = await teamOf(await start(), [PACED, PACED])
    const [all, some] = members
    await Promise.all([all.add(), some.add('--include', LARGE)].map(resultOf))
    expectFiles(all.out, FILES)
    expectFiles(some.out, { [LARGE]: FILES[LARGE] })
    expect(copiesTo(members)).toBeLessThan(1.4)
  })

  long('gets that know only an idle daemon share one download', async () => {
    const origin = await start()
    const { members, flags } = await teamOf(origin, [{}])
    const machines = await Promise.all([1, 2, 3].map(() => machineOf(origin, { bytesPerSecond: 2 * MIB })))
    const results = await expectAllRight(
      machines,
      machines.map((machine) => machine.get(...flags)),
    )
    expect(copiesTo(members)).toBe(0)
    expect(copiesTo(machines)).toBeLessThan(1.5)
    expect(results.reduce((sum, { originBytes }) => sum + originBytes, 0) / BYTES).toBeCloseTo(copiesTo(machines), 0)
  })

  long("a key does not replace the folder's own records", async () => {
    const files = { 'config.json': FILES['config.json'] }
    const machine = await machineOf(await start({ ...files, placeholder: Buffer.from('x') }))
    machine.gateway.editListing = (text) => text.replaceAll('placeholder', '.tensorswap/state.json')
    // S3 leaves it out, since a bucket may hold an upload of a fetched folder.
    if (kind === 'S3') await expectAllRight([machine], [machine.get()], files)
    else await expectError(machine.get(), 'BAD_PATH')
    expect(machine.gateway.sentBytes).toBe(kind === 'S3' ? bytesIn(files) : 0)
  })

  long.each(['../escaped', 'sub/../../escaped', '/escaped'])('the key %s is refused', async (key) => {
    const machine = await machineOf(await start({ 'config.json': FILES['config.json'], placeholder: Buffer.from('x') }))
    machine.gateway.editListing = (text) => text.replaceAll('placeholder', key)
    await expectError(machine.get(), 'BAD_PATH')
    expect(readdirSync(dirname(machine.out), { recursive: true }).filter((path) => path.includes('escaped'))).toEqual(
      [],
    )
  })
})
