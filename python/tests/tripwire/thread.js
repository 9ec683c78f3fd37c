// The group's thread, which logs what its seat does and can send SIGKILL at a moment that lasts only microseconds.
// The log is `$TRIPWIRE.log`. A test sets the trap by writing `$TRIPWIRE.json`, as diloco_kills.py describes.
import { appendFileSync, existsSync, readFileSync } from 'node:fs'
import { StepAttempt } from '../../../dist/collective/attempt.js'
import { Kind, parseFrame } from '../../../dist/collective/envelope.js'
import { LinkStates } from '../../../dist/collective/link-states.js'
import { Reception } from '../../../dist/collective/state-transfer.js'
import { Steps } from '../../../dist/collective/steps.js'

const path = process.env.TRIPWIRE
let trap
let hasSprung = false
/** The step of the latest `begin` that this seat has sent. */
let begunStep
/** A sync runs alone, so this tells whether an attempt is a round. */
let isSyncing = false
const steps = new WeakMap()
const voted = new WeakSet()

function log(event, step) {
  appendFileSync(`${path}.log`, `${process.hrtime.bigint()} ${event} ${step}\n`)
}

function trapFor(step) {
  if (!trap && existsSync(`${path}.json`)) trap = JSON.parse(readFileSync(`${path}.json`, 'utf8'))
  return step >= trap?.fromStep ? trap : undefined
}

function kill() {
  log('kill', 0)
  for (const pid of trap.pids.filter((pid) => pid !== process.pid)) process.kill(pid, 'SIGKILL')
  if (trap.pids.includes(process.pid)) process.kill(process.pid, 'SIGKILL')
}

/** Springs the trap at one of the events that it waits for, once `skip` of them have passed. A commit always does. */
function notice(event, step) {
  if (hasSprung || !trapFor(step)?.events.includes(event)) return
  if (trap.skip-- > 0 && event !== 'commit') return
  hasSprung = true
  if (trap.lingerMs > 0) setTimeout(kill, trap.lingerMs)
  else kill()
}

function around(type, name, wrapper) {
  const method = type.prototype[name]
  if (!method) throw new Error(`${type.name} has no method ${name}`)
  type.prototype[name] = function (...args) {
    return wrapper(this, () => method.apply(this, args), ...args)
  }
}

function noticeVote(attempt) {
  if (isSyncing || !attempt.isDone || voted.has(attempt)) return
  voted.add(attempt)
  log('vote', steps.get(attempt))
  notice('vote', steps.get(attempt))
}

around(LinkStates, 'send', (_, send, _seat, frame) => {
  const { kind, step } = parseFrame(frame)
  if (kind === Kind.begin) begunStep = step
  if (kind === Kind.state) log('giving', step)
  if (kind === Kind.state) notice('giving', step)
  if (kind === Kind.chunk) notice('frame', step)
  // What is withheld stands for frames that were still on their way when the site died.
  const withholds = hasSprung ? trap.withholdsOnceSprung : isSyncing ? [] : trapFor(step)?.withholds
  if (!withholds?.some((name) => Kind[name] === kind)) return send()
  if (kind === Kind.vote) log('withhold', step)
  frame.release()
})

around(Steps, 'start', (calls, start) => {
  isSyncing = calls.call?.isSync === true
  start()
})

around(StepAttempt, 'start', (attempt, start) => {
  start()
  steps.set(attempt, begunStep)
  log(isSyncing ? 'sync' : 'begin', begunStep)
  noticeVote(attempt)
})

around(StepAttempt, 'receive', (attempt, receive, _seat, { kind, step }) => {
  if (kind === Kind.chunk) notice('frame', step)
  receive()
  noticeVote(attempt)
})

around(StepAttempt, 'commit', (attempt, commit) => {
  if (!isSyncing) notice('commit', steps.get(attempt))
  log('commit', steps.get(attempt))
  commit()
})

around(Reception, 'receive', (_, receive, { step }) => {
  log('taking', step)
  notice('taking', step)
  if (!hasSprung) receive()
})

await import('../../../dist/group/thread.js')
