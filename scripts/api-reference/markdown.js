// Lays out a package's public names as one Markdown page.
//
// A module is `{ name, items }`. Every item has a `name` and its prose in `text`, and is one of:
//   a call:  `signature`, `example`
//   a type with members:  `fields`, each `{ name, type, text }`, `calls`, and any `typeParameters`
//   another type:  `definition`

const MAX_CODE_COLUMNS = 110

const anchorOf = (name) =>
  name
    .toLowerCase()
    .replace(/[^\w -]/g, '')
    .replaceAll(' ', '-')
const cell = (text) => text.replaceAll('|', '\\|').replaceAll('\n', ' ')

/** A long signature gets a line for each parameter, since a code block does not wrap by itself. */
function wrappedSignature(code) {
  if (code.length <= MAX_CODE_COLUMNS) return code
  let [depth, hasEnded] = [0, false]
  return code.replace(/[=-]>|, |[([{<>}\])]/g, (token) => {
    if (hasEnded || /[=-]>/.test(token)) return token
    if (token === ', ') return depth === 1 ? ',\n    ' : token
    if ('([{<'.includes(token)) return ++depth === 1 && token === '(' ? '(\n    ' : token
    hasEnded = --depth === 0 && token === ')'
    return hasEnded ? '\n)' : token
  })
}

/** A long union is filled into lines. */
function wrappedDefinition(code) {
  if (code.length <= MAX_CODE_COLUMNS) return code
  return code.replace(new RegExp(`(.{1,${MAX_CODE_COLUMNS}})(?: (?=\\|)|$)`, 'g'), '$1\n    ').trimEnd()
}

/** Functions come first, then the types that have calls, then the plain data. */
function inReadingOrder(items) {
  const rank = ({ signature, calls }) => (signature ? 0 : calls?.length > 0 ? 1 : 2)
  return items.toSorted((a, b) => rank(a) - rank(b) || a.name.localeCompare(b.name, 'en'))
}

/** Gives each item the anchor of its heading. One that an earlier module exports too is described only there. */
function withAnchors(modules) {
  const [described, headings] = [new Map(), new Map()]
  return modules.map(({ name, items }) => ({
    name,
    items: inReadingOrder(items).map((item) => {
      const key = JSON.stringify(item)
      if (described.has(key)) return { name: item.name, anchor: described.get(key), isRepeat: true }
      // GitHub numbers the anchors of headings that repeat.
      const anchor = anchorOf(item.name)
      const earlier = headings.get(anchor) ?? 0
      headings.set(anchor, earlier + 1)
      described.set(key, earlier > 0 ? `${anchor}-${earlier}` : anchor)
      return { ...item, anchor: described.get(key) }
    }),
  }))
}

const link = ({ name, anchor }) => `[${name}](#${anchor})`

/** `outerTypes` maps the names that may be linked to their items. A type parameter hides one of the same name. */
function* blocksOf(item, level, language, outerTypes) {
  const types = new Map([...outerTypes].filter(([name]) => !item.typeParameters?.includes(name)))
  const fenced = (code) => `\`\`\`${language}\n${code}\n\`\`\``
  const code = item.signature ? wrappedSignature(item.signature) : item.definition && wrappedDefinition(item.definition)
  yield `${'#'.repeat(level)} ${item.name}`
  if (code) yield fenced(code)
  yield item.text
  if (item.fields?.length > 0) {
    const row = ({ name, type, text }) => {
      const typeCell = `\`${cell(type)}\``
      const [named] = type.match(/\w+/g).filter((word) => types.has(word) && word !== item.name)
      return `| \`${name}\` | ${named ? `[${typeCell}](#${types.get(named).anchor})` : typeCell} | ${cell(text)} |`
    }
    yield ['| Field | Type | Meaning |', '|---|---|---|', ...item.fields.map(row)].join('\n')
  }
  const mentioned = [...new Set(code?.match(/\b[A-Z]\w+/g))].filter((word) => types.has(word) && word !== item.name)
  if (mentioned.length > 0) yield `See ${mentioned.map((word) => link(types.get(word))).join(', ')}.`
  if (item.example) yield fenced(item.example)
  for (const call of item.calls ?? []) yield* blocksOf(call, level + 1, language, types)
}

export function markdownOf({ introduction, language, modules }) {
  const linked = withAnchors(modules)
  const everything = linked.flatMap(({ items }) => items)
  const contentsRow = ({ name, items }) => {
    const called = items.filter(({ signature, calls }) => signature || calls?.length > 0)
    return `| [\`${name}\`](#module-${anchorOf(name)}) | ${(called.length > 0 ? called : items).map(link).join(', ')} |`
  }
  const sections = linked.flatMap(({ name, items }) => {
    // Two modules may give one name to different types, and then a module means its own.
    const types = new Map([...everything.toReversed(), ...items].map((item) => [item.name, item]))
    const repeats = items.filter(({ isRepeat }) => isRepeat)
    return [
      `## Module ${name}`,
      repeats.length > 0 && `It also exports ${repeats.map(link).join(' and ')}.`,
      ...items.filter(({ isRepeat }) => !isRepeat).flatMap((item) => [...blocksOf(item, 3, language, types)]),
    ]
  })
  const notice = '<!-- Generated from the doc comments by `npm run docs`. Edit those, and not this page. -->'
  const contents = ['| Module | Start at |', '|---|---|', ...linked.map(contentsRow)].join('\n')
  return `${[notice, introduction, contents, ...sections].filter(Boolean).join('\n\n')}\n`
}
