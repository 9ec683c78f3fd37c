// What the daemon does for each command on its control socket.
import type { CallHandler } from '../bridge/client.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { isShallow } from '../safetensors/json-reader.js'
import type { Daemon } from './daemon.js'
import type { Job } from './job.js'
import type { ProgressOf, Requests, Results } from './messages.js'
import { parseBranch } from './names/branch-name.js'
import { checkFields, checkOrder } from './request.js'
import type { TeamCommands } from './team/commands.js'

const PROGRESS_EVERY_MS = 250

/** A command that goes away, as at Ctrl-C, leaves its work running. `signal` says only that nobody is watching. */
type Handlers = {
  [Command in keyof Requests]: (
    request: Requests[Command],
    report: (progress: ProgressOf<Command>) => void,
    signal: AbortSignal,
  ) => Promise<Results[Command]>
}

function checkAdd(request: Requests['add']): Requests['add'] {
  checkOrder(request.order)
  checkFields(request, ['as?'])
  if (request.as !== undefined) parseBranch(request.as)
  return request
}

function handlersOf(daemon: Daemon, team: TeamCommands): Handlers {
  return {
    async add(request, report) {
      const { order, newSecret, overwrite, refresh, as } = checkAdd(request)
      let job: Job | undefined
      const timer = setInterval(() => job?.progress && report(job.progress), PROGRESS_EVERY_MS)
      const onJob = (made: Job): void => {
        job = made
      }
      const flags = { overwrite: overwrite === true, refresh: refresh === true }
      try {
        const added = await daemon.add(order, newSecret, onJob, flags)
        return as === undefined ? added : { ...added, named: await daemon.names.give(job as Job, as) }
      } finally {
        clearInterval(timer)
      }
    },

    rm(request) {
      checkFields(request, ['root'])
      return daemon.names.warnOfPins(() => daemon.remove(request.root, request.force === true))
    },

    rootOfVersion(request) {
      checkFields(request, ['model'])
      return daemon.versions.rootOf(request.model)
    },

    rmChannel(request) {
      checkFields(request, ['name'])
      return daemon.channels.remove(request.name)
    },

    pin(request) {
      checkFields(request, ['name', 'commit'])
      return daemon.names.pin(request.name, request.commit)
    },

    unpin(request) {
      checkFields(request, ['name'])
      return daemon.names.unpin(request.name)
    },

    /** It answers even if the home cannot be read, which is when the status is wanted most. */
    async status() {
      const found = await Promise.all([daemon.copies(), daemon.disk.usage()]).then(
        ([copies, disk]) => ({ copies, disk, warnings: [] }),
        (error) => ({ copies: [], warnings: [messageOf(error)] }),
      )
      const status = await daemon.names.addTo(daemon.status())
      return { ...status, ...found, warnings: [...found.warnings, ...daemon.channels.leaks] }
    },

    teamAdd: (request, report, signal) => team.add(checkAdd(request), report, signal),

    teamRm(request, report, signal) {
      checkFields(request, ['root'])
      return team.remove(request, report, signal)
    },

    teamStatus: () => team.status(),

    publish(request) {
      checkFields(request, ['name', 'path', 'keyFile?', 'include?[]', 'exclude?[]'])
      return daemon.channels.publish(request)
    },

    peers(request) {
      checkFields(request, ['model?'])
      return daemon.versions.withTicket(request.model, (model) => daemon.cluster(model))
    },
  }
}

/** The handlers as the bridge's calls `daemon.add`, `daemon.rm` and so on. */
export function daemonCalls(daemon: Daemon, team: TeamCommands): Map<string, CallHandler> {
  const calls = new Map<string, CallHandler>()
  for (const [command, handle] of Object.entries(handlersOf(daemon, team))) {
    calls.set(`daemon.${command}`, (request, _client, signal, report) => {
      // A request is stored before it is acted on, and writing out a deep one would overflow the stack.
      if (!isShallow(request)) throw new TensorSwapError('PROTOCOL_ERROR', 'the request is nested too deeply')
      return handle(request, report, signal)
    })
  }
  return calls
}
