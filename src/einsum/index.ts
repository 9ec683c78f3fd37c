export { EinsumExpression } from './expression.js'
export { EinsumGraph, type EinsumStep } from './graph.js'
