// Compiles the command's bundle for this version of Node. Without that the command starts about 0.15 s later.
import { storeBytecode } from '../bin/bundle.js'

storeBytecode()
