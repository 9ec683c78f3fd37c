import { spawnSync } from 'node:child_process'
import { expect, test } from 'vitest'
import { folderOf } from '../support/folders.js'

function check(files) {
  const { status, stderr } = spawnSync(process.execPath, ['scripts/check-source.js', folderOf(files)], {
    encoding: 'utf8',
  })
  return { status, problems: stderr.split('\n').filter(Boolean).sort() }
}

test('passes imports of earlier layers, and a front end that uses the backend', () => {
  const files = {
    'src/dag/a.ts': "// import 'node:fs'\nimport { createHash } from 'node:crypto'\nexport const a = 1\n",
    'src/peer/b.ts': "import { a } from '../dag/a.js'\n",
    'src/cli/c.ts': "import '../peer/backend/b.js'\nimport '../store/home/h.js'\nimport '../dag/a.js'\n",
  }
  expect(check(files)).toEqual({ status: 0, problems: [] })
})

test('names every way of breaking the layers', () => {
  const files = {
    'src/store/value.ts': "import {\n  a,\n  b as c,\n} from '../host/x.js'\n",
    'src/store/type.ts': "import type { X } from '../host/x.js'\n",
    'src/store/again.ts': "export * from '../host/x.js'\n",
    'src/store/deep/late.ts': "await import('../../cli/x.js')\n",
    'src/store/computed.ts': 'await import(name)\n',
    'src/store/out.ts': "import '../../bench/x.js'\n",
    'src/dag/io.ts': "import { open } from 'fs/promises'\nsetTimeout(() => Date.now())\n",
    'src/fresh/x.ts': '',
    'src/host/x.ts': "import './y.js'\n",
    'src/host/y.ts': "import './x.js'\nexport const idle = 1\nexport const tested = idle\n",
    'test/y.test.js': 'tested\n',
  }
  expect(check(files)).toEqual({
    status: 1,
    problems: [
      'src/dag/io.ts uses Date, in a layer that does no I/O',
      'src/dag/io.ts uses fs/promises, in a layer that does no I/O',
      'src/dag/io.ts uses setTimeout, in a layer that does no I/O',
      'src/fresh/x.ts is in no layer; give it a place in LAYERS and in CONTRIBUTING.md',
      'src/host/x.ts -> src/host/y.ts -> src/host/x.ts is a cycle',
      'src/host/y.ts exports idle, which no other file uses',
      'src/store/again.ts imports src/host/x.ts, which is in a later layer',
      'src/store/computed.ts imports a computed name, which cannot be checked',
      'src/store/deep/late.ts imports src/cli/x.ts, which is in a later layer',
      'src/store/out.ts imports bench/x.ts, which is outside src/',
      'src/store/type.ts imports src/host/x.ts, which is in a later layer',
      'src/store/value.ts imports src/host/x.ts, which is in a later layer',
    ],
  })
})

test('finds cycles of types and of imports that are loaded later', () => {
  const files = {
    'src/peer/a.ts': "import type { B } from './b.js'\n",
    'src/peer/b.ts': "await import('./a.js')\n",
  }
  expect(check(files).problems).toEqual(['src/peer/a.ts -> src/peer/b.ts -> src/peer/a.ts is a cycle'])
})

test.each(['peer/peer', 'swarm/swarm', 'store/fetched/download'])('keeps front ends from importing %s', (name) => {
  expect(check({ 'src/daemon/x.ts': `import type { X } from '../${name}.js'\n` }).problems).toEqual([
    `src/daemon/x.ts imports src/${name}.ts; a front end uses src/peer/backend/`,
  ])
})

test('allows 25 files side by side, and no more', () => {
  const filesOf = (length) => Object.fromEntries(Array.from({ length }, (_, index) => [`src/dag/${index}.ts`, '']))
  expect(check(filesOf(25)).problems).toEqual([])
  expect(check(filesOf(26)).problems).toEqual(['src/dag has over 25 files side by side; split it by job'])
})
