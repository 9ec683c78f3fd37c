import { beforeEach } from 'vitest'
import { removeScratch } from './scratch.js'

// A test's hooks run last to first, so this follows the end of every peer and process that may be writing.
beforeEach(({ onTestFinished }) => onTestFinished(removeScratch))
