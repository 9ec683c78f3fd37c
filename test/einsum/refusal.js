import { expect } from 'vitest'

/** The message of the error, with this code, that `call` must throw. */
export function refusal(code, call) {
  try {
    call()
  } catch (error) {
    expect(error.code, error.message).toBe(code)
    return error.message
  }
  return expect.unreachable(`expected ${code}`)
}
