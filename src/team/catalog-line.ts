import type { MessageStream } from '../session/message-stream.js'
import type { CatalogAnswer, CatalogQuestion, Message } from '../session/wire.js'

/** A member that asks on another's behalf gives up well before that other does, and before a Hub client's 10 s. */
export const ANSWER_MS = { own: 3000, onBehalf: 7000 }
const MAX_OPEN_QUESTIONS = 256

export type Question = Omit<CatalogQuestion, 'id'>
export type Answer = Omit<CatalogAnswer, 'id'>

/** Questions about the catalog and their answers, both ways over one session. */
export class CatalogLine {
  readonly #stream: MessageStream
  readonly #answer: (question: Question) => Promise<Answer>
  readonly #waiting = new Map<number, (answer: Answer | undefined) => void>()
  #lastId = 0
  #answering = 0

  constructor(stream: MessageStream, answer: (question: Question) => Promise<Answer>) {
    this.#stream = stream
    this.#answer = answer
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
    this.#stream.send({ catalogQuestion: { ...question, id } })
    const answer = await promise
    clearTimeout(timer)
    this.#waiting.delete(id)
    return answer
  }

  receive({ catalogQuestion: question, catalogAnswer: answer }: Message): void {
    if (answer !== undefined) this.#waiting.get(answer.id)?.(answer)
    if (question === undefined || this.#answering >= MAX_OPEN_QUESTIONS) return
    this.#answering++
    void this.#answer(question)
      .catch((): Answer => ({ listings: [], incomplete: true }))
      .then((found) => {
        this.#answering--
        this.#stream.send({ catalogAnswer: { ...found, id: question.id } })
      })
  }
}
