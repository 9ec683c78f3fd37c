// Real processes under `ulimit -v`, on this Node and on Node 24.
import { join } from 'node:path'
import { describe, expect, it, onTestFinished } from 'vitest'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { Child, TENSORSWAP } from '../support/child.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { NODE_24 } from '../support/tools.js'

const FILES = { weights: seededBytes(3 * MIB, 'weights') }
const LIBRARY = new URL('../../dist/index.js', import.meta.url)

const TWO_WORKERS = `
  const { createPeer } = await import('${LIBRARY}')
  const options = { home: process.env.TENSORSWAP_HOME, listen: ['127.0.0.1:0'], lanePort: 0 }
  const peers = [await createPeer(options), await createPeer(options)]
  const { ticket } = await peers[0].createGroup({ minWorkers: 2 })
  const groups = await Promise.all(peers.map((peer) => peer.joinGroup(ticket)))
  const sums = await Promise.all(groups.map((group, n) => group.allReduce({ a: Float32Array.of(n + 1) }, { op: 'sum' })))
  console.log(sums.map(({ tensors }) => tensors.a[0]).join())
  await Promise.all(peers.map((peer) => peer.stop()))
`

describe.runIf(process.platform === 'linux').each([
  ['this Node', process.execPath],
  ['Node 24', NODE_24],
])('with the address space capped, on %s', (_, node) => {
  function start(capMib, args, env = {}) {
    const defaults = { TENSORSWAP_HOME: scratch(), TENSORSWAP_LISTEN: '127.0.0.1:0', TENSORSWAP_LANE_PORT: '0' }
    const capped = ['bash', '--norc', '-c', `ulimit -c 0 -v ${capMib * 1024} && exec "$@"`, 'bash', node]
    const child = new Child([...capped, ...args], { env: { ...defaults, ...env } })
    onTestFinished(() => child.kill())
    return child
  }
  const command = (capMib, args, env) => start(capMib, [TENSORSWAP[1], ...args], env)

  it('a model goes from share, through a daemon, to get', async () => {
    const { ticket } = await command(8192, ['share', folderOf(FILES), '--json']).event('sharing')
    const env = { TENSORSWAP_SOCKET: join(scratch(), 'sock') }
    await command(8192, ['daemon', '--json', '--http', '127.0.0.1:0'], env).event('ready')
    const added = await (await command(8192, ['add', ticket, '--json'], env).succeeded()).event('added')
    const out = scratch()
    await command(8192, ['get', added.ticket, '-o', out]).succeeded()
    expect(digestsOf(out)).toEqual({ weights: sha256(FILES.weights) })
  })

  it('a model comes from the Hub', async () => {
    const out = scratch()
    await command(8192, ['get', NAME, '-o', out], hubVariables((await startHub(FILES)).url)).succeeded()
    expect(digestsOf(out)).toEqual({ weights: sha256(FILES.weights) })
  })

  it('a program that imports the library trains in a group', async () => {
    expect((await start(8192, ['--input-type=module', '-e', TWO_WORKERS]).succeeded()).stdout).toBe('3,3\n')
  })

  it('a cap that is too low is named, with one that is enough', async () => {
    const args = ['share', folderOf(FILES), '--json']
    const { status, events } = await command(1792, args).ended
    expect([status, events.at(-1).code]).toEqual([1, 'LIMIT_EXCEEDED'])
    const [, enoughGib] = /ulimit -v caps the address space at 1,792 MiB.* raise the cap to (\d+) GiB/.exec(
      events.at(-1).message,
    )
    await command(enoughGib * 1024, args).event('sharing')
  })
})
