import '../promise-shim.js'
import { constants } from 'node:os'
import { setImmediate as turn } from 'node:timers/promises'
import { CommanderError } from 'commander'
import { asTensorSwapError, isBadInput, TensorSwapError } from '../errors.js'
import { loggable } from '../printable.js'
import { hideSecretArguments } from './hide-arguments.js'
import { Output } from './output.js'
import { program } from './program.js'
import { badUsage } from './units.js'

const FAILED = 1
const BAD_INPUT = 2
const SIGNALLED = 128
/** The commands that keep what they have done so far. */
const RESUMED = ['get', 'share', 'follow']
const TAKE_GLOBS = ['--include', '--exclude', '--tensors']
const SEE_HELP = 'see tensorswap <command> --help'
/** Flags of `aws s3` and s5cmd, which TensorSwap takes from the environment. */
const AWS_VARIABLES = new Map([
  ['--endpoint-url', 'AWS_ENDPOINT_URL'],
  ['--profile', 'AWS_PROFILE'],
  ['--region', 'AWS_REGION'],
])

hideSecretArguments()
const output = new Output(process.argv.includes('--json'))
const interruption = new AbortController()
let signalledStatus: number | undefined

function interrupt(signal: 'SIGINT' | 'SIGTERM' | 'SIGHUP'): void {
  // A second signal means that the user will not wait. Nothing on disk depends on a tidy end.
  if (signalledStatus !== undefined) process.exit(signalledStatus)
  signalledStatus = SIGNALLED + constants.signals[signal]
  const advice = RESUMED.includes(process.argv.slice(2).find((word) => !word.startsWith('-')) ?? '')
    ? '; the same command carries on from here'
    : ''
  interruption.abort(new TensorSwapError('ABORTED', `interrupted by ${signal}${advice}`, { retryable: false }))
}

function adviceOnExcess(words: string[]): string {
  const isValue = (word = '-'): boolean => !word.startsWith('-')
  const flag = words.find((word, at) => TAKE_GLOBS.includes(word) && isValue(words[at + 1]) && isValue(words[at + 2]))
  if (flag !== undefined) return `${flag} takes one glob, so repeat it, and put quotes around a *`
  return words.some((word) => word.startsWith('tswap'))
    ? 'a ticket with a space or a line break in it needs quotes'
    : SEE_HELP
}

function usageError({ code, message }: CommanderError): TensorSwapError {
  const problem = message
    .replace(/^error: /, '')
    .replace(/\s*\n/g, ' ')
    .replace(/\.$/, '')
  const variable = AWS_VARIABLES.get(/^unknown option '(--[\w-]+)/.exec(problem)?.[1] ?? '')
  const instead = variable === undefined ? SEE_HELP : `set ${variable} instead`
  const advice = code === 'commander.excessArguments' ? adviceOnExcess(process.argv) : instead
  return badUsage(code === 'commander.help' ? 'a command is needed' : `${problem}; ${advice}`)
}

function statusAfter(thrown: unknown): number {
  if (thrown instanceof CommanderError && thrown.exitCode === 0) return 0
  const error = thrown instanceof CommanderError ? usageError(thrown) : asTensorSwapError(thrown)
  output.fail(error)
  if (error.code === 'INTERNAL' && thrown instanceof Error) {
    const frames = thrown.stack?.replace(thrown.message, '').split('\n').slice(1) ?? []
    for (const frame of frames) process.stderr.write(`${loggable(frame)}\n`)
  }
  return signalledStatus ?? (isBadInput(error) ? BAD_INPUT : FAILED)
}

// SIGHUP keeps its default, which `nohup` can turn off.
for (const signal of ['SIGINT', 'SIGTERM'] as const) process.on(signal, () => interrupt(signal))
if (process.connected) process.on('disconnect', () => interrupt('SIGHUP'))
output.outliveStreams()

async function exit(status: number): Promise<void> {
  await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((done) => stream.write('', done))))
  // A stream tells of its error a moment after the write has ended.
  await turn()
  // A command whose result was lost has failed. One that was told to stop has not.
  const { failure } = output
  process.exit(status === 0 && failure !== undefined && signalledStatus === undefined ? statusAfter(failure) : status)
}

// The bundle is a script, which cannot await at its top level. Were nothing left to wait on, this status would stand.
process.exitCode = FAILED
void program({ output, signal: interruption.signal }, process.argv.slice(2))
  .then((root) => root.parseAsync())
  .then(() => 0, statusAfter)
  .then(exit)
