// Decoders written from docs/formats/coding.md, a bit at a time.

function decodeSymbols(coded, count) {
  const lengths = Array.from({ length: 256 }, (_, symbol) => (coded[symbol >> 1] >> (4 * (symbol & 1))) & 15)
  const symbolOf = new Map()
  for (let length = 1, code = 0; length <= 11; length++, code *= 2) {
    for (const [symbol, its] of lengths.entries()) if (its === length) symbolOf.set(2 ** length + code++, symbol)
  }
  const symbols = []
  for (let stream = 0, start = 144; stream < 4; start += coded.readUInt32LE(128 + 4 * stream++)) {
    for (let bit = 0, code = 1; symbols.length < ((stream + 1) * count) / 4; bit++) {
      code = 2 * code + ((coded[start + (bit >> 3)] >> (bit & 7)) & 1)
      if (code >= 2 ** 12) throw new Error('no such code')
      if (!symbolOf.has(code)) continue
      symbols.push(symbolOf.get(code))
      code = 1
    }
  }
  return symbols
}

export function decodeFloats(coded, length) {
  const [format, window] = coded
  const width = [2, 2, 4, 1][format - 1]
  const count = 8 * Math.floor(length / width / 8)
  const planes = coded.subarray(6)
  const tailAt = format === 2 ? 1.5 * count : (width - 1) * count
  let escapeAt = tailAt + length - count * width
  const symbols = decodeSymbols(planes.subarray(escapeAt + coded.readUInt32LE(2)), format === 4 ? count : count / 2)
  const nibbleOf = (bytes, element) => (element < count / 2 ? bytes[element] & 15 : bytes[element - count / 2] >> 4)
  const plain = Buffer.alloc(length)
  planes.copy(plain, count * width, tailAt, escapeAt)
  if (format === 4) return plain.fill(Buffer.from(symbols), 0, count)
  for (let element = 0; element < count; element++) {
    const [nibble, byte] = [nibbleOf(symbols, element), planes[element]]
    if (format === 2) {
      const middle = nibbleOf(planes.subarray(count), element)
      plain.writeUInt16LE(((middle & 8) << 12) | (nibble << 11) | ((middle & 7) << 8) | byte, 2 * element)
      continue
    }
    const exponent = nibble === 15 ? planes[escapeAt++] : (window + nibble) % 256
    plain.writeUInt16LE(((byte & 128) << 8) | (exponent << 7) | (byte & 127), width * (element + 1) - 2)
    if (format === 3) planes.copy(plain, 4 * element, count + 2 * element, count + 2 * element + 2)
  }
  return plain
}

export function applyDelta(coded, base) {
  const [width] = coded
  const plain = Buffer.from(base)
  for (let at = 1, element = 0; at < coded.length; at += width, element++) {
    let scale = 1
    do {
      element += (coded[at] & 127) * scale
      scale *= 128
    } while (coded[at++] >= 128)
    coded.copy(plain, element * width, at, at + width)
  }
  return plain
}
