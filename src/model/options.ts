import { badArgument, checkInteger, checkKeys, MAX_INT32 } from '../arguments.js'
import { LEVELS } from '../exchange/rank.js'
import type { Watermarks } from '../exchange/read-ahead.js'
import type { Backpressure, Priority } from './api.js'

export function priorityOf(priority: Priority = 'normal'): number {
  if (typeof priority === 'number') return checkInteger('priority', priority, -MAX_INT32, MAX_INT32)
  if (typeof priority === 'string' && Object.hasOwn(LEVELS, priority)) return LEVELS[priority]
  throw badArgument('priority', `an integer or one of ${Object.keys(LEVELS).join(', ')}`, priority)
}

export function watermarksOf(given: Backpressure = {}, defaults: Watermarks): Watermarks {
  checkKeys('backpressure', given, Object.keys(defaults))
  const highBlocks = checkInteger('backpressure.highBlocks', given.highBlocks ?? defaults.highBlocks, 1)
  const highBytes = checkInteger('backpressure.highBytes', given.highBytes ?? defaults.highBytes, 0)
  const low = given.lowBlocks ?? (given.highBlocks === undefined ? defaults.lowBlocks : Math.floor(highBlocks / 3))
  return { highBlocks, highBytes, lowBlocks: checkInteger('backpressure.lowBlocks', low, 0, highBlocks - 1) }
}
