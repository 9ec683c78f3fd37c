import { expect, test } from 'vitest'
import { checkPath } from '../../dist/dag/names.js'
import { refusal } from './models.js'

const deep = (levels) => Array(levels).fill('a').join('/')

test('ordinary and unusual paths pass', () => {
  const paths = ['a', 'a b/c.d', '.gitattributes', '...', '..a', '模型/😀', '.tensorswap2', 'é'.repeat(127), deep(64)]
  for (const path of [...paths, 'a'.repeat(255)]) checkPath(path)
})

test.each([
  ['empty', ['', 'a//b', 'a/']],
  ['has the name', ['.', '..', './a', 'a/../b', 'a/..']],
  ['absolute', ['/etc/passwd', 'C:/Windows']],
  ['NUL', ['a\0b']],
  ['backslash', ['..\\a']],
  ['255 bytes', ['a'.repeat(256), `a/${'é'.repeat(128)}`]],
  ['Unicode', ['\ud83d', 'a\ude00']],
  ['reserved', ['.tensorswap', 'a/.TensorSwap/b', '.tenſorswap']],
  ['deep', [deep(65)]],
  ['2,048 bytes', [`${'a'.repeat(255)}/`.repeat(8).concat('a')]],
])('a refusal says "%s"', (reason, paths) => {
  for (const path of paths) expect(() => checkPath(path)).toThrow(refusal('BAD_PATH', reason))
})
