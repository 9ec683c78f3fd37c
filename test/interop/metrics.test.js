import { expect, it } from 'vitest'
import { HTTP, seriesOf, startDaemon, total } from '../daemon/start-daemon.js'
import { Child } from '../support/child.js'
import { MIB } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'
import { PROMTOOL } from '../support/tools.js'

const check = (input) => new Child([PROMTOOL, 'check', 'metrics'], { input }).ended

it('passes promtool in mid-fetch and after rm, and names no model, path or peer', async () => {
  const daemon = await startDaemon(scratch(), HTTP)
  const source = await ScriptedPeer.start({ 'weights.bin': seededBytes(6 * MIB, 1) }, { allowance: 2 })
  await daemon.command('add', source.ticket).event('progress', ({ doneBytes }) => doneBytes === 2 * MIB)
  const fetching = await daemon.scrape()
  await daemon.result('rm', `${source.root}`)
  const removed = await daemon.scrape()

  expect([fetching, removed].map((text) => total(seriesOf(text), /^wants/))).toEqual([4, 0])
  for (const text of [fetching, removed]) {
    expect(await check(text)).toMatchObject({ status: 0, stdout: '', stderr: '' })
    for (const secret of [`${source.root}`, source.host.id, daemon.home]) expect(text).not.toContain(secret)
  }
  expect((await check(removed.replaceAll('sent_bytes_total', 'sent_bytes'))).status).not.toBe(0)
})
