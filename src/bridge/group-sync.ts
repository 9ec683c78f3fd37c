import type { Summary } from '../collective/summary.js'
import type { WorkerState } from '../group/api.js'
import type { JoinedGroup } from '../group/group.js'
import type { Outcome } from '../group/thread-messages.js'

/** What a client must do next in a sync: describe its state, supply it, or else take the outcome. */
type SyncStep = 'summary' | 'state' | Outcome

/** One `syncState` of a client, which takes a further call for each thing that is needed of its state. */
export class StateSync {
  readonly summary = Promise.withResolvers<Summary>()
  readonly state = Promise.withResolvers<WorkerState>()
  readonly outcome: Promise<Outcome>
  #needed = Promise.withResolvers<SyncStep>()

  constructor(group: JoinedGroup, signal: AbortSignal) {
    const asking = <Value>(need: SyncStep, answer: Promise<Value>) => {
      return (): Promise<Value> => {
        this.#needed.resolve(need)
        return answer
      }
    }
    const source = { summary: asking('summary', this.summary.promise), state: asking('state', this.state.promise) }
    this.outcome = group.sync(source, signal)
  }

  /** The state is needed only after the summary has been given, so nothing is asked for between two calls of this. */
  async next(): Promise<SyncStep> {
    const step = await Promise.race([this.#needed.promise, this.outcome])
    this.#needed = Promise.withResolvers()
    return step
  }

  close(): void {}
}
