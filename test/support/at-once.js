// The computations that pause, run to their end.
import * as build from '../../dist/dag/build.js'
import * as car from '../../dist/dag/car.js'
import * as order from '../../dist/safetensors/order.js'
import * as list from '../../dist/safetensors/tensor-list.js'
import { atOnce } from '../../dist/slices.js'

export const buildManifest = (files) => atOnce(build.buildManifest(files))
export const encodeCar = (manifest) => atOnce(car.encodeCar(manifest))
export const decodeCar = (bytes) => atOnce(car.decodeCar(bytes))
export const computationOrder = (names) => atOnce(order.computationOrder(names))
export const listTensors = (model, sets) => atOnce(list.listTensors(model, sets))
