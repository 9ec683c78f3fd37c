// A target is a function of an empty folder, which gives:
//   seeds   valid inputs
//   mutate  from mutate.js
//   read    parses an input and asserts what must hold of the result; false is a refusal
//   codes   those of the errors that are refusals too
// and may give `cost`, by which a count of runs is divided, `memory`, to measure that another way, and `close`.
import { FORMATS } from './targets/formats.js'
import { GROUP } from './targets/group.js'
import { LIVE } from './targets/live.js'
import { SESSIONS } from './targets/sessions.js'
import { STORED } from './targets/stored.js'
import { TYPED } from './targets/typed.js'
import { WIRE } from './targets/wire.js'

export const TARGETS = { ...TYPED, ...FORMATS, ...WIRE, ...GROUP, ...STORED, ...SESSIONS, ...LIVE }
