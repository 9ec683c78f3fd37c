#!/usr/bin/env node
// The `tensorswap` command, with thread.js in place of the group's thread.
import { createRequire } from 'node:module'
import threads from 'node:worker_threads'

threads.Worker = class extends threads.Worker {
  constructor(file, options) {
    super(String(file).endsWith('group/thread.cjs') ? new URL('thread.js', import.meta.url) : file, options)
  }
}
createRequire(import.meta.url)('../../../bin/tensorswap.js')
