import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, test, vi } from 'vitest'
import { startDaemon } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, folderOf, MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { smallDisk } from '../support/mounts.js'
import { startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { layeredTensors, writeWeights } from '../support/weights.js'

const channelIn = (home) => join(home, 'channels', readdirSync(join(home, 'channels'))[0])
const copiesIn = (home) => readdirSync(join(channelIn(home), 'versions'))

test('a version that does not fit changes nothing, and spare files take no room from one that does', async () => {
  const { path: home } = smallDisk(14)
  const publisher = await startPeer({ home })
  for (const step of [1, 2, 3]) await publisher.publish('policy', checkpoint(step, 4 * MIB))
  const renamed = (step, bytes) =>
    folderOf({ 'a.safetensors': readFileSync(join(checkpoint(step, bytes), 'model.safetensors')) })
  const { ticket, version } = await publisher.publish('policy', renamed(4, 4 * MIB))
  await expect(publisher.publish('policy', renamed(5, 7 * MIB))).rejects.toMatchObject({ code: 'DISK_FULL' })
  expect([version, copiesIn(home).length, existsSync(join(channelIn(home), 'spare'))]).toEqual([4, 2, false])
  const { path } = await reach((await startPeer()).follow(ticket), 4)
  expect(digestsOf(path)).toEqual(digestsOf(renamed(4, 4 * MIB)))
  expect((await publisher.publish('policy', checkpoint(5))).version).toBe(5)
})

test.runIf(IS_LONG).for(['1', '0'])(
  'a daemon that is killed in a publish serves only what was published, with TENSORSWAP_NATIVE=%s',
  async (native) => {
    const [home, sources] = [scratch(), [1, 2, 3].map((step) => checkpoint(step, 24 * MIB))]
    const start = () => startDaemon(home, [], { env: { TENSORSWAP_NATIVE: native } })
    const peer = await startPeer()
    const roots = await Promise.all(sources.map(async (source) => (await peer.share(source)).root))
    let [daemon, highest] = [await start(), 0]
    for (const delayMs of [0, 15, 60]) {
      let ticket
      for (const index of [0, 1]) {
        const published = await daemon.result('publish', 'policy', sources[index], '--keep', '1')
        expect([published.root, published.version > highest]).toEqual([roots[index], true])
        ;[highest, ticket] = [published.version, published.ticket]
      }
      const [before, killed] = [copiesIn(home), daemon.command('publish', 'policy', sources[2])]
      await vi.waitUntil(() => copiesIn(home).some((name) => !before.includes(name)), { interval: 1, timeout: 45_000 })
      await sleep(delayMs)
      await Promise.all([daemon.child.kill(), killed.ended])

      daemon = await start()
      const reader = await startPeer({ peers: daemon.addrs })
      const { version, path } = await reach(reader.follow(ticket), highest)
      expect(digestsOf(path)).toEqual(digestsOf(sources[version > highest ? 2 : 1]))
      highest = version
      await reader.stop()
    }
  },
)

test.runIf(IS_LONG)(
  "a step that changes every element does not grow the publisher's memory with the model",
  async () => {
    const [daemon, source, bytes] = [await startDaemon(), scratch(), 256 * MIB]
    const peakBytes = () =>
      1024 * Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${daemon.child.process.pid}/status`, 'utf8'))[1])
    const publish = (seed) => {
      writeWeights(join(source, 'model.safetensors'), layeredTensors(bytes), seed)
      return daemon.result('publish', 'policy', source)
    }
    const follower = (await startPeer()).follow((await publish(1)).ticket)
    await reach(follower, 1)
    const before = peakBytes()
    await publish(2)
    expect(digestsOf((await reach(follower, 2)).path)).toEqual(digestsOf(source))
    expect(peakBytes() - before).toBeLessThan(bytes / 4)
  },
)
