import { TensorSwapError } from '../errors.js'

export const ELLIPSIS = '...'

/** An expression without its spaces, and with its output spelled out. */
export interface Subscripts {
  readonly inputs: readonly string[]
  readonly output: string
}

export function indicesOf(term: string): string[] {
  return [...term.replace(ELLIPSIS, '')]
}

/** Those that occur once or more than once, in order of first appearance. */
export function indicesOccurring(times: 'once' | 'repeatedly', indices: readonly string[]): string[] {
  const once = (index: string) => indices.indexOf(index) === indices.lastIndexOf(index)
  return [...new Set(indices)].filter((index) => once(index) === (times === 'once'))
}

/** Reads NumPy's grammar, in which a space may stand anywhere but inside `->` and `...`. */
export function parseSubscripts(text: string): Subscripts {
  const inputs: string[] = []
  let term = ''
  let inOutput = false
  for (const { 0: token, index: position } of text.matchAll(/->|\.\.\.|[^ ]/gu)) {
    const fault = faultOf(token, term, inOutput ? inputs : undefined)
    if (fault) {
      const place = `${JSON.stringify(token)} at position ${position} of the einsum expression ${JSON.stringify(text)}`
      throw new TensorSwapError('BAD_EXPRESSION', `${place} ${fault}`)
    }
    if (token === ',' || token === '->') {
      inputs.push(term)
      term = ''
      inOutput = token === '->'
    } else {
      term += token
    }
  }
  if (inOutput) return { inputs, output: term }
  inputs.push(term)
  return { inputs, output: implicitOutput(inputs) }
}

/** Why `token` cannot follow `term`. `inputs` is given once `term` is the output. */
function faultOf(token: string, term: string, inputs: readonly string[] | undefined): string | undefined {
  if (token === ',' || token === '->') return inputs && 'follows "->", but there can be only one output'
  if (token === ELLIPSIS) return term.includes(ELLIPSIS) ? 'is the second ellipsis in its subscripts' : undefined
  if (token === '.') return 'is not part of an ellipsis, "..."'
  if (token === '-' || token === '>') return 'is not part of an arrow, "->"'
  if (!/[a-zA-Z]/.test(token)) return 'is not an index; use the letters a to z and A to Z'
  if (!inputs) return undefined
  if (term.includes(token)) return 'is already in the output'
  return inputs.some((input) => input.includes(token)) ? undefined : 'is in the output but in no input'
}

function implicitOutput(inputs: readonly string[]): string {
  const broadcast = inputs.some((input) => input.includes(ELLIPSIS)) ? ELLIPSIS : ''
  return broadcast + indicesOccurring('once', inputs.flatMap(indicesOf)).sort().join('')
}
