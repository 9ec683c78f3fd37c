export { type Header, parseHeader, type TensorEntry } from './header.js'
