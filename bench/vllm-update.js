import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { GIB, median, ROUNDS, run } from './support/bench.js'

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url))

/** One engine takes each new version twice: through the plugin, and by vLLM's own reload from a folder in the page cache. */
export async function vllmUpdate(bench, layers = 11) {
  await run([pathOf('../scripts/install-vllm.sh')])
  const env = {
    TENSORSWAP_BIN: TENSORSWAP[1],
    TENSORSWAP_HOME: bench.folder(),
    TENSORSWAP_LISTEN: '127.0.0.1:0',
    TENSORSWAP_LANE_PORT: '0',
    HF_HUB_OFFLINE: '1',
  }
  const program = [pathOf('../.tools/vllm/bin/python'), pathOf('support/vllm_update.py')]
  const [{ bytes, first, pauses, preparations, reloads }] = (
    await run([...program, bench.folder(), `${layers}`, `${ROUNDS}`], { env })
  ).events
  bench.note('the bf16 model, with 1% changed each time', bytes / GIB, 'GiB')
  bench.note("vLLM's reload from a folder", median(reloads), 's')
  bench.note('our pause', median(pauses), 's')
  bench.note('our first pause', first, 's')
  bench.note('fetching and staging, before the pause', median(preparations), 's')
  bench.target("the engine's pause over a reload", median(pauses) / median(reloads), { atMost: 0.5 })
}
