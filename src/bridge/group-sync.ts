import type { WorkerState } from '../index.js'
import type { GroupWorker, StateSummary, SyncOutcome } from '../peer/backend/backend.js'

/** What a client must do next in a sync: describe its state, supply it, or else take the outcome. */
type SyncStep = 'summary' | 'state' | SyncOutcome

/** One `syncState` of a client, which takes a further call for each thing that is needed of its state. */
export class StateSync {
  readonly summary = Promise.withResolvers<StateSummary>()
  readonly state = Promise.withResolvers<WorkerState>()
  readonly outcome: Promise<SyncOutcome>
  #needed = Promise.withResolvers<SyncStep>()

  constructor(group: GroupWorker, signal: AbortSignal, mustCompare: boolean) {
    const asking = <Value>(need: SyncStep, answer: Promise<Value>) => {
      return (): Promise<Value> => {
        this.#needed.resolve(need)
        return answer
      }
    }
    const source = { summary: asking('summary', this.summary.promise), state: asking('state', this.state.promise) }
    this.outcome = group.sync(source, signal, mustCompare)
  }

  /** The state is needed only after the summary has been given, so nothing is asked for between two calls of this. */
  async next(): Promise<SyncStep> {
    const step = await Promise.race([this.#needed.promise, this.outcome])
    this.#needed = Promise.withResolvers()
    return step
  }

  close(): void {}
}
