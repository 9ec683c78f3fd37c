import type { MessageStream } from '../session/message-stream.js'
import { type CatalogAnswer, CatalogMessage, type CatalogQuestion } from './wire.js'

/**
 * How long to wait for a member's own entries, and for a member that asks the rest of the team on our behalf. The
 * second covers that member's own wait, and is still under the 10 s after which a Hub client gives up.
 */
export const ANSWER_MS = { own: 3000, onBehalf: 7000 }
const MAX_OPEN_QUESTIONS = 256

export type Question = Omit<CatalogQuestion, 'id'>
export type Answer = Omit<CatalogAnswer, 'id'>

/** Questions about the catalog and their answers, both ways over one session. */
export class CatalogRpc {
  readonly #stream: MessageStream
  readonly #answer: (question: Question) => Promise<Answer>
  readonly #waiting = new Map<number, (answer: Answer | undefined) => void>()
  #lastId = 0
  #answering = 0

  constructor(stream: MessageStream, answer: (question: Question) => Promise<Answer>) {
    this.#stream = stream
    this.#answer = answer
    stream.on(CatalogMessage, {
      catalogQuestion: (question) => this.#reply(question),
      catalogAnswer: (given) => this.#waiting.get(given.id)?.(given),
    })
    void stream.gone.then(() => {
      for (const settle of this.#waiting.values()) settle(undefined)
    })
  }

  /** Undefined if no answer comes. */
  async ask(question: Question): Promise<Answer | undefined> {
    const id = ++this.#lastId
    const { promise, resolve } = Promise.withResolvers<Answer | undefined>()
    const timer = setTimeout(() => resolve(undefined), ANSWER_MS[question.onBehalf ? 'onBehalf' : 'own'])
    this.#waiting.set(id, resolve)
    this.#stream.send(CatalogMessage, { catalogQuestion: { ...question, id } })
    const answer = await promise
    clearTimeout(timer)
    this.#waiting.delete(id)
    return answer
  }

  #reply(question: CatalogQuestion): void {
    if (this.#answering >= MAX_OPEN_QUESTIONS) return
    this.#answering++
    void this.#answer(question)
      .catch((): Answer => ({ listings: [], records: [], incomplete: true }))
      .then((found) => {
        this.#answering--
        this.#stream.send(CatalogMessage, { catalogAnswer: { ...found, id: question.id } })
      })
  }
}
