import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { socketCount } from '../support/sockets.js'

/** A session and a lane for each would be more than twice the bound. */
const MODELS = 12

it('two idle daemons of a team need few sockets for the models that both hold, and find each other again', async () => {
  const team = ['--secret-file', teamKey()]
  const first = await startDaemon(scratch(), team)
  const second = await startDaemon(scratch(), [...team, '--peer', first.addrs[0]])
  const daemons = [first, second]
  await eventually(async () => expect((await first.result('peers')).summary.healthy).toBe(2))
  const sockets = () => daemons.map(({ child }) => socketCount(child.process.pid))
  const withNone = sockets()

  const models = []
  for (let seed = 0; seed < MODELS; seed++) {
    const weights = seededBytes(MIB, seed)
    const dirs = daemons.map(() => folderOf({ weights }))
    const [{ root }] = await Promise.all(daemons.map((daemon, index) => daemon.result('add', dirs[index])))
    models.push({ root, dirs, digests: { weights: sha256(weights) } })
  }
  const sessions = async () => (await second.result('status')).models.map((model) => model.sessions)
  await eventually(async () => expect(await sessions()).toEqual(models.map(() => 0)))
  await eventually(() => {
    for (const [index, count] of sockets().entries()) expect(count - withNone[index]).toBeLessThanOrEqual(10)
  })

  for (const [index, daemon] of daemons.entries()) {
    const [{ root, dirs, digests }, out] = [models[index], scratch()]
    writeFileSync(join(dirs[index], 'weights'), seededBytes(MIB, 'changed'))
    await daemon.result('add', root, '-o', out)
    expect(digestsOf(out)).toEqual(digests)
  }
})
