// The records on disk, each read by the code that reads it at a start.
import assert from 'node:assert/strict'
import { mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { ownChannel, signVersion, spellVersion, storedVersion } from '../../../dist/channel/record.js'
import { journalPath, manifestPath, readState, statePath } from '../../../dist/store/fetched/folder-state.js'
import { finishInterruptedCommit } from '../../../dist/store/fetched/journal.js'
import { Home } from '../../../dist/store/home/home.js'
import { FolderLock } from '../../../dist/store/lock.js'
import { encodeCar } from '../../support/at-once.js'
import { jsonwise } from '../mutate.js'
import { isCount, json, MANIFEST, SECRET } from './samples.js'

const CODES = ['DAMAGED', 'UNSUPPORTED_FORMAT']
const files = [{ path: 'config.json' }, { path: 'pick-model.safetensors', prefix: 'AAAA', blocks: 'AQI=' }]
const STATE = { format: 1, root: String(MANIFEST.root), files, baseKey: 'AAAA' }

function stored(path, record, read) {
  mkdirSync(dirname(path), { recursive: true })
  return {
    seeds: [json(record)],
    mutate: jsonwise,
    codes: CODES,
    cost: 4,
    read(bytes) {
      writeFileSync(path, Buffer.concat([bytes, Buffer.from('\n')]))
      return read()
    },
  }
}

export const STORED = {
  'folder-state'(dir) {
    const target = stored(statePath(dir), STATE, async () => {
      assert((await readState(dir)).files.every(({ size }) => isCount(size)))
    })
    writeFileSync(manifestPath(dir, STATE.root), encodeCar(MANIFEST))
    return target
  },
  journal(dir) {
    const record = { format: 1, remove: [{ path: 'old/file', stamp: '1' }], rename: ['a/b'], state: STATE }
    return {
      ...stored(journalPath(dir), record, () => finishInterruptedCommit(dir)),
      codes: [...CODES, 'BAD_PATH'],
      cost: 10,
    }
  },
  'home-key': (dir) =>
    stored(join(dir, 'identity.json'), { format: 1, key: '0f'.repeat(32) }, async () =>
      assert.equal((await new Home(dir).identitySeed()).length, 32),
    ),
  lock(dir) {
    const path = join(dir, 'lock-0123456789abcdef')
    return stored(path, { format: 1, host: 'other', pid: 7, space: 'other', started: '1' }, async () => {
      const [lock, waiting] = [new FolderLock(dir), new AbortController()]
      const onWait = () => waiting.abort()
      await lock.acquire({ signal: waiting.signal, timeoutMs: 1000, onWait }).catch((error) => {
        if (!waiting.signal.aborted) throw error
      })
      await lock.release()
      rmSync(path, { force: true })
    })
  },
  'stored-version'() {
    const channel = ownChannel(SECRET)
    return {
      seeds: [json(spellVersion(signVersion(channel, { number: 3, root: MANIFEST.root, metadata: {} })))],
      mutate: jsonwise,
      codes: CODES,
      cost: 4,
      read: (bytes) => assert.equal(storedVersion(channel, String(bytes), 'channel.json').number, 3),
    }
  },
}
