// Charts as SVG, on a white ground so that they read in a dark page too.
const WIDTH = 760
const COLOURS = { ours: '#1f6feb', theirs: '#9aa4b1', text: '#1f2328', rule: '#e1e5ea' }

const escaped = (text) => `${text}`.replaceAll('&', '&amp;').replaceAll('<', '&lt;')
const figure = (value) => Number(value.toPrecision(3))
const at = (value) => value.toFixed(1)

function text(x, y, content, more = '') {
  return `<text x="${at(x)}" y="${at(y)}" ${more}>${escaped(content)}</text>`
}

function rule(x1, y1, x2, y2, colour = COLOURS.rule) {
  return `<path d="M${at(x1)} ${at(y1)}L${at(x2)} ${at(y2)}" stroke="${colour}"/>`
}

/** Round numbers from zero to at least `most`. */
function ticks(most, count) {
  const power = 10 ** Math.floor(Math.log10((most || 1) / count))
  const step = [1, 2, 5, 10].map((times) => times * power).find((size) => size * count >= most)
  return Array.from({ length: Math.max(1, Math.ceil(most / step)) + 1 }, (_, index) => figure(index * step))
}

function page(title, height, parts) {
  const style = `font-family="sans-serif" font-size="13" fill="${COLOURS.text}"`
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${height}" viewBox="0 0 ${WIDTH} ${height}" ${style}>`,
    `<title>${escaped(title)}</title><rect width="100%" height="100%" fill="white"/>`,
    text(16, 26, title, 'font-size="15" font-weight="bold"'),
    ...parts,
    '</svg>\n',
  ].join('\n')
}

function bars({ title, unit, rows }) {
  const [left, right, top, rowHeight] = [300, WIDTH - 90, 44, 28]
  const bottom = top + rows.length * rowHeight
  const marks = ticks(Math.max(...rows.flatMap(({ values }) => values)), 6)
  const x = (value) => left + ((right - left) * value) / marks.at(-1)
  const axis = marks.flatMap((mark) => [
    rule(x(mark), top, x(mark), bottom),
    text(x(mark), bottom + 16, mark, 'text-anchor="middle"'),
  ])
  const drawn = rows.flatMap(({ name, median, values, isOurs }, index) => {
    const middle = top + (index + 0.5) * rowHeight
    const fill = isOurs ? COLOURS.ours : COLOURS.theirs
    return [
      text(left - 10, middle + 4, name, 'text-anchor="end"'),
      `<rect x="${left}" y="${middle - 9}" width="${at(x(median) - left)}" height="18" fill="${fill}"/>`,
      ...values.map((value) => rule(x(value), middle - 5, x(value), middle + 5, COLOURS.text)),
      text(x(Math.max(...values)) + 8, middle + 4, `${figure(median)} ${unit}`),
    ]
  })
  const key = text(
    16,
    bottom + 38,
    'Shorter is better. Blue is TensorSwap. A bar is the median, and a stroke one round.',
  )
  return page(title, bottom + 50, [...axis, ...drawn, key])
}

/** One panel for each series, each from zero. */
function lines({ title, xLabel, series }) {
  const [left, right, panelHeight, plotHeight] = [64, WIDTH - 24, 130, 84]
  const xMarks = ticks(Math.max(...series.flatMap(({ points }) => points.map(([x]) => x))), 10)
  const x = (value) => left + ((right - left) * value) / xMarks.at(-1)
  const bottomOf = (index) => 66 + plotHeight + index * panelHeight
  const panels = series.flatMap(({ name, unit, points }, index) => {
    const marks = ticks(Math.max(...points.map(([, value]) => value)), 3)
    const y = (value) => bottomOf(index) - (plotHeight * value) / marks.at(-1)
    const path = points.map(([when, value]) => `${at(x(when))},${at(y(value))}`).join(' ')
    return [
      text(left, bottomOf(index) - plotHeight - 10, unit ? `${name} (${unit})` : name),
      ...marks.flatMap((mark) => [
        rule(left, y(mark), right, y(mark)),
        text(left - 8, y(mark) + 4, mark, 'text-anchor="end"'),
      ]),
      `<polyline points="${path}" fill="none" stroke="${COLOURS.ours}" stroke-width="1.5"/>`,
    ]
  })
  const bottom = bottomOf(series.length - 1)
  const axis = xMarks.map((mark) => text(x(mark), bottom + 18, mark, 'text-anchor="middle"'))
  return page(title, bottom + 50, [
    ...panels,
    ...axis,
    text((left + right) / 2, bottom + 38, xLabel, 'text-anchor="middle"'),
  ])
}

/** All series in one panel, whose scale spans only their values. Series of one colour differ by their dashes. */
function curves({ title, xLabel, series }) {
  const [left, right, top, bottom] = [64, WIDTH - 24, 48, 380]
  const all = series.flatMap(({ points }) => points)
  const values = all.map(([, value]) => value)
  const [least, most] = [Math.min(...values), Math.max(...values)]
  const step = ticks(most - least, 6)[1]
  const floor = Math.floor(least / step) * step
  const marks = Array.from({ length: Math.ceil((most - floor) / step) + 1 }, (_, index) => floor + index * step)
  const xMarks = ticks(Math.max(...all.map(([x]) => x)), 10)
  const x = (value) => left + ((right - left) * value) / xMarks.at(-1)
  const y = (value) => bottom - ((bottom - top) * (value - floor)) / (marks.at(-1) - floor)
  const axes = [
    ...marks.flatMap((mark) => [
      rule(left, y(mark), right, y(mark)),
      text(left - 8, y(mark) + 4, figure(mark), 'text-anchor="end"'),
    ]),
    ...xMarks.map((mark) => text(x(mark), bottom + 18, mark, 'text-anchor="middle"')),
    text((left + right) / 2, bottom + 38, xLabel, 'text-anchor="middle"'),
  ]
  const drawn = series.flatMap(({ name, isOurs, points }, index) => {
    const dashes = series.slice(0, index).some((other) => other.isOurs === isOurs) ? ' stroke-dasharray="6 4"' : ''
    const style = `fill="none" stroke="${isOurs ? COLOURS.ours : COLOURS.theirs}" stroke-width="2"${dashes}`
    const row = top + 16 + 20 * index
    return [
      `<polyline points="${points.map(([when, value]) => `${at(x(when))},${at(y(value))}`).join(' ')}" ${style}/>`,
      `<path d="M${right - 250} ${row - 4}h36" ${style}/>`,
      text(right - 206, row, `${name}: ${points.at(-1)[1].toFixed(3)}`),
    ]
  })
  return page(title, bottom + 50, [...axes, ...drawn])
}

export function drawChart(chart) {
  return { bars, curves, lines }[chart.kind](chart)
}
