import { deepStrictEqual } from 'node:assert'
import { cpSync, rmSync, statSync } from 'node:fs'
import { availableParallelism } from 'node:os'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { GIB, run } from './support/bench.js'
import { nginx } from './support/peers.js'

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url))
const PROGRAM = [pathOf('../.tools/vllm/bin/python'), pathOf('support/vllm_load.py')]
const WEIGHTS = 'model.safetensors'

/**
 * Each contestant is a new Python with an empty home, which has imported vLLM and has the config and the tokenizer. Its
 * time ends when the model has its last weight, and it must then generate what the others do.
 */
export async function vllm(bench, layers = 16) {
  await run([pathOf('../scripts/install-vllm.sh')])
  const [dir, smallFiles] = [bench.folder(), bench.folder()]
  const [settings] = (await run([...PROGRAM, 'make', dir, smallFiles, bench.folder(), `${layers}`])).events
  bench.note('the bf16 model', statSync(join(dir, WEIGHTS)).size / GIB, 'GiB')

  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  const curl = await nginx(bench, dir, from)
  let expected
  const start = async (clock, out, ticket, ...download) => {
    const env = {
      ...settings,
      TENSORSWAP_BIN: TENSORSWAP[1],
      TENSORSWAP_HOME: join(out, 'home'),
      VLLM_ENABLE_V1_MULTIPROCESSING: '0',
      OMP_NUM_THREADS: `${availableParallelism()}`,
      HF_HUB_OFFLINE: '1',
    }
    cpSync(smallFiles, join(out, 'model'), { recursive: true })
    const command = [...to.prefix, ...PROGRAM, 'start', clock, join(out, 'model'), ticket, ...download]
    const [{ taken, output }] = (await run(command, { env })).events
    expected ??= output
    deepStrictEqual(output, expected)
    return taken
  }
  const downloading = (clock) => (out) => start(clock, out, '', ...curl(WEIGHTS, join(out, 'model', WEIGHTS)))
  // A new sender each time, since the last would remember the receiver's link and keep blocks that it has compressed.
  const streaming = (clock) => async (out) => {
    const { ticket, child } = await bench.share(dir, { host: from, flags: ['--compress', 'auto'] })
    return start(clock, out, ticket).finally(() => child.kill('SIGTERM'))
  }

  // The first start of an architecture fills a cache of vLLM's, which takes longer than the load.
  const warming = bench.folder()
  await downloading('engine')(warming)
  rmSync(join(warming, 'model'), { recursive: true })
  const [downloaded, streamed, startedAfter, startedBeside] = await bench.takeTurns({
    'curl, then the default loader': downloading('loader'),
    'our loader, with no head start': streaming('loader'),
    'curl, then LLM() up to its last weight': downloading('engine'),
    'LLM() with our loader, up to its last weight': streaming('engine'),
  })
  bench.target('the loader alone, time over curl and the default', streamed / downloaded, { atMost: 0.75 })
  bench.target("with vLLM's own start, time over curl and the default", startedBeside / startedAfter, { atMost: 0.75 })
}
