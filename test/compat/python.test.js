import { fileURLToPath } from 'node:url'
import { it } from 'vitest'
import { python } from '../support/tools.js'
import { expectReport } from './guard.js'

it('has the Python names and signatures that the report says', () => {
  const source = fileURLToPath(new URL('../../python/src', import.meta.url))
  expectReport('python', python(new URL('python-api.py', import.meta.url), source))
})
