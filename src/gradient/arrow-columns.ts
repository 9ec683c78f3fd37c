// Where a column lies in a record batch. A batch has one flat list of nodes and one of buffers, in the order of the
// schema's fields, so the place of `value` follows from the layouts of the columns before it.
import type { Field } from 'apache-arrow/fb/field'
import type { Schema } from 'apache-arrow/fb/schema'
import type { Type } from 'apache-arrow/fb/type'
import { TensorSwapError } from '../errors.js'
import { arrow, itemsOf } from './arrow-metadata.js'
import { type ChunkDtype, COLUMNS, DTYPE_KEY, VALUE_COLUMN } from './framing.js'

/** The buffers of each type, without its children's, from "Buffer Listing for Each Layout" in Arrow's columnar format. */
const BUFFERS: Record<Exclude<keyof typeof Type, 'NONE'>, number> = {
  ...{ Null: 0, RunEndEncoded: 0 },
  ...{ Struct_: 1, FixedSizeList: 1, Union: 1 },
  ...{ Bool: 2, Int: 2, FloatingPoint: 2, Decimal: 2, FixedSizeBinary: 2 },
  ...{ Date: 2, Time: 2, Timestamp: 2, Duration: 2, Interval: 2 },
  ...{ List: 2, LargeList: 2, Map: 2, BinaryView: 2, Utf8View: 2 },
  ...{ Binary: 3, LargeBinary: 3, Utf8: 3, LargeUtf8: 3, ListView: 3, LargeListView: 3 },
}

/** What some columns, with all their children, take in every record batch. */
export interface ColumnCounts {
  nodes: number
  buffers: number
  /** String and binary views. Each has as many more buffers as its batch says. */
  views: number
  /** Unions and run-end columns. Before version 5 of the metadata, each has a validity buffer too. */
  withoutValidity: number
}

function countsOf(columns: Field[]): ColumnCounts {
  const { Type, Union, UnionMode } = arrow()
  const counts = { nodes: 0, buffers: 0, views: 0, withoutValidity: 0 }
  // Not by recursion, since a damaged schema may nest without end.
  const fields = [...columns]
  for (let field = fields.pop(); field !== undefined; field = fields.pop()) {
    // A batch holds only a dictionary's indexes. Its values, which the field describes, have batches of their own.
    const isEncoded = field.dictionary() !== null
    const type = isEncoded ? Type.Int : field.typeType()
    const buffers: number | undefined = BUFFERS[Type[type] as keyof typeof BUFFERS]
    if (buffers === undefined) {
      const advice = `write it with no column but '${VALUE_COLUMN}'`
      throw new TensorSwapError('UNSUPPORTED_FORMAT', `it has a column of the unknown type ${type}; ${advice}`)
    }
    const isDense = type === Type.Union && field.type(new Union())?.mode() === UnionMode.Dense
    counts.nodes++
    counts.buffers += buffers + Number(isDense)
    if (type === Type.Utf8View || type === Type.BinaryView) counts.views++
    if (type === Type.Union || type === Type.RunEndEncoded) counts.withoutValidity++
    if (isEncoded) continue
    for (const child of itemsOf(field.childrenLength(), field.children.bind(field))) fields.push(child)
  }
  return counts
}

/** Such as `Float32`, `Uint16` or `Utf8`. */
function typeNameOf(field: Field): string {
  const { FloatingPoint, Int, Type } = arrow()
  if (field.dictionary() !== null) return 'Dictionary'
  const type = field.typeType()
  if (type === Type.FloatingPoint) return `Float${16 * 2 ** field.type(new FloatingPoint())?.precision()}`
  const int = type === Type.Int ? field.type(new Int()) : null
  return int === null ? (Type[type] ?? `type ${type}`) : `${int.isSigned() ? 'Int' : 'Uint'}${int.bitWidth()}`
}

function checkType(schema: Schema, field: Field, dtype: ChunkDtype): void {
  const type = typeNameOf(field)
  let named: string | undefined
  for (const pair of itemsOf(schema.customMetadataLength(), (index) => schema.customMetadata(index)))
    if (pair.key() === DTYPE_KEY) named = pair.value() ?? undefined
  const needsName = field.typeType() === arrow().Type.Int
  if (type !== COLUMNS[dtype].typeName || (needsName && named?.toUpperCase() !== dtype)) {
    throw new Error(`it holds ${type} ${named === undefined ? 'with no dtype named' : `named ${named}`}, not ${dtype}`)
  }
}

/** The counts of the columns before `value`, and of the rest. Throws unless there is one `value`, of this dtype. */
export function findValues(schema: Schema, dtype: ChunkDtype): { before: ColumnCounts; rest: ColumnCounts } {
  const fields = [...itemsOf(schema.fieldsLength(), (index) => schema.fields(index))]
  const names = fields.map((field) => field.name())
  const index = names.indexOf(VALUE_COLUMN)
  if (index < 0) throw new Error(`it has no column named '${VALUE_COLUMN}'`)
  if (names.lastIndexOf(VALUE_COLUMN) !== index) throw new Error(`it has several columns named '${VALUE_COLUMN}'`)
  checkType(schema, fields[index], dtype)
  return { before: countsOf(fields.slice(0, index)), rest: countsOf(fields.slice(index)) }
}
