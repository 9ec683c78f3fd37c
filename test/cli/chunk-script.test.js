import { expect, test } from 'vitest'
import { chunkScript } from '../../scripts/chunk-script.js'

test("a chunk takes another's names, and gives its own as plain values", async () => {
  const text = 'import {\n  a,\n  b as c\n} from "./other.cjs";\nvar sum = a + c;\nexport {\n  sum as total\n};\n'
  const module = {}
  new Function('module', 'require', await chunkScript(text))(module, () => ({ a: 1, b: 2 }))
  expect(Object.getOwnPropertyDescriptor(module.exports, 'total').value).toBe(3)
})

test.each(['var count = 0;', 'var count;', 'var other, count;'])(
  'refuses a shared `%s` that is assigned later',
  async (declaration) => {
    const text = `${declaration}\nfunction set(to) {\n  count = to;\n}\nexport {\n  count,\n  set\n};\n`
    await expect(chunkScript(text)).rejects.toThrow('count = to')
  },
)
