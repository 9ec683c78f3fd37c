import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import { readLibrary } from './read-library.js'

/** The names that the library's examples use without making them. The test of the examples compiles this too. */
export const GIVEN = `import type { Group, Model, Peer } from 'tensorswap'
import type { EinsumGraph } from 'tensorswap/einsum'
import type { GradientStreamSession } from 'tensorswap/gradient'

declare global {
  const peer: Peer // from createPeer
  const model: Model // from peer.open
  const group: Group // from peer.joinGroup
  const ticket: string // of a model, a channel or a group, as the call needs
  const graph: EinsumGraph // as in the example of EinsumGraph.add
  const session: GradientStreamSession // as in the example of its constructor
}`

const LIBRARY = `# Library API

Every name that the npm package exports. [The library](library.md) explains how the calls behave together. Every error is
a [\`TensorSwapError\`](#tensorswaperror). A field with a \`?\` may be left out or be \`undefined\`. The examples take these
as given:

\`\`\`ts
${GIVEN}
\`\`\``

const PYTHON = `# Python API

Every public name of the Python package. [Python](python.md) explains how the calls behave together. \`**options\` are
the [peer options](python.md#peer-options), unless a call says otherwise. In the examples, \`ticket\` is the ticket of a model,
a channel or a group, as the call needs, \`group\` comes from \`join\`, and \`model\`, \`optimizer\`, \`inputs\` and vLLM's
\`llm\` are your own. They all start with:

\`\`\`python
import tensorswap.torch as ts
import tensorswap.vllm
import torch
\`\`\``

function readPython() {
  return JSON.parse(execFileSync('python3', [join(import.meta.dirname, 'read-python.py')], { encoding: 'utf8' }))
}

/** The pages of the API reference. `read` gives the modules that a page describes. */
export const PAGES = [
  { path: 'docs/reference/library-api.md', language: 'ts', introduction: LIBRARY, read: readLibrary },
  { path: 'docs/reference/python-api.md', language: 'python', introduction: PYTHON, read: readPython },
]
